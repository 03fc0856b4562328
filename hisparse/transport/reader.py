"""The two paths by which a chunk gets from a peer's ring to its targets, and the choice between them."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from hisparse.transport.agent import Agent, Read, Region
from hisparse.transport.deadline import Deadline
from hisparse.transport.extents import Extents, pair
from hisparse.transport.ring import Checksums, Ring, Slot
from hisparse.transport.settings import Path, TransferSettings
from hisparse.transport.turns import Turns
from hisparse.transport.wire import Ticket
from hisparse.units import MIB

_TRIAL_BYTES = 8 * MIB
_MOST_CHOICES = 1024
_log = logging.getLogger(__name__)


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
        if path == "staged":
            self._turns.take(source.agent, self._deadline)
            self._turn = source.agent
            slot = self._slot = self._ring.take(self._deadline)
        first = 0
        for piece in [slot.extents.cut(0, size)] if slot else chunk:
            # Only the offsets of the source matter, so the target's memory can stand in for it.
            copies = pair(Extents(piece.memory, np.array([first]), np.array([piece.nbytes])), piece)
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

    def _end_turn(self) -> None:
        if self._turn:
            self._turns.give(self._turn)
            self._turn = None

    def _give_back(self) -> None:
        self._end_turn()
        if self._slot:
            self._ring.give(self._slot)
            self._slot = None


class PathChooser:
    """Under "auto", times both paths when it first meets a peer, on whatever lies in that peer's ring."""

    def __init__(self, settings: TransferSettings, device: torch.device) -> None:
        self._path = settings.path
        self._chosen: dict[str, Path] = {}
        self._lock = threading.Lock()
        size = min(_TRIAL_BYTES, settings.chunk_bytes) if settings.path == "auto" else 0
        # Nothing reads this, so trials may share it, and a late READ does no harm.
        self._scratch = Extents.of(
            torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        )

    def choose(self, reader: Reader, ticket: Ticket, ring: Region, chunk_bytes: int) -> Path:
        if self._path != "auto":
            return self._path
        with self._lock:
            if path := self._chosen.get(ticket.worker):
                return path
            # For pulls that start during the trial, and in case it fails.
            self._chosen[ticket.worker] = "staged"
            if len(self._chosen) > _MOST_CHOICES:
                del self._chosen[next(iter(self._chosen))]
        chunk = self._scratch.cut(0, chunk_bytes)

        def gb_per_second(path: Path) -> float:
            start = time.perf_counter()
            reader.read(path, ring, [chunk])
            reader.finish_copies()
            return chunk.nbytes / (time.perf_counter() - start) / 1e9

        # The first READs also set up the connection.
        staged, direct = (max(gb_per_second(path) for _ in range(3)) for path in ("staged", "direct"))
        with self._lock:
            path = self._chosen[ticket.worker] = "staged" if staged >= direct else "direct"
        message = "Imports from %s, port %d, are %s: a trial ran at %.2f GB/s staged and %.2f GB/s direct"
        _log.info(message, ticket.host, ticket.port, path, staged, direct)
        return path
