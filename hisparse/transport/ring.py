"""The staging ring: a few slots of one chunk each, through which every transfer passes."""

import queue
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from hisparse.errors import CapacityError
from hisparse.kernels.bytes.checksum import TILE_WORDS, hash_tiles_torch, hash_tiles_triton
from hisparse.memory.shareable import allocate_shareable
from hisparse.transport.deadline import Deadline
from hisparse.transport.extents import Extents, along
from hisparse.transport.mover import LocalMover, copy
from hisparse.units import ceil_div, format_bytes, round_up


class Slot:
    """Each has a stream of its own, so that one slot's checksum never waits for another's copy."""

    def __init__(self, number: int, memory: Tensor) -> None:
        self.number, self._memory = number, memory
        self.extents = Extents.of(memory)
        self._mover = LocalMover(memory.device)
        self.wait = self._mover.wait

    def pack(self, chunk: Sequence[Extents]) -> None:
        with self._mover.on_stream():
            for piece, place in along(chunk, self.extents):
                copy(piece, place)

    def drain(self, chunk: Sequence[Extents]) -> None:
        with self._mover.on_stream():
            for piece, place in along(chunk, self.extents):
                copy(place, piece)

    def on_host(self, size: int) -> memoryview:
        """The first `size` bytes, after `wait`."""
        with self._mover.on_stream():
            return self._memory[:size].cpu().numpy().data

    def checksum(self, size: int) -> Tensor:
        """Starts to hash the first `size` bytes. The result is in host memory, and valid after `wait`."""
        end, on_gpu = round_up(size, 8), self._memory.is_cuda
        hashes = torch.empty(
            ceil_div(end // 8, TILE_WORDS), dtype=torch.int64, device="cpu", pin_memory=on_gpu
        )
        with self._mover.on_stream(), torch.inference_mode():
            if size < end:
                self._memory[size:end] = 0
            (hash_tiles_triton if on_gpu else hash_tiles_torch)(self._memory[:end].view(torch.int64), hashes)
        return hashes


def warm_checksum(device: torch.device) -> None:
    """Compiles the kernel that `Slot.checksum` launches at every size."""
    if device.type == "cuda":
        hash_tiles_triton(*(torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2)))


class Checksums:
    """One for each chunk of a transfer. They are compared at its end, so that no copy waits for them."""

    def __init__(self) -> None:
        self._hashes: list[Tensor] = []
        self._slots: set[Slot] = set()

    def add(self, slot: Slot, size: int) -> None:
        self._slots.add(slot)
        self._hashes.append(slot.checksum(size))

    def values(self) -> list[int]:
        """Waits for the slots. Call it even after a failure, since they write into this object."""
        while self._slots:
            self._slots.pop().wait()
        return [zlib.crc32(hashes.numpy().data) for hashes in self._hashes]


class Ring:
    """Threads share it. A slot may be given back while its copies still run."""

    def __init__(self, slots: int, slot_bytes: int, device: torch.device) -> None:
        try:
            self.memory = allocate_shareable(slots * slot_bytes, device)
        except torch.OutOfMemoryError as error:
            message = f"the staging ring of {format_bytes(slots * slot_bytes)} could not be allocated"
            raise CapacityError(message, "gpu", permanent=True) from error
        Fence(device)()
        self._slots = [Slot(number, memory) for number, memory in enumerate(self.memory.split(slot_bytes))]
        self._free: queue.Queue[Slot] = queue.Queue()
        for slot in self._slots:
            self.give(slot)

    @property
    def in_use(self) -> int:
        return len(self._slots) - self._free.qsize()

    def take(self, deadline: Deadline) -> Slot:
        while not (slot := self.try_take(deadline.slice("a free staging slot"))):
            pass
        return slot

    def try_take(self, seconds: float = 0) -> Slot | None:
        try:
            slot = self._free.get(timeout=seconds)
        except queue.Empty:
            return None
        slot.wait()
        return slot

    def give(self, slot: Slot) -> None:
        self._free.put(slot)


class Fence:
    """By calling it, any thread can wait for what the current stream has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._event = device, torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        self.advance()

    def advance(self) -> None:
        """Later calls also wait for what it has been given since."""
        if self._event:
            self._event.record(torch.cuda.current_stream(self._device))

    def __call__(self) -> None:
        if self._event:
            self._event.synchronize()
