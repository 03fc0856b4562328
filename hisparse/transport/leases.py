"""An exporter's offers. Each can be claimed once, and expires if nobody comes."""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hisparse.errors import TransferError
from hisparse.transport.extents import Extents
from hisparse.transport.stats import Tally


class Lease(NamedTuple):
    parts: list[Extents]
    label: bytes
    note: bytes
    wait_until_written: Callable[[], None]

    def select(self, label: bytes, wanted: list[tuple[int, int]]) -> list[Extents]:
        """What a peer asks for, if it agrees on what the parts are and on the size of each."""
        if label != self.label:
            raise TransferError("the ticket is for another request", "refused")
        if len(wanted) != len(self.parts):
            raise TransferError(f"the offer has {len(self.parts)} parts, not {len(wanted):,}", "refused")
        for number, (part, (skip, size)) in enumerate(zip(self.parts, wanted, strict=True)):
            if skip + size != part.nbytes:
                raise TransferError(
                    f"part {number} has {part.nbytes:,} bytes, not {skip + size:,}", "refused"
                )
        return [part.cut(skip, skip + size) for part, (skip, size) in zip(self.parts, wanted, strict=True)]


class Leases:
    """Safe to use from several threads."""

    def __init__(self, seconds: float, tally: Tally) -> None:
        self._seconds, self._tally = seconds, tally
        self._lock = threading.Lock()
        self._open: OrderedDict[str, tuple[float, Lease]] = OrderedDict()  # The first to expire comes first.
        self._claimed = 0
        self._ended: list[str] = []

    def __len__(self) -> int:
        with self._lock:
            return len(self._open) + self._claimed + len(self._ended)

    def add(self, lease: Lease) -> str:
        name = secrets.token_hex(16)
        with self._lock:
            self._open[name] = (time.monotonic() + self._seconds, lease)
        return name

    def revoke(self, name: str) -> None:
        with self._lock:
            if self._open.pop(name, None):
                self._ended.append(name)

    def renew(self, names: list[str]) -> None:
        """Those that are still open get their whole time again."""
        with self._lock:
            self._expire()
            for name in names:
                if entry := self._open.pop(name, None):
                    self._open[name] = (time.monotonic() + self._seconds, entry[1])

    @contextmanager
    def claim(self, name: str) -> Iterator[Lease]:
        """The lease cannot expire inside the block, and ends with it."""
        with self._lock:
            self._expire()
            if name not in self._open:
                raise TransferError("the lease has expired, or has been used", "refused")
            _, lease = self._open.pop(name)
            self._claimed += 1
        try:
            yield lease
        finally:
            with self._lock:
                self._claimed -= 1
                self._ended.append(name)

    def collect(self) -> list[str]:
        with self._lock:
            self._expire()
            ended, self._ended = self._ended, []
        return ended

    def _expire(self) -> None:
        while self._open and self._open[oldest := next(iter(self._open))][0] <= time.monotonic():
            del self._open[oldest]
            self._ended.append(oldest)
            self._tally.failed("expired")
