"""Finds snapshots by the tokens that they hold, so that a request can skip the prefill of a known prefix."""

import bisect
import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from hisparse.cache.manager import KVManager
from hisparse.cache.request import Snapshot


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], page_tokens: int) -> None:
    """Adds a hash for each further whole page. It covers all tokens up to that page's end."""
    for first in range(len(hashes) * page_tokens, len(tokens) - page_tokens + 1, page_tokens):
        page = np.array(tokens[first : first + page_tokens], dtype=np.int32).tobytes()
        hashes.append(hashlib.sha256((hashes[-1] if hashes else b"") + page).digest())


def common_pages(first: list[bytes], second: list[bytes]) -> int:
    """Once two lists of hashes differ they stay different, so bisection finds the place."""
    return bisect.bisect(
        range(min(len(first), len(second))), False, key=lambda page: first[page] != second[page]
    )


class PrefixIndex:
    """Owns snapshots. A prefix is the list of its whole pages' hashes.

    Only a snapshot that ends on a page edge can be resumed from. Others lend their pages to imports.
    """

    def __init__(self, cache: KVManager) -> None:
        self._cache = cache
        self._snapshots: dict[bytes, tuple[Snapshot, list[bytes]]] = {}  # Least recently used first.
        self._pages: Counter[bytes] = Counter()
        self._host = cache.pools.host
        self._references = np.zeros_like(self._host.references)  # Those that this index holds.

    def __contains__(self, last_hash: bytes) -> bool:
        return last_hash in self._snapshots

    @property
    def unused_pages(self) -> int:
        """The host pages that nothing else holds."""
        return int(((self._references == self._host.references) & (self._references > 0)).sum())

    def add(self, hashes: list[bytes], snapshot: Snapshot) -> None:
        key = hashes[-1] + (b"+" if snapshot.tokens % self._cache.layout.page_tokens else b"")
        self.remove(key)
        self._snapshots[key] = (snapshot, hashes)
        self._pages.update(hashes)
        self._references[snapshot.pages] += 1

    def find(self, hashes: list[bytes]) -> Snapshot | None:
        """The snapshot of the longest prefix, which becomes the most recently used."""
        for key in reversed(hashes):
            if key in self._snapshots:
                self._snapshots[key] = self._snapshots.pop(key)
                return self._snapshots[key][0]
        return None

    def known_pages(self, hashes: list[bytes]) -> int:
        """How many leading pages some snapshot holds, whether or not one ends there."""
        return next((count for count, key in enumerate(hashes) if key not in self._pages), len(hashes))

    def lender(self, hashes: list[bytes]) -> tuple[Snapshot | None, int]:
        """The snapshot that holds the most leading pages, and how many. It becomes the most recently used."""
        if pages := self.known_pages(hashes):
            for key, (snapshot, own) in reversed(self._snapshots.items()):
                if own[pages - 1 : pages] == hashes[pages - 1 : pages]:
                    self._snapshots[key] = self._snapshots.pop(key)
                    return snapshot, pages
        return None, 0

    def remove(self, last_hash: bytes) -> None:
        if entry := self._snapshots.pop(last_hash, None):
            self._references[entry[0].pages] -= 1
            self._cache.drop(entry[0])
            for key in entry[1]:
                self._pages[key] -= 1
                if not self._pages[key]:
                    del self._pages[key]

    def make_room(self, pages: int, keep: Snapshot | None = None) -> bool:
        """Evicts until `pages` host pages are free. If that cannot be done, it evicts nothing."""
        if self._host.free_pages < pages:
            freeable = self._references == self._host.references
            if keep:
                freeable[keep.pages] = False
            if freeable.sum() < pages:
                return False
        while self._host.free_pages < pages:
            self.evict(keep)
        return True

    def make_room_for(self, max_tokens: int, start: Snapshot | None) -> None:
        """Makes room for a new request's host pages, if it is one that would be offloaded."""
        layout = self._cache.layout
        if self._cache.pools.geometry.worth_offloading(pages := layout.pages(max_tokens)):
            self.make_room(pages - (start.tokens // layout.page_tokens if start else 0), keep=start)

    def evict(self, keep: Snapshot | None = None) -> bool:
        """Drops the least recently used snapshot other than `keep`, if there is one."""
        oldest = next((key for key, (snapshot, _) in self._snapshots.items() if snapshot is not keep), None)
        if oldest is not None:
            self.remove(oldest)
        return oldest is not None
