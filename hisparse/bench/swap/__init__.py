"""The swap benchmark: resolve plus fetch for one layer, beside other ways to do it."""
