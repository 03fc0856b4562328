"""Shares an exporter's ring among its peers, so that a frozen one cannot keep it from the others."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from hisparse.transport.deadline import Deadline
from hisparse.transport.ring import Ring, Slot
from hisparse.transport.settings import TransferSettings

_REMEMBERED_SECONDS = 60  # For so long after its last transfer, a peer is expected back.


@dataclass(eq=False)
class Borrower:
    """A peer, over all its connections."""

    transfers: set[Deadline] = field(default_factory=set)
    slots: int = 0
    heard: float = 0  # When it last freed a slot, or took its first.


@dataclass(eq=False)
class _Waiter:
    borrower: Borrower
    slot: Slot | None = None
    served: threading.Event = field(default_factory=threading.Event)


class Shares:
    """A lone peer may hold all slots but one, and one of several half. Safe to use from several threads."""

    def __init__(self, ring: Ring, settings: TransferSettings) -> None:
        self._ring, self._slots, self._patience = ring, settings.slots, settings.patience_seconds
        self._lock = threading.RLock()
        self._borrowers: dict[str, Borrower] = {}
        self._waiters: list[_Waiter] = []

    @property
    def share(self) -> int:
        return max(self._slots // 2 if len(self._borrowers) > 1 else self._slots - 1, 1)

    @contextmanager
    def transfer(self, peer: str, deadline: Deadline) -> Iterator[Borrower]:
        with self._lock:
            since = time.monotonic() - _REMEMBERED_SECONDS
            self._borrowers = {n: b for n, b in self._borrowers.items() if b.transfers or b.heard > since}
            borrower = self._borrowers.setdefault(peer, Borrower())
            borrower.transfers.add(deadline)
        try:
            yield borrower
        finally:
            with self._lock:
                borrower.transfers.remove(deadline)

    def take(self, borrower: Borrower, deadline: Deadline) -> Slot:
        """A transfer's first slot. Those that wait are served in order."""
        waiter = _Waiter(borrower)
        with self._lock:
            self._waiters.append(waiter)
            self._serve()
        try:
            while not waiter.served.wait(deadline.slice("a free staging slot")):
                if borrower.slots < self.share:
                    self.break_off_silent(spare=borrower)
        except BaseException:
            with self._lock:
                if waiter.slot:
                    self.give(borrower, waiter.slot)
                else:
                    self._waiters.remove(waiter)
            raise
        assert waiter.slot
        return waiter.slot

    def try_take(self, borrower: Borrower) -> Slot | None:
        with self._lock:
            slot = self._ring.try_take() if borrower.slots < self.share else None
            if slot and not borrower.slots:
                borrower.heard = time.monotonic()
            borrower.slots += bool(slot)
            return slot

    def give(self, borrower: Borrower, slot: Slot, goes_on: bool = False) -> None:
        """A transfer that `goes_on` comes before its peer's later ones, so that they end one by one."""
        with self._lock:
            self._ring.give(slot)
            borrower.slots, borrower.heard = borrower.slots - 1, time.monotonic()
            self._serve(skip=borrower if goes_on else None)

    def break_off_silent(self, spare: Borrower | None = None) -> None:
        """Fails all transfers of the peers that have long freed none of their slots.

        Such a peer may yet READ a slot that holds other bytes by then, but it gets no `Done`.
        """
        reason = f"the peer freed no staging slot for {self._patience:g} s while others waited"
        with self._lock:
            for borrower in self._borrowers.values():
                silent = borrower.slots and time.monotonic() - borrower.heard > self._patience
                for deadline in borrower.transfers if silent and borrower is not spare else ():
                    deadline.cancel(reason, "timeout")

    def _serve(self, skip: Borrower | None = None) -> None:
        for waiter in [waiter for waiter in self._waiters if waiter.borrower is not skip]:
            if slot := self.try_take(waiter.borrower):
                self._waiters.remove(waiter)
                waiter.slot = slot
                waiter.served.set()
