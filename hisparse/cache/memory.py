"""Gets memory from the system: GPU memory, pinned host memory, and uploads that never wait."""

import contextlib
import ctypes
import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from hisparse.cache.headroom import available_host_bytes
from hisparse.errors import CapacityError
from hisparse.units import GIB, format_bytes

PIN_CHUNK_BYTES = 16 * GIB  # Drivers refuse very large single registrations.
_PORTABLE_AND_MAPPED = 3
_POPULATE_WRITE = 23


def available_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return available_host_bytes()
    return (
        torch.cuda.mem_get_info(device)[0]
        + torch.cuda.memory_reserved(device)
        - torch.cuda.memory_allocated(device)
    )


def require_memory(size: int, device: torch.device, what: str, pool: str) -> None:
    if size > (available := available_bytes(device)):
        where = "host" if device.type == "cpu" else "GPU"
        message = (
            f"{what} needs {format_bytes(size)}, but {format_bytes(available)} of {where} memory is available"
        )
        raise CapacityError(message, pool, permanent=True)


def allocate_device(size: int, device: torch.device) -> Tensor:
    require_memory(size, device, "the gpu pool", "gpu")
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise CapacityError(
            f"the gpu pool of {format_bytes(size)} could not be allocated", "gpu", True
        ) from error


def allocate_words(count: int, device: torch.device) -> Tensor:
    """int32 for one step.

    On the CPU they are numpy's: glibc 2.36 cannot put one of torch's aligned allocations in the hole that
    another of its size has left, so every long step would add to the process's memory.
    """
    if device.type == "cpu":
        return torch.from_numpy(np.empty(count, dtype=np.int32))
    return torch.empty(count, dtype=torch.int32, device=device)


def upload(array: np.ndarray, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Copies an array to the device. Torch keeps the pinned source alive until the copy has run."""
    source = torch.from_numpy(array)
    if device.type == "cuda":
        source = source.pin_memory()
    if out is None:
        return source.to(device, non_blocking=True, copy=True)
    return out.copy_(source, non_blocking=True)


class HostMemory:
    """Host bytes that kernels on `device` read and write directly.

    Registering huge pages is several times quicker than torch's pinned allocator, which also rounds
    sizes up to a power of two.
    """

    def __init__(
        self, size: int, device: torch.device, chunk_bytes: int = PIN_CHUNK_BYTES, file: int | None = None
    ) -> None:
        """With `file`, the bytes are that descriptor's, which processes can share. Its maker sizes it."""
        if file is None:
            require_memory(size, torch.device("cpu"), "the host pool", "host")
        try:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            region = mmap.mmap(-1, max(size, 1), flags) if file is None else mmap.mmap(file, size)
        except OSError as error:
            message = f"the host pool of {format_bytes(size)} could not be mapped: {error.strerror}"
            raise CapacityError(message, "host", permanent=True) from error
        with contextlib.suppress(OSError):  # The kernel may have no huge pages.
            region.madvise(mmap.MADV_HUGEPAGE)
        self.tensor = torch.frombuffer(region, dtype=torch.uint8)[:size]
        pinned: list[Tensor] = []
        self.close = weakref.finalize(self, _unpin, pinned, device)
        self._chunk_bytes = chunk_bytes
        if device.type == "cuda" and size:
            _populate(self.tensor)
            for chunk in self.tensor.split(chunk_bytes):
                if status := int(
                    torch.cuda.cudart().cudaHostRegister(chunk.data_ptr(), len(chunk), _PORTABLE_AND_MAPPED)
                ):
                    self.close()
                    message = (
                        f"the host pool of {format_bytes(size)} could not be pinned (CUDA error {status})"
                    )
                    raise CapacityError(message, "host", permanent=True)
                pinned.append(chunk)

    def write(self, offset: int, data: Tensor) -> None:
        """Copies uint8 `data` here without waiting. CUDA refuses a copy that spans two registrations."""
        first = self._chunk_bytes - offset % self._chunk_bytes
        for part in (data[:first], *data[first:].split(self._chunk_bytes)):
            self.tensor[offset : offset + len(part)].copy_(part, non_blocking=True)
            offset += len(part)


def _populate(memory: Tensor) -> None:
    """Spares registration from faulting pages in one by one. Before Linux 5.14 it fails, harmlessly."""
    advise = ctypes.CDLL(None).madvise  # Unlike mmap's own, it lets other threads run.
    advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as threads:
        for part in memory.split(GIB // 4):
            threads.submit(advise, part.data_ptr(), len(part), _POPULATE_WRITE)


def _unpin(chunks: list[Tensor], device: torch.device) -> None:
    if chunks:
        torch.cuda.synchronize(device)  # Kernels may still be using the memory.
    for chunk in chunks:
        torch.cuda.cudart().cudaHostUnregister(chunk.data_ptr())
