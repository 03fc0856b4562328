"""`hisparse bench transfer`."""
