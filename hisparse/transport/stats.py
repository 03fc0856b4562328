"""What each end of the transport reports about itself."""

import threading
from collections import Counter

from msgspec import Struct


class TransferStats(Struct, frozen=True):
    """Counts since the start. `bytes` and `seconds` are those of the transfers that succeeded."""

    transfers: int = 0
    bytes: int = 0
    seconds: float = 0
    failures: dict[str, int] = {}  # By `TransferError.fault`, and "expired" for leases that nobody claimed.
    pending: int = 0  # Leases, or pulls, that still hold their owner's memory.
    slots_in_use: int = 0


class Tally:
    """Counts from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._transfers, self._bytes, self._seconds = 0, 0, 0.0
        self._failures: Counter[str] = Counter()

    def succeeded(self, size: int, seconds: float) -> None:
        with self._lock:
            self._transfers += 1
            self._bytes += size
            self._seconds += seconds

    def failed(self, fault: str) -> None:
        with self._lock:
            self._failures[fault] += 1

    def stats(self, pending: int, slots_in_use: int) -> TransferStats:
        with self._lock:
            totals = self._transfers, self._bytes, self._seconds, dict(self._failures)
        return TransferStats(*totals, pending, slots_in_use)
