"""Triton kernels. Each module holds one kernel, its launcher, and a torch twin of the same signature.

The twins are the CPU back end; `backend.Kernels` bundles either set. Throughout, a *slot* is the int32
address of a row in a store (page x rows per page + offset), and -1 means none. Byte offsets are 64-bit.
"""
