"""The time by which a transfer must be over."""

import time

from hisparse.errors import TransferError


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds
        self.cancelled = False  # Any thread may set this, to end the waits early.

    def left(self, waiting_for: str) -> float:
        """The seconds that remain. Raises TransferError if there are none."""
        if self.cancelled:
            raise TransferError("the transfer was cancelled", "cancelled")
        if (left := self._end - time.monotonic()) <= 0:
            raise TransferError(f"{self._seconds:g} s passed while waiting for {waiting_for}", "timeout")
        return left

    def slice(self, waiting_for: str) -> float:
        """How long one wait may block, so that a cancellation is noticed soon."""
        return min(self.left(waiting_for), 0.05)
