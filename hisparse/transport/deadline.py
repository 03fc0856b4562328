"""The time by which a transfer must be over."""

import time

from hisparse.errors import TransferError, TransferFault

SLICE_SECONDS = 0.05


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds, self._end = seconds, time.monotonic() + seconds
        self._cancelled: tuple[str, TransferFault] | None = None

    def cancel(self, reason: str = "the transfer was cancelled", fault: TransferFault = "cancelled") -> None:
        """Ends the waits early. Any thread may call it."""
        self._cancelled = reason, fault

    def left(self, waiting_for: str) -> float:
        """The seconds that remain. Raises TransferError if there are none."""
        if self._cancelled:
            raise TransferError(*self._cancelled)
        if (left := self._end - time.monotonic()) <= 0:
            raise TransferError(f"{self.seconds:g} s passed while waiting for {waiting_for}", "timeout")
        return left

    def slice(self, waiting_for: str) -> float:
        """How long one wait may block, so that a cancellation is noticed soon."""
        return min(self.left(waiting_for), SLICE_SECONDS)
