"""Decides which sequences run, and how many tokens each brings to a step."""

import bisect
from operator import attrgetter

from hisparse.cache.manager import KVManager
from hisparse.engine.reuse import PrefixReuse
from hisparse.engine.sequence import Sequence

_ORDER = attrgetter("order")


class Scheduler:
    """Both lists are in order of priority, then of arrival. No sequence overtakes one that lacks memory."""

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
        self._forget_suspension(sequence)

    def schedule(self) -> dict[Sequence, int]:
        """The next step: a token of each decoding sequence, and chunks of prompts up to the budget."""
        place = 0
        while place < len(self.waiting) and self._may_start(sequence := self.waiting[place]):
            start = sequence.suspended or self._reuse.find(sequence)
            if not sequence.suspended and self._reuse.should_wait(sequence, start, self.running):
                place += 1
            elif not self._admit(sequence):
                break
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

    def _may_start(self, sequence: Sequence) -> bool:
        """A quick test, which spares a full engine the search for a prefix."""
        return (
            len(self.running) < self._cache.settings.max_requests
            or self.running[-1].priority < sequence.priority
        )

    def _admit(self, sequence: Sequence) -> bool:
        cache, tokens = self._cache, sequence.cache_tokens
        while True:
            start = sequence.suspended or self._reuse.find(sequence)
            while cache.lacks_host_memory(tokens, start) and self._reuse.index.evict(keep=start):
                pass
            if cache.refusal(tokens, start) is None:
                break
            lower = [other.id for other in self.running if other.priority < sequence.priority]
            if not self.running:
                self._give_up_a_snapshot()
            elif (
                not lower
                or cache.refusal(tokens, start, without=lower)
                or not self._suspend(self.running[-1])
            ):
                return False
        cache.admit(sequence.id, tokens, start)
        sequence.computed = cache.length(sequence.id)
        if not sequence.result.preemptions:
            sequence.result.cached_tokens = sequence.computed
        self._forget_suspension(sequence)
        self._reuse.mark(sequence)
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=_ORDER)
        return True

    def _suspend(self, sequence: Sequence) -> bool:
        """Moves a running sequence to host memory, if that has room."""
        snapshot = self._reuse.save(sequence) if sequence.computed else None
        if sequence.computed and not snapshot:
            return False
        self.remove(sequence)
        sequence.suspended = snapshot
        sequence.result.preemptions += bool(snapshot)
        self.add(sequence)
        return True

    def _give_up_a_snapshot(self) -> None:
        """With nothing running, only snapshots can be in the way. Recomputing is better than hanging."""
        if not self._reuse.index.evict():
            self._forget_suspension(next(s for s in reversed(self.waiting) if s.suspended))

    def _forget_suspension(self, sequence: Sequence) -> None:
        if sequence.suspended:
            self._cache.drop(sequence.suspended)
            sequence.suspended = None
