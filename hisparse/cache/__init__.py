"""The KV manager and its pools. It moves rows, and knows a model only by its layout."""
