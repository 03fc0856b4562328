"""Runs a model over the cache."""
