"""Decides which sequences run, and how many tokens each brings to a step."""

import bisect
from operator import attrgetter
from typing import NamedTuple

from hisparse.cache import shipping
from hisparse.cache.manager import KVManager
from hisparse.engine.reuse import PrefixReuse
from hisparse.engine.sequence import Sequence
from hisparse.offload.request import Snapshot

_ORDER = attrgetter("order")


class _Outcome(NamedTuple):
    advanced: bool
    full_pool: str | None = None


_ADVANCED = _Outcome(True)


class Scheduler:
    """Both lists are in order of priority, then of arrival. Sequences are admitted in that order too."""

    def __init__(self, cache: KVManager, max_batch_tokens: int, prefix_interval: int) -> None:
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._growths: list[int] = []  # Of each waiting sequence.
        self._total_growth = 0
        self._cache, self._max_batch_tokens = cache, max_batch_tokens
        self.reuse = PrefixReuse(cache, prefix_interval)
        self.blocked_by: str | None = None  # The pool that kept the first waiting sequence out of the step.
        # The first sequence whose import has not ended. It keeps its place, so that the speed of transfers
        # decides no order. Snapshots behind it may pass only when nothing else can free the memory it needs.
        self.first_import: Sequence | None = None
        self.snapshots_may_pass = False
        self.preemptions = self.resumes = self.prefix_query_tokens = self.prefix_hit_tokens = 0

    def add(self, sequence: Sequence) -> None:
        sequence.timing.waiting(sequence.computed)
        place = place_in(self.waiting, sequence)
        self.waiting.insert(place, sequence)
        self._growths.insert(
            place, self.growth(sequence, sequence.suspended.tokens if sequence.suspended else 0)
        )
        self._total_growth += self._growths[place]

    def add_prefilled(self, sequence: Sequence, snapshot: Snapshot) -> None:
        """Adds a sequence whose whole prompt is in a snapshot, which it now owns."""
        sequence.suspended = snapshot
        sequence.computed = sequence.result.cached_tokens = snapshot.tokens
        self.reuse.remember(sequence, snapshot)
        self.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        else:
            self._stop_waiting(sequence)
        self._cache.release(sequence.id)
        self.reuse.forget(sequence)
        self._forget_suspension(sequence)

    def requeue(self, sequence: Sequence, snapshot: Snapshot | None = None) -> None:
        """Takes a sequence off the GPU. Without a snapshot, it will recompute."""
        self.remove(sequence)
        sequence.suspended = snapshot
        self.add(sequence)

    def growth(self, sequence: Sequence, saved_tokens: int) -> int:
        """The host pages that its admission will take, beyond those of a snapshot of `saved_tokens`."""
        layout = self._cache.layout
        pages = layout.pages(sequence.cache_tokens)
        return (pages - saved_tokens // layout.page_tokens) * self._cache.geometry.worth_offloading(pages)

    def growth_before(self, sequence: Sequence) -> int:
        """That of all that wait before it. It sums the shorter side of the queue."""
        place = place_in(self.waiting, sequence)
        if 2 * place < len(self.waiting):
            return sum(self._growths[:place])
        return self._total_growth - sum(self._growths[place:])

    def schedule(self, transfers_hold_memory: bool = False) -> dict[Sequence, int]:
        """The next step: a token of each decoding sequence, and chunks of prompts up to the budget.

        A turn whose blocks come back in the background sits its first step out.
        """
        self._cache.end_copies()  # Or the step, in waiting for these, would wait for the new ones too.
        outcome = _ADVANCED
        while outcome.advanced and (sequence := self._next_in_line()):
            outcome = self._advance_queue(sequence, transfers_hold_memory)
        self.blocked_by = outcome.full_pool
        batch, budget = {}, self._max_batch_tokens
        for sequence in self.running:
            if self._cache.is_being_copied(sequence.id):
                continue
            if sequence.pending == 1:
                batch[sequence] = 1
            elif budget:
                batch[sequence] = min(self.reuse.room(sequence), budget)
                budget -= batch[sequence]
        return batch

    def advance(self, batch: dict[Sequence, int]) -> None:
        """Call once the step's work has been launched."""
        for sequence, tokens in batch.items():
            sequence.computed += tokens
            self.reuse.record(sequence)

    def _next_in_line(self) -> Sequence | None:
        for sequence in self.waiting:
            if not self.first_import or sequence.order < self.first_import.order:
                return sequence
            if not self.snapshots_may_pass:
                break
            if sequence.suspended:
                return sequence
        return None

    def _advance_queue(self, sequence: Sequence, transfers_hold_memory: bool) -> _Outcome:
        """Admits the sequence or frees something for it, unless it must wait."""
        cache, tokens = self._cache, sequence.cache_tokens
        lower = [other.id for other in self.running if other.priority < sequence.priority]
        if len(self.running) == cache.settings.max_requests and not lower:
            return _Outcome(False, "requests")
        start = sequence.suspended or self.reuse.index.find(self.reuse.reusable(sequence))
        if not sequence.suspended and self.reuse.should_wait(sequence, start, self.running):
            return _Outcome(False)
        if (
            sequence.export
            and not self._room_to_export(sequence, start)
            and (transfers_hold_memory or self.running)
        ):
            return _Outcome(False, "host")
        self.reuse.index.make_room_for(tokens, start)
        if (refusal := cache.refusal(tokens, start)) is None:
            self._admit(sequence, start)
            return _ADVANCED
        if not self.running:
            # Only snapshots can be in the way. Recomputing is better than hanging, but transfers end.
            freed = self.reuse.index.evict() or (not transfers_hold_memory and self._give_up_a_suspension())
            return _ADVANCED if freed else _Outcome(False, refusal.pool)
        if lower and cache.refusal(tokens, start, without=lower) is None:
            return _ADVANCED if self._suspend(self.running[-1]) else _Outcome(False, "host")
        return _Outcome(False, refusal.pool)

    def _room_to_export(self, sequence: Sequence, start: Snapshot | None) -> bool:
        """Whether the host pool can take its snapshot, after those of the exports that already run."""
        cache, layout = self._cache, self._cache.layout
        shared = start.tokens // layout.page_tokens if start else 0
        pages = shipping.blank_pages(cache, sequence.cache_tokens) - shared
        for other in self.running:
            if other.export:
                pages += shipping.blank_pages(cache, other.cache_tokens)
                own = layout.pages(other.cache_tokens)
                pages -= own * cache.geometry.worth_offloading(own)
        return self.reuse.index.make_room(pages, keep=start)

    def _admit(self, sequence: Sequence, start: Snapshot | None) -> None:
        sequence.timing.admitted(prefilled=bool(sequence.suspended))
        self._cache.admit(sequence.id, sequence.cache_tokens, start)
        first_time, sequence.computed = not sequence.computed, self._cache.length(sequence.id)
        self.resumes += start is not None
        if first_time:
            sequence.result.cached_tokens = sequence.computed
            self.prefix_query_tokens += sequence.result.prompt_tokens
            self.prefix_hit_tokens += sequence.computed
        self._forget_suspension(sequence)
        self.reuse.begin(sequence)
        self._stop_waiting(sequence)
        bisect.insort(self.running, sequence, key=_ORDER)

    def _suspend(self, sequence: Sequence) -> bool:
        """Moves a running sequence to host memory, if that has room."""
        snapshot = self.reuse.save(sequence) if sequence.computed else None
        if sequence.computed and not snapshot:
            return False
        sequence.result.preemptions += bool(snapshot)
        self.preemptions += bool(snapshot)
        self.requeue(sequence, snapshot)
        return True

    def _give_up_a_suspension(self) -> bool:
        self.requeue(next(s for s in reversed(self.waiting) if s.suspended))
        return True

    def _stop_waiting(self, sequence: Sequence) -> None:
        place = self.waiting.index(sequence, place_in(self.waiting, sequence))
        del self.waiting[place]
        self._total_growth -= self._growths.pop(place)

    def _forget_suspension(self, sequence: Sequence) -> None:
        if sequence.suspended:
            self._cache.drop(sequence.suspended)
            sequence.suspended = None


def place_in(queue: list[Sequence], sequence: Sequence) -> int:
    """Where it stands, or belongs. Most come at the end, and leave from the front."""
    if not queue or queue[-1].order < sequence.order:
        return len(queue)
    if queue[0] is sequence:
        return 0
    return bisect.bisect_left(queue, sequence.order, key=_ORDER)
