"""A node: its GPUs, how vLLM divides them, and its host memory."""

from msgspec import Struct

from hisparse.units import GIB


class Gpu(Struct, frozen=True):
    name: str
    memory_bytes: int  # As CUDA reports it, which is less than the name says.
    terabytes_per_second: float | None = None  # The maker's figure for its memory.


GPUS = {
    name: Gpu(name, int(gib * GIB), rate)
    for name, gib, rate in (
        ("h100", 79.18, 3.35),
        ("h800", 79.18, 3.35),
        ("h20", 95, 4),
        ("h200", 139.8, 4.8),
        ("b200", 178.3, 8),
        ("b300", 267.6, 8),
    )
}


class Node(Struct, frozen=True, kw_only=True):
    """Each data-parallel rank has its own requests. Its tensor-parallel GPUs all hold the same cache."""

    gpu: Gpu
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    cache_bytes: int | None = None  # Of each GPU. None is all that is left.
    host_bytes: int | None = None  # For the pools of all ranks. None is no limit.

    @property
    def gpus(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size
