"""The kernels of a sparse attention layer: compressor, indexer, top-k and attention."""
