"""Pinned host memory."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from hisparse.errors import CapacityError
from hisparse.memory.device import require_memory, thread_binder
from hisparse.memory.mapping import map_bytes, populate, populate_shared
from hisparse.memory.numa import private_placement, shared_placement
from hisparse.units import GIB, format_bytes

PIN_CHUNK_BYTES = 16 * GIB  # Drivers refuse very large single registrations.
_PORTABLE_AND_MAPPED = 3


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
            self.tensor = map_bytes(size, file)
        except OSError as error:
            message = f"the host pool of {format_bytes(size)} could not be mapped: {error.strerror}"
            raise CapacityError(message, "host", permanent=True) from error
        pinned: list[Tensor] = []
        self.close = weakref.finalize(self, _unpin, pinned, device)
        self._chunk_bytes = chunk_bytes
        if device.type == "cuda" and size:
            place_pages(self.tensor, device, file)
            # CUDA keeps a failure for the same thread's next call to report, and torch cannot clear it.
            with ThreadPoolExecutor(1, initializer=thread_binder(device)) as thread:
                status = thread.submit(_pin, self.tensor.split(chunk_bytes), pinned).result()
            if status:
                self.close()
                message = f"the host pool of {format_bytes(size)} could not be pinned (CUDA error {status})"
                raise CapacityError(message, "host", permanent=True)

    def write(self, offset: int, data: Tensor) -> None:
        """Copies uint8 `data` here without waiting. CUDA refuses a copy that spans two registrations."""
        first = self._chunk_bytes - offset % self._chunk_bytes
        for part in (data[:first], *data[first:].split(self._chunk_bytes)):
            self.tensor[offset : offset + len(part)].copy_(part, non_blocking=True)
            offset += len(part)


def place_pages(memory: Tensor, device: torch.device, file: int | None) -> None:
    """Gives freshly mapped memory its pages: huge ones, on the right NUMA nodes, as far as Linux allows."""
    if file is None:
        private_placement(device).apply(memory)
        populate(memory)
    else:
        placement = shared_placement()
        placement.apply(memory)
        populate_shared(memory, file, len(placement.nodes))


def _pin(chunks: tuple[Tensor, ...], pinned: list[Tensor]) -> int:
    """Adds chunks to `pinned` until one fails. Returns CUDA's status."""
    register = torch.cuda.cudart().cudaHostRegister
    for chunk in chunks:
        if status := int(register(chunk.data_ptr(), len(chunk), _PORTABLE_AND_MAPPED)):
            return status
        pinned.append(chunk)
    return 0


def _unpin(chunks: list[Tensor], device: torch.device) -> None:
    if chunks:
        torch.cuda.synchronize(device)  # Kernels may still be using the memory.
    for chunk in chunks:
        torch.cuda.cudart().cudaHostUnregister(chunk.data_ptr())
