"""Prefix reuse: the snapshots that sequences leave, and which one a new sequence starts from."""

import dataclasses
from collections.abc import Iterable

import torch

from hisparse.cache.manager import KVManager
from hisparse.engine.sequence import Sequence
from hisparse.errors import CapacityError
from hisparse.offload.bookmarks import Bookmarks
from hisparse.offload.prefixes import PrefixIndex, common_pages, extend_hashes
from hisparse.offload.request import Snapshot


class PrefixReuse:
    def __init__(self, cache: KVManager, interval: int) -> None:
        self.index = PrefixIndex(cache.ledger, cache.drop)
        self._cache, self._interval, self._page = cache, interval, cache.layout.page_tokens
        self._bookmarks = Bookmarks(self.index, self._page, interval // self._page)

    def should_wait(self, sequence: Sequence, start: Snapshot | None, running: Iterable[Sequence]) -> bool:
        """Whether a running sequence is about to compute more of this one's prefix. If so, marks the spot."""
        own = self.reusable(sequence)
        for other in running:
            if other.priority >= sequence.priority and other.pending > 1:
                shared = self._page * common_pages(own, other.hashes)
                if shared > max(other.computed, start.tokens if start else 0):
                    self._bookmarks.mark(other.id, shared // self._page)
                    return True
        return False

    def begin(self, sequence: Sequence) -> None:
        """Call it at each admission."""
        prompt_tokens = sequence.result.prompt_tokens
        self._bookmarks.begin(sequence.id, self.reusable(sequence), prompt_tokens, sequence.computed)

    def room(self, sequence: Sequence) -> int:
        """How many tokens the sequence may take in one step without passing a place for a snapshot."""
        if not self._interval:
            return sequence.pending
        edge = self._bookmarks.next_lasting(sequence.id, sequence.computed // self._page)
        return min(sequence.pending, edge * self._page - sequence.computed)

    def record(self, sequence: Sequence) -> None:
        """Keeps a snapshot after a step, if this is a place for one."""
        edge, beyond = divmod(sequence.computed, self._page)
        if self._interval and not beyond and self._bookmarks.wants(sequence.id, edge):
            self._hash(sequence)
            hashes = sequence.hashes[:edge]
            is_new = not self._bookmarks.shares(sequence.id, hashes)
            if is_new and (snapshot := self.save(sequence, hashes)):
                self._bookmarks.add(sequence.id, hashes, snapshot)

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
        self._bookmarks.end(sequence.id)

    def save(self, sequence: Sequence, prefix: list[bytes] | None = None) -> Snapshot | None:
        """Snapshots a running sequence, evicting unused prefixes for room. None if there is still none.

        One that is to be kept as a `prefix` shares the pages that are stored, and is made in the background.
        """
        host, page_bytes = self._cache.ledger.host, self._cache.layout.host_page_bytes
        while True:
            try:
                if prefix:
                    return self._cache.save_in_background(sequence.id, *self.index.lender(prefix))
                return self._cache.save(sequence.id)
            except CapacityError as error:
                if not self.index.make_room(host.free_pages + error.missing_bytes // page_bytes):
                    return None
            except torch.OutOfMemoryError:
                if self._cache.failure:
                    raise
                return None

    def reusable(self, sequence: Sequence) -> list[bytes]:
        """The hashes of the pages that it could skip: its last token must be computed for its logits."""
        if not self._interval:
            return []
        self._hash(sequence)
        return sequence.hashes[: (len(sequence.tokens) - 1) // self._page]

    def _hash(self, sequence: Sequence) -> None:
        extend_hashes(sequence.hashes, sequence.tokens, self._page, sequence.sampling.cache_salt)
