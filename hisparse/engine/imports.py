"""The decode side of a hand-over: a sequence's prompt arrives as a snapshot while others decode.

It then joins the scheduler as a preempted sequence would. If anything fails, it joins as a new one.
Either way it has kept its place in the queue, unless its peer seemed frozen: then others have passed it.
"""

import logging
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

from hisparse.cache import shipping
from hisparse.cache.manager import KVManager
from hisparse.engine.identity import request_label
from hisparse.engine.scheduler import Scheduler, place_in
from hisparse.engine.sequence import Pick, Sequence
from hisparse.offload.request import Snapshot
from hisparse.transport.importer import Importer, Pull
from hisparse.transport.wire import Address, Ticket

MAX_PULLS = 64  # From peers that answer.
_ORDER = attrgetter("order")
_log = logging.getLogger(__name__)


class _Arriving(NamedTuple):
    pull: Pull
    snapshot: Snapshot
    growth: int
    held_pages: int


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
        self._tickets: dict[Sequence, Ticket] = {}  # Each of these is queued, parked or arriving.
        self._queued: list[Sequence] = []  # For host memory, in the scheduler's order.
        self._parked: dict[Address, list[Sequence]] = {}  # The same, for each peer that seems frozen.
        self._arriving: dict[Sequence, _Arriving] = {}
        self._abandoned: list[_Arriving] = []  # Their pages may still be written.
        self.lack_memory = False  # Whether the first queued import waits for host pages.
        self.reused_tokens = 0  # Those that were not sent, since the host pool had them.

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def hold_memory(self) -> bool:
        return bool(self._arriving or self._abandoned)

    def open(self) -> Importer:
        self.importer = self.importer or self._make_importer()
        return self.importer

    def add(self, sequence: Sequence, ticket: Ticket) -> None:
        self.open().keeper.keep(ticket)
        self._tickets[sequence] = ticket
        queue = self._queue_of(ticket)
        queue.insert(place_in(queue, sequence), sequence)

    def remove(self, sequence: Sequence) -> bool:
        """Abandons the sequence's import. False if it has none."""
        if not (ticket := self._tickets.pop(sequence, None)):
            return False
        if arriving := self._arriving.pop(sequence, None):
            arriving.pull.cancel()
            self._abandoned.append(arriving)
        else:
            queue = self._queue_of(ticket)
            del queue[place_in(queue, sequence)]
            self.open().decline(ticket)
        return True

    def advance(self, leases_hold_memory: bool) -> Iterator[tuple[Sequence, Pick]]:
        """Passes ended imports to the scheduler. Yields those that succeeded, with their token."""
        if not (importer := self.importer):
            return
        for sequence in [sequence for sequence, arriving in self._arriving.items() if arriving.pull.done]:
            pull, snapshot, _, held_pages = arriving = self._arriving.pop(sequence)
            token = Pick.from_bytes(pull.note, sequence.sampling, self._vocabulary_size)
            if pull.error or token is None:
                self._abandoned.append(arriving)
                ticket = self._recompute(sequence, str(pull.error or "the peer sent no valid first token"))
                if pull.error and pull.error.fault == "timeout":
                    self._give_up_on_peer(ticket.address, "an earlier import from the same peer timed out")
            else:
                del self._tickets[sequence]
                self._scheduler.add_prefilled(sequence, snapshot)
                self.reused_tokens += held_pages * self._cache.layout.page_tokens
                yield sequence, token
        if (silences := importer.keeper.silences()) or self._parked:
            self._park(silences)
        # Asked first, so that a pull that ends meanwhile is either waited for or freed.
        cancelling = not all(arriving.pull.done for arriving in self._abandoned)
        for arriving in [arriving for arriving in self._abandoned if arriving.pull.settled]:
            self._abandoned.remove(arriving)
            self._cache.drop(arriving.snapshot)
        self._start_queued(cancelling, leases_hold_memory)
        self._scheduler.first_import = min([*self._answered(), *self._queued[:1]], key=_ORDER, default=None)
        # Two workers may each wait for memory that the other's imports would free. Expiry ends that.
        importer.keeper.renewing = bool(self._scheduler.running or self._arriving or not leases_hold_memory)

    def close(self) -> None:
        if self.importer:
            self.importer.close()

    def _queue_of(self, ticket: Ticket) -> list[Sequence]:
        return self._parked.get(ticket.address, self._queued)

    def _answered(self) -> list[Sequence]:
        """The arriving sequences whose peers do not seem frozen."""
        return [s for s in self._arriving if not (self._parked and self._tickets[s].address in self._parked)]

    def _park(self, silences: dict[Address, float]) -> None:
        """Takes frozen peers' imports out of the others' way, and puts back those of peers that woke."""
        settings = self.open().settings
        for peer in self._parked.keys() - silences.keys():
            self._queued = sorted(self._queued + self._parked.pop(peer), key=_ORDER)
        for peer in silences.keys() - self._parked.keys():
            self._parked[peer] = self._take_queued(peer)
        starved = self.lack_memory or self._scheduler.blocked_by == "host"
        for sequence, arriving in list(self._arriving.items()):
            pull, silence = arriving.pull, silences.get(self._tickets[sequence].address)
            # One that has claimed its lease cannot start again, so it yields only to a need.
            if (
                silence
                and not pull.done
                and (not pull.claimed or (starved and silence > settings.patience_seconds))
            ):
                pull.withdraw()
                self._abandoned.append(self._arriving.pop(sequence))
                self.add(sequence, self._tickets[sequence])
        for peer, silence in silences.items():
            if silence >= settings.timeout_seconds:
                self._give_up_on_peer(
                    peer, f"{settings.timeout_seconds:g} s passed while waiting for the peer"
                )

    def _take_queued(self, peer: Address) -> list[Sequence]:
        theirs = [sequence for sequence in self._queued if self._tickets[sequence].address == peer]
        self._queued = [sequence for sequence in self._queued if self._tickets[sequence].address != peer]
        return theirs

    def _give_up_on_peer(self, peer: Address, reason: str) -> None:
        """Or each of its queued imports would take a timeout of its own."""
        if peer in self._parked:
            theirs, self._parked[peer] = self._parked[peer], []
        else:
            theirs = self._take_queued(peer)
        for sequence in theirs:
            self.open().give_up(self._recompute(sequence, reason))

    def _start_queued(self, cancelling: bool, leases_hold_memory: bool) -> None:
        scheduler, lack_memory, snapshots_may_pass = self._scheduler, False, False
        room, growth = MAX_PULLS - len(self._answered()), sum(a.growth for a in self._arriving.values())
        while self._queued and room > 0:
            sequence = self._queued[0]
            if arriving := self._start(sequence, growth):
                self._arriving[sequence], room, growth = arriving, room - 1, growth + arriving.growth
            else:
                earlier = any(other.order < sequence.order for other in scheduler.waiting[:1])
                busy = self._arriving or cancelling or scheduler.running or earlier
                if (busy or any(s.suspended for s in scheduler.waiting)) and self._fits_an_empty_pool(
                    sequence
                ):
                    lack_memory, snapshots_may_pass = True, not (busy or leases_hold_memory)
                    break
                self.open().decline(self._recompute(sequence, "the host pool has no room for the import"))
            del self._queued[0]
        self.lack_memory, scheduler.snapshots_may_pass = lack_memory, snapshots_may_pass

    def _start(self, sequence: Sequence, arriving_growth: int) -> _Arriving | None:
        """Starts the pull if the host pool can also take it, and all that are before it, to their ends."""
        cache, scheduler, tokens = self._cache, self._scheduler, len(sequence.tokens)
        lender, held_pages = scheduler.reuse.lender(sequence)
        growth, others = (
            scheduler.growth(sequence, tokens),
            arriving_growth + scheduler.growth_before(sequence),
        )
        pages = shipping.blank_pages(cache, tokens, held_pages) + growth + others
        if not scheduler.reuse.index.make_room(pages, lender):
            return None
        snapshot, targets, skip = shipping.blank(cache, tokens, lender, held_pages)
        label = request_label(sequence.tokens, sequence.sampling)
        pull = self.open().pull(self._tickets[sequence], targets, label, skip)
        return _Arriving(pull, snapshot, growth, held_pages)

    def _fits_an_empty_pool(self, sequence: Sequence) -> bool:
        cache, tokens = self._cache, len(sequence.tokens)
        pages = shipping.blank_pages(cache, tokens) + self._scheduler.growth(sequence, tokens)
        return pages <= cache.ledger.host.pages

    def _recompute(self, sequence: Sequence, reason: str) -> Ticket:
        """Returns the ticket that it had."""
        _log.warning("Request %d is computed here, since its import failed: %s", sequence.id, reason)
        sequence.result.transfer_error = reason
        self._scheduler.add(sequence)
        return self._tickets.pop(sequence)
