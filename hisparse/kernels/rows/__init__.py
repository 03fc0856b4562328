"""Kernels that find, move and check cached rows. They are all that the offload needs."""
