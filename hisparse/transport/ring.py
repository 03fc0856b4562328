"""The staging ring: a few slots of one chunk each, through which every transfer passes."""

import queue
import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hisparse.errors import CapacityError
from hisparse.transport.deadline import Deadline
from hisparse.transport.extents import Extents, along
from hisparse.transport.mover import LocalMover
from hisparse.units import format_bytes

_LINE_WORDS = 2048


def checksum(data: Tensor) -> int:
    """Of flat uint8 on any device: the CRC of the row and column sums of its 64-bit words, laid in a grid.

    The sums run at the speed of memory. Damage can hide only where it cancels in both directions.
    """
    whole = len(data) - len(data) % (8 * _LINE_WORDS)
    grid = data[:whole].view(torch.int64).view(-1, _LINE_WORDS)
    sums = torch.cat([grid.sum(0).view(torch.uint8), grid.sum(1).view(torch.uint8), data[whole:]])
    return zlib.crc32(sums.cpu().numpy().data)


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
                self._mover.copy(piece, place)

    def drain(self, chunk: Sequence[Extents]) -> None:
        with self._mover.on_stream():
            for piece, place in along(chunk, self.extents):
                self._mover.copy(place, piece)

    def checksum(self, size: int) -> int:
        with self._mover.on_stream():
            return checksum(self._memory[:size])


class Ring:
    """Threads share it. A slot may be given back while its copies still run."""

    def __init__(self, slots: int, slot_bytes: int, device: torch.device) -> None:
        try:
            self.memory = torch.zeros(slots * slot_bytes, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError as error:
            message = f"the staging ring of {format_bytes(slots * slot_bytes)} could not be allocated"
            raise CapacityError(message, "gpu", permanent=True) from error
        fence(device)()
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


def fence(device: torch.device) -> Callable[[], None]:
    """A function with which any thread can wait for what the current stream has been given so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event.synchronize
