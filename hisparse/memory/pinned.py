"""Pinned host memory."""

import contextlib
import ctypes
import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from hisparse.errors import CapacityError
from hisparse.memory.device import require_memory
from hisparse.units import GIB, format_bytes

PIN_CHUNK_BYTES = 16 * GIB  # Drivers refuse very large single registrations.
_PORTABLE_AND_MAPPED = 3
_POPULATE_WRITE = 23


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
