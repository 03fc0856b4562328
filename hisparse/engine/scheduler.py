"""Decides which sequences run, and how many tokens each brings to a step."""

import bisect
from operator import attrgetter

from hisparse.cache.manager import KVManager
from hisparse.cache.request import Snapshot
from hisparse.engine.reuse import PrefixReuse
from hisparse.engine.sequence import Sequence

_ORDER = attrgetter("order")


class Scheduler:
    """Both lists are in order of priority, then of arrival, and no waiting sequence overtakes another."""

    def __init__(self, cache: KVManager, max_batch_tokens: int, prefix_interval: int) -> None:
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._cache, self._max_batch_tokens = cache, max_batch_tokens
        self._reuse = PrefixReuse(cache, prefix_interval)

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_ORDER)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._cache.release(sequence.id)
        self._reuse.forget(sequence)
        self._forget_suspension(sequence)

    def requeue(self, sequence: Sequence, snapshot: Snapshot | None = None) -> None:
        """Takes a sequence off the GPU. Without a snapshot, it will recompute."""
        self.remove(sequence)
        sequence.suspended = snapshot
        self.add(sequence)

    def schedule(self) -> dict[Sequence, int]:
        """The next step: a token of each decoding sequence, and chunks of prompts up to the budget."""
        while self.waiting and self._advance_queue(self.waiting[0]):
            pass
        batch, budget = {}, self._max_batch_tokens
        for sequence in self.running:
            if sequence.pending == 1:
                batch[sequence] = 1
            elif budget:
                batch[sequence] = min(self._reuse.room(sequence), budget)
                budget -= batch[sequence]
        return batch

    def advance(self, batch: dict[Sequence, int]) -> None:
        """Call once the step's work has been launched."""
        for sequence, tokens in batch.items():
            sequence.computed += tokens
            self._reuse.record(sequence)

    def _advance_queue(self, sequence: Sequence) -> bool:
        """Admits the sequence, or frees something for it. False if it must wait."""
        cache, tokens = self._cache, sequence.cache_tokens
        lower = [other.id for other in self.running if other.priority < sequence.priority]
        if len(self.running) == cache.settings.max_requests and not lower:
            return False
        start = sequence.suspended or self._reuse.index.find(self._reuse.reusable(sequence))
        if not sequence.suspended and self._reuse.should_wait(sequence, start, self.running):
            return False
        self._reuse.index.make_room_for(tokens, start)
        if cache.refusal(tokens, start) is None:
            self._admit(sequence, start)
            return True
        if not self.running:
            self._give_up_a_snapshot()
            return True
        if lower and cache.refusal(tokens, start, without=lower) is None:
            return self._suspend(self.running[-1])
        return False

    def _admit(self, sequence: Sequence, start: Snapshot | None) -> None:
        self._cache.admit(sequence.id, sequence.cache_tokens, start)
        first_time, sequence.computed = not sequence.computed, self._cache.length(sequence.id)
        if first_time:
            sequence.result.cached_tokens = sequence.computed
        self._forget_suspension(sequence)
        self._reuse.mark(sequence)
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=_ORDER)

    def _suspend(self, sequence: Sequence) -> bool:
        """Moves a running sequence to host memory, if that has room."""
        snapshot = self._reuse.save(sequence) if sequence.computed else None
        if sequence.computed and not snapshot:
            return False
        sequence.result.preemptions += bool(snapshot)
        self.requeue(sequence, snapshot)
        return True

    def _give_up_a_snapshot(self) -> None:
        """With nothing running, only snapshots can be in the way. Recomputing is better than hanging."""
        if not self._reuse.index.evict():
            self._forget_suspension(next(s for s in reversed(self.waiting) if s.suspended))

    def _forget_suspension(self, sequence: Sequence) -> None:
        if sequence.suspended:
            self._cache.drop(sequence.suspended)
            sequence.suspended = None
