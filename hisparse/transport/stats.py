"""What each end of the transport reports about itself."""

import threading
from collections import Counter
from typing import get_args

from msgspec import Struct, field

from hisparse.errors import TransferFault
from hisparse.histogram import Histogram

# Each has a series of metrics from the start, or else `rate` would not see its first increase.
FAILURES = (*get_args(TransferFault), "expired")


class TransferStats(Struct, frozen=True):
    """Counts since the start. `bytes` and `seconds` are those of the transfers that succeeded."""

    transfers: int = 0
    bytes: int = 0
    seconds: float = 0
    failures: dict[str, int] = {}  # By `TransferError.fault`, and "expired" for leases that nobody claimed.
    pending: int = 0  # Leases, or pulls, that still hold their owner's memory.
    slots_in_use: int = 0
    latency: Histogram = field(default_factory=Histogram)


class Tally:
    """Counts from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bytes, self._latency = 0, Histogram()
        self._failures: Counter[str] = Counter()

    def succeeded(self, size: int, seconds: float) -> None:
        with self._lock:
            self._bytes += size
            self._latency.add(seconds)

    def failed(self, fault: str) -> None:
        with self._lock:
            self._failures[fault] += 1

    def stats(self, pending: int, slots_in_use: int) -> TransferStats:
        with self._lock:
            size, latency, failures = self._bytes, self._latency.copy(), dict(self._failures)
        return TransferStats(latency.count, size, latency.seconds, failures, pending, slots_in_use, latency)
