"""The `hisparse` command."""
