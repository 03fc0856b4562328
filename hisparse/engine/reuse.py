"""Prefix reuse: where sequences leave snapshots, and which one a new sequence starts from.

A snapshot's windows outweigh a page several times, so one is kept only at intervals, at the last whole
page of a prompt and of a reply, and where two prompts are seen to part.
"""

from collections.abc import Iterable

from hisparse.cache.manager import KVManager
from hisparse.cache.prefix import PrefixIndex, common_pages, extend_hashes
from hisparse.cache.request import Snapshot
from hisparse.engine.sequence import Sequence
from hisparse.errors import CapacityError


class PrefixReuse:
    def __init__(self, cache: KVManager, interval: int) -> None:
        self.index = PrefixIndex(cache)
        self._cache, self._interval, self._page = cache, interval, cache.layout.page_tokens

    def find(self, sequence: Sequence) -> Snapshot | None:
        return self.index.find(self._reusable(sequence))

    def should_wait(self, sequence: Sequence, start: Snapshot | None, running: Iterable[Sequence]) -> bool:
        """Whether a running sequence is about to compute more of this one's prefix. If so, marks the spot."""
        own = self._reusable(sequence)
        for other in running:
            if other.priority >= sequence.priority and other.pending > 1:
                shared = self._page * common_pages(own, other.hashes)
                if shared > max(other.computed, start.tokens if start else 0):
                    other.marks.add(shared)
                    return True
        return False

    def mark(self, sequence: Sequence) -> None:
        """Chooses where a newly admitted sequence will keep snapshots."""
        if self._interval:
            prompt, page = sequence.result.prompt_tokens, self._page
            parting = self.index.known_pages(self._reusable(sequence)) * page
            # The same prompt again must compute its last token, so it may need the page before.
            sequence.marks |= {parting, prompt // page * page, (prompt - 1) // page * page}

    def room(self, sequence: Sequence) -> int:
        """How many tokens the sequence may take in one step without passing a place for a snapshot."""
        if not self._interval:
            return sequence.pending
        ahead = [mark - sequence.computed for mark in sequence.marks if mark > sequence.computed]
        return min(sequence.pending, self._interval - sequence.computed % self._interval, *ahead)

    def record(self, sequence: Sequence) -> None:
        """Keeps a snapshot after a step, if this is a place for one."""
        length = sequence.computed
        if not self._interval or length % self._page:
            return
        lasting = length % self._interval == 0 or length in sequence.marks
        if not lasting and length < sequence.result.prompt_tokens:
            return
        extend_hashes(sequence.hashes, sequence.tokens, self._page)
        hashes = sequence.hashes[: length // self._page]
        if hashes[-1] not in self.index and (snapshot := self.save(sequence)):
            self.index.add(hashes, snapshot)
            if sequence.reply_snapshot:
                self.index.remove(sequence.reply_snapshot)
            sequence.reply_snapshot = None if lasting else hashes[-1]

    def save(self, sequence: Sequence) -> Snapshot | None:
        """Snapshots a running sequence, evicting unused prefixes for room. None if there is still none."""
        while True:
            try:
                return self._cache.save(sequence.id)
            except CapacityError as error:
                if error.permanent or not self.index.evict():
                    return None

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        """The hashes of the pages that it could skip: its last token must be computed for its logits."""
        if not self._interval:
            return []
        extend_hashes(sequence.hashes, sequence.tokens, self._page)
        return sequence.hashes[: (len(sequence.tokens) - 1) // self._page]
