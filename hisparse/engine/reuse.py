"""Prefix reuse: where sequences leave snapshots, and which one a new sequence starts from.

A snapshot's windows outweigh a page several times, so one is kept only at intervals, at the last whole
page of a prompt and of a reply, and where two prompts are seen to part.
"""

import dataclasses
from collections.abc import Iterable

import torch

from hisparse.cache.manager import KVManager
from hisparse.engine.sequence import Sequence
from hisparse.errors import CapacityError
from hisparse.offload.prefixes import PrefixIndex, common_pages, extend_hashes
from hisparse.offload.request import Snapshot


class PrefixReuse:
    def __init__(self, cache: KVManager, interval: int) -> None:
        self.index = PrefixIndex(cache.ledger, cache.drop)
        self._cache, self._interval, self._page = cache, interval, cache.layout.page_tokens
        self._latest_of_reply: dict[int, bytes] = {}  # By sequence: a snapshot that its next page replaces.

    def should_wait(self, sequence: Sequence, start: Snapshot | None, running: Iterable[Sequence]) -> bool:
        """Whether a running sequence is about to compute more of this one's prefix. If so, marks the spot."""
        own = self.reusable(sequence)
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
            parting = self.index.known_pages(self.reusable(sequence)) * page
            # The same prompt again must compute its last token, so it may need the page before.
            sequence.marks |= {parting, prompt // page * page, (prompt - 1) // page * page}
            if page <= sequence.computed < prompt:
                self._keep(sequence.hashes[sequence.computed // page - 1])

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
        self._hash(sequence)
        hashes = sequence.hashes[: length // self._page]
        if hashes[-1] not in self.index and (snapshot := self.save(sequence)):
            self.index.add(hashes, snapshot)
            if replaced := self._latest_of_reply.pop(sequence.id, None):
                self.index.remove(replaced)
            if not lasting:
                self._latest_of_reply[sequence.id] = hashes[-1]
        elif lasting:
            self._keep(hashes[-1])

    def lender(self, sequence: Sequence) -> tuple[Snapshot | None, int]:
        """The stored snapshot that holds most of a prompt that is to be imported, and how many pages."""
        if self._interval:
            self._hash(sequence)
        return self.index.lender(sequence.hashes)

    def remember(self, sequence: Sequence, imported: Snapshot) -> None:
        """Keeps an imported prompt, so that the next turn of its conversation need not send it again."""
        if sequence.hashes:
            self._cache.ledger.host.share(imported.pages)
            self.index.add(sequence.hashes, dataclasses.replace(imported))

    def forget(self, sequence: Sequence) -> None:
        """A sequence has left the GPU, so its reply's latest snapshot stays."""
        self._latest_of_reply.pop(sequence.id, None)

    def save(self, sequence: Sequence) -> Snapshot | None:
        """Snapshots a running sequence, evicting unused prefixes for room. None if there is still none."""
        host, page_bytes = self._cache.ledger.host, self._cache.layout.host_page_bytes
        while True:
            try:
                return self._cache.save(sequence.id)
            except CapacityError as error:
                if not self.index.make_room(host.free_pages + error.missing_bytes // page_bytes):
                    return None
            except torch.OutOfMemoryError:
                if self._cache.failure:
                    raise
                return None

    def _keep(self, key: bytes) -> None:
        """Another prompt ends at this snapshot, so the reply that made it must not replace it."""
        self._latest_of_reply = {owner: own for owner, own in self._latest_of_reply.items() if own != key}

    def reusable(self, sequence: Sequence) -> list[bytes]:
        """The hashes of the pages that it could skip: its last token must be computed for its logits."""
        if not self._interval:
            return []
        self._hash(sequence)
        return sequence.hashes[: (len(sequence.tokens) - 1) // self._page]

    def _hash(self, sequence: Sequence) -> None:
        extend_hashes(sequence.hashes, sequence.tokens, self._page, sequence.sampling.cache_salt)
