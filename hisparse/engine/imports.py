"""The decode side of a hand-over: a sequence's prompt arrives as a snapshot while others decode.

It then joins the scheduler as a preempted sequence would. If anything fails, it joins as a new one.
Either way it has kept its place in the queue.
"""

import bisect
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hisparse.cache import shipping
from hisparse.cache.manager import KVManager
from hisparse.engine.identity import request_label
from hisparse.engine.scheduler import Scheduler
from hisparse.engine.sequence import Pick, Sequence
from hisparse.offload.request import Snapshot
from hisparse.transport.importer import Importer, Pull
from hisparse.transport.wire import Ticket

MAX_PULLS = 64
_log = logging.getLogger(__name__)


class _Arriving(NamedTuple):
    pull: Pull
    snapshot: Snapshot
    ticket: Ticket


class Imports:
    """The importer is made by the first call of `open`."""

    def __init__(
        self,
        cache: KVManager,
        scheduler: Scheduler,
        vocabulary_size: int,
        make_importer: Callable[[], Importer],
    ) -> None:
        self._cache, self._scheduler, self._make_importer = cache, scheduler, make_importer
        self._vocabulary_size = vocabulary_size
        self.importer: Importer | None = None
        self._queued: list[tuple[Sequence, Ticket]] = []  # For host memory, in the scheduler's order.
        self._arriving: dict[Sequence, _Arriving] = {}
        self._abandoned: list[_Arriving] = []  # Their pages may still be written.
        self.lack_memory = False  # Whether the first queued import waits for host pages.

    def __len__(self) -> int:
        return len(self._queued) + len(self._arriving)

    @property
    def hold_memory(self) -> bool:
        return bool(self._arriving or self._abandoned)

    def open(self) -> Importer:
        self.importer = self.importer or self._make_importer()
        return self.importer

    def add(self, sequence: Sequence, ticket: Ticket) -> None:
        self.open()
        bisect.insort(self._queued, (sequence, ticket), key=lambda entry: entry[0].order)

    def remove(self, sequence: Sequence) -> bool:
        """Abandons the sequence's import. False if it has none."""
        if arriving := self._arriving.pop(sequence, None):
            arriving.pull.cancel()
            self._abandoned.append(arriving)
            return True
        for entry in self._queued:
            if entry[0] is sequence:
                self._queued.remove(entry)
                self.open().decline(entry[1])
                return True
        return False

    def advance(self, leases_hold_memory: bool) -> Iterator[tuple[Sequence, Pick]]:
        """Passes ended imports to the scheduler. Yields those that succeeded, with their token."""
        for sequence in [sequence for sequence, arriving in self._arriving.items() if arriving.pull.done]:
            pull, snapshot, ticket = arriving = self._arriving.pop(sequence)
            token = Pick.from_bytes(pull.note, sequence.sampling, self._vocabulary_size)
            if pull.error or token is None:
                self._abandoned.append(arriving)
                self._recompute(sequence, str(pull.error or "the peer sent no valid first token"))
                if pull.error and pull.error.fault == "timeout":
                    self._give_up_on_peer(ticket)
            else:
                self._scheduler.add_prefilled(sequence, snapshot)
                yield sequence, token
        # Asked first, so that a pull that ends meanwhile is either waited for or freed.
        cancelling = not all(arriving.pull.done for arriving in self._abandoned)
        for arriving in [arriving for arriving in self._abandoned if arriving.pull.settled]:
            self._abandoned.remove(arriving)
            self._cache.drop(arriving.snapshot)
        self._start_queued(cancelling, leases_hold_memory)
        unfinished = [*self._arriving, *(sequence for sequence, _ in self._queued[:1])]
        self._scheduler.first_import = min(unfinished, key=lambda sequence: sequence.order, default=None)

    def close(self) -> None:
        if self.importer:
            self.importer.close()

    def _start_queued(self, cancelling: bool, leases_hold_memory: bool) -> None:
        scheduler, lack_memory, snapshots_may_pass = self._scheduler, False, False
        while self._queued and len(self._arriving) < MAX_PULLS:
            sequence, ticket = self._queued[0]
            if not self._start(sequence, ticket):
                earlier = any(other.order < sequence.order for other in scheduler.waiting[:1])
                busy = self._arriving or cancelling or scheduler.running or earlier
                if (busy or any(s.suspended for s in scheduler.waiting)) and self._fits_an_empty_pool(
                    sequence
                ):
                    lack_memory, snapshots_may_pass = True, not (busy or leases_hold_memory)
                    break
                self.open().decline(ticket)
                self._recompute(sequence, "the host pool has no room for the import")
            del self._queued[0]
        self.lack_memory, scheduler.snapshots_may_pass = lack_memory, snapshots_may_pass

    def _give_up_on_peer(self, late: Ticket) -> None:
        """Or each of its queued imports would hold up the queue for a timeout of its own."""
        queued, self._queued = self._queued, []
        for sequence, ticket in queued:
            if (ticket.host, ticket.port) == (late.host, late.port):
                self.open().decline(ticket)
                self._recompute(sequence, "an earlier import from the same peer timed out")
            else:
                self._queued.append((sequence, ticket))

    def _start(self, sequence: Sequence, ticket: Ticket) -> bool:
        """Starts the pull if the host pool can also take it, and all that are before it, to their ends."""
        cache, reuse, tokens = self._cache, self._scheduler.reuse, len(sequence.tokens)
        lender, held_pages = reuse.lender(sequence)
        earlier = [other for other in self._scheduler.waiting if other.order < sequence.order]
        growth = [self._growth(other, other.result.prompt_tokens) for other in (sequence, *self._arriving)]
        growth += [self._growth(other, other.suspended.tokens if other.suspended else 0) for other in earlier]
        if not reuse.index.make_room(shipping.blank_pages(cache, tokens, held_pages) + sum(growth), lender):
            return False
        snapshot, targets, skip = shipping.blank(cache, tokens, lender, held_pages)
        pull = self.open().pull(ticket, targets, request_label(sequence.tokens, sequence.sampling), skip)
        self._arriving[sequence] = _Arriving(pull, snapshot, ticket)
        return True

    def _fits_an_empty_pool(self, sequence: Sequence) -> bool:
        cache, tokens = self._cache, len(sequence.tokens)
        return shipping.blank_pages(cache, tokens) + self._growth(sequence, tokens) <= cache.ledger.host.pages

    def _growth(self, sequence: Sequence, saved_tokens: int) -> int:
        """The host pages that its admission will take, beyond those of its snapshot."""
        layout = self._cache.layout
        pages = layout.pages(sequence.cache_tokens)
        return (pages - saved_tokens // layout.page_tokens) * self._cache.geometry.worth_offloading(pages)

    def _recompute(self, sequence: Sequence, reason: str) -> None:
        _log.warning("Request %d is computed here, since its import failed: %s", sequence.id, reason)
        sequence.result.transfer_error = reason
        self._scheduler.add(sequence)
