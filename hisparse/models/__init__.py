"""Models that run on the cache."""
