"""Which path the chunks of each peer take."""

import logging
import threading
import time
from dataclasses import dataclass, field

import torch

from hisparse.errors import TransferError
from hisparse.transport.agent import Region
from hisparse.transport.extents import Extents
from hisparse.transport.reader import PathError, Reader
from hisparse.transport.settings import Path, TransferSettings
from hisparse.transport.wire import Ticket
from hisparse.units import MIB

FIRST_REST_SECONDS, LONGEST_REST_SECONDS = 30, 3600
_TRIAL_BYTES = 8 * MIB
_MOST_PEERS = 1024
_log = logging.getLogger(__name__)


@dataclass
class _Peer:
    paths: list[Path]  # The best first.
    rests: dict[Path, tuple[float, float]] = field(default_factory=dict)  # Until when, and for how long.


class PathChooser:
    """Under "auto", times both paths when it first meets a peer, on whatever lies in that peer's ring.

    A path that fails rests, twice as long each time until it has worked again.
    """

    def __init__(self, settings: TransferSettings, device: torch.device) -> None:
        self._paths: list[Path] = ["staged", "direct"] if settings.path == "auto" else [settings.path]
        self._peers: dict[str, _Peer] = {}
        self._lock = threading.RLock()
        size = min(_TRIAL_BYTES, settings.chunk_bytes) if settings.path == "auto" else 0
        # Nothing reads this, so trials may share it, and a late READ does no harm.
        self._scratch = Extents.of(
            torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        )

    def meet(self, reader: Reader, ticket: Ticket, ring: Region, chunk_bytes: int) -> None:
        """Pulls that start during the trial are staged."""
        with self._lock:
            known, peer = ticket.worker in self._peers, self._peer(ticket)
        if known or len(self._paths) == 1:
            return
        chunk = self._scratch.cut(0, chunk_bytes)

        def gb_per_second(path: Path) -> float:
            start = time.perf_counter()
            reader.read(path, ring, [chunk])
            reader.finish_copies()
            return chunk.nbytes / (time.perf_counter() - start) / 1e9

        speeds = dict.fromkeys(self._paths, 0.0)
        for path in speeds:
            try:  # The first READs also set up the connection.
                speeds[path] = max(gb_per_second(path) for _ in range(3))
            except PathError as error:
                self.read_failed(ticket, path, error)
        if 0 < speeds["staged"] < speeds["direct"]:
            peer.paths = ["direct", "staged"]
        message = "Imports from %s, port %d, are %s: a trial ran at %.2f GB/s staged and %.2f GB/s direct"
        chosen = next(iter(self.usable(ticket)), "sent on the side channel")
        _log.info(message, ticket.host, ticket.port, chosen, *speeds.values())

    def usable(self, ticket: Ticket, at_least_one: bool = False) -> list[Path]:
        """Those that do not rest, the best first."""
        with self._lock:
            peer, now = self._peer(ticket), time.monotonic()
            paths = [path for path in peer.paths if path not in peer.rests or peer.rests[path][0] <= now]
            return paths or (peer.paths if at_least_one else [])

    def worked(self, ticket: Ticket, path: Path) -> None:
        with self._lock:
            if path in self.usable(ticket):
                self._peer(ticket).rests.pop(path, None)

    def read_failed(self, ticket: Ticket, path: Path, error: PathError) -> None:
        """Raises the error if the READ hangs: no other from that peer can start meanwhile."""
        for failed in self._paths if error.fault == "timeout" else [path]:
            self._rest(ticket, failed, error)
        if error.fault == "timeout":
            raise error

    def corrupted(self, ticket: Ticket, path: Path, error: TransferError) -> None:
        """A path that was asked for by name stays in use: the cause may as well lie in the peer."""
        if len(self._paths) > 1:
            self._rest(ticket, path, error)

    def _rest(self, ticket: Ticket, path: Path, error: TransferError) -> None:
        with self._lock:
            if path not in self.usable(ticket):
                return
            rests = self._peer(ticket).rests
            seconds = min(2 * rests[path][1], LONGEST_REST_SECONDS) if path in rests else FIRST_REST_SECONDS
            rests[path] = time.monotonic() + seconds, seconds
        message = "Imports from %s, port %d, avoid the %s path for %d s, since it failed: %s"
        _log.warning(message, ticket.host, ticket.port, path, seconds, error)

    def _peer(self, ticket: Ticket) -> _Peer:
        if ticket.worker not in self._peers:
            if len(self._peers) == _MOST_PEERS:
                del self._peers[next(iter(self._peers))]
            self._peers[ticket.worker] = _Peer(self._paths)
        return self._peers[ticket.worker]
