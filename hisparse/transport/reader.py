"""The paths by which a chunk gets from a peer's ring to its targets."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from hisparse.errors import TransferError
from hisparse.transport.agent import Agent, Read, Region
from hisparse.transport.deadline import Deadline
from hisparse.transport.extents import Extents, pair
from hisparse.transport.ring import Checksums, Ring, Slot
from hisparse.transport.settings import Path
from hisparse.transport.turns import Turns


class PathError(TransferError):
    """A READ failed, and the chunk may be tried by another path. Or, with the fault "timeout", it hangs."""


class Reader:
    """Reads the chunks of one pull. One READ is in flight at a time."""

    def __init__(self, agent: Agent, ring: Ring, turns: Turns, deadline: Deadline) -> None:
        self._agent, self._ring, self._turns, self._deadline = agent, ring, turns, deadline
        self._turn: str | None = None  # The peer whose turn this reader holds.
        self._read: Read | None = None
        self._slot: Slot | None = None  # That this reader holds.
        self._draining: set[Slot] = set()
        self.checksums = Checksums()

    @property
    def may_write_targets(self) -> bool:
        return self._slot is None and self._read is not None and not self._read.over

    def read(
        self,
        path: Path,
        source: Region,
        chunk: Sequence[Extents],
        checked: bool = False,
        acknowledge: Callable[[], None] = lambda: None,
    ) -> None:
        """Calls `acknowledge` as soon as the source is free. A staged chunk goes on draining afterwards."""
        size, slot = sum(piece.nbytes for piece in chunk), None
        with self._on_the_path():
            self._turns.take(source.agent, self._deadline)
            self._turn = source.agent
        if path == "staged":
            slot = self._slot = self._ring.take(self._deadline)
        first = 0
        for piece in [slot.extents.cut(0, size)] if slot else chunk:
            # Only the offsets of the source matter, so the target's memory can stand in for it.
            copies = pair(Extents(piece.memory, np.array([first]), np.array([piece.nbytes])), piece)
            with self._on_the_path():
                self._read = self._agent.read(source, self._agent.register(piece.memory), copies)
                self._read.wait(self._deadline)
            first += piece.nbytes
        self._end_turn()
        acknowledge()
        if slot:
            self._draining.add(slot)
            slot.drain(chunk)
        elif checked:
            slot = self._slot = self._ring.take(self._deadline)
            self._draining.add(slot)
            slot.pack(chunk)
        if slot and checked:
            self.checksums.add(slot, size)
        self._give_back()

    def receive(self, fill: Callable[[memoryview], None], chunk: Sequence[Extents], checked: bool) -> None:
        """Takes a chunk from the side channel. It holds no slot while it waits for the peer."""
        data = np.empty(sum(piece.nbytes for piece in chunk), dtype=np.uint8)
        fill(data.data)
        slot = self._slot = self._ring.take(self._deadline)
        self._draining.add(slot)
        slot.pack([Extents.of(torch.from_numpy(data))])
        slot.drain(chunk)
        if checked:
            self.checksums.add(slot, len(data))
        slot.wait()
        self._give_back()

    def finish_copies(self) -> None:
        while self._draining:
            self._draining.pop().wait()
        self.checksums.values()
        if self._read is None or self._read.over:
            self._give_back()

    def outlast_read(self, closed: threading.Event) -> bool:
        """Keeps a hung READ's slot out of use until the peer answers or dies. False if we close first."""
        while self._read and not self._read.over:
            if closed.wait(0.01):
                return False
        self._give_back()
        return True

    @contextmanager
    def _on_the_path(self) -> Iterator[None]:
        """A wait that merely meets the end of a slow transfer says nothing against its path."""
        began = time.monotonic()
        try:
            yield
        except TransferError as error:
            if error.fault == "connection":
                self._give_back()
            elif error.fault != "timeout" or time.monotonic() - began < self._deadline.seconds / 2:
                raise
            raise PathError(str(error), error.fault) from error

    def _end_turn(self) -> None:
        if self._turn:
            self._turns.give(self._turn)
            self._turn = None

    def _give_back(self) -> None:
        self._end_turn()
        if self._slot:
            self._ring.give(self._slot)
            self._slot = None
