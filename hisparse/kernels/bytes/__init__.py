"""Kernels that move and hash plain bytes, for the transport."""
