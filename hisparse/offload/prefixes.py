"""Finds snapshots by the tokens that they hold, so that a request can skip the prefill of a known prefix."""

import bisect
import hashlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hisparse.offload.holds import Holds
from hisparse.offload.ledger import Ledger
from hisparse.offload.request import Snapshot

_ROOT = b""


class _Key(NamedTuple):
    last_hash: bytes
    lends_only: bool = False


def extend_hashes(
    hashes: list[bytes], tokens: Sequence[int], page_tokens: int, salt: str | None = None
) -> None:
    """Adds a hash for each further whole page. It covers the salt and all tokens up to that page's end."""
    for first in range(len(hashes) * page_tokens, len(tokens) - page_tokens + 1, page_tokens):
        page = np.array(tokens[first : first + page_tokens], dtype=np.int32).tobytes()
        hashes.append(hashlib.sha256((hashes[-1] if hashes else _seed(salt)) + page).digest())


def _seed(salt: str | None) -> bytes:
    """Longer than a page's hash, so that no salt can pose as the start of another text."""
    return _ROOT if salt is None else hashlib.sha512(salt.encode(errors="surrogatepass")).digest()


def common_pages(first: list[bytes], second: list[bytes]) -> int:
    """Once two lists of hashes differ they stay different, so bisection finds the place."""
    return bisect.bisect(
        range(min(len(first), len(second))), False, key=lambda page: first[page] != second[page]
    )


class PrefixIndex:
    """Owns snapshots. A prefix is the list of its whole pages' hashes.

    Only a snapshot that ends on a page edge can be resumed from. Others lend their pages to imports.
    """

    def __init__(self, ledger: Ledger, drop: Callable[[Snapshot], None]) -> None:
        self._geometry, self._host, self._drop = ledger.geometry, ledger.host, drop
        self._snapshots: dict[_Key, Snapshot] = {}  # Least recently used first.
        self.clock = 0  # Counts the uses of snapshots.
        self._used_at: dict[_Key, int] = {}
        # The tree of all their pages' hashes, in which a snapshot ends at every leaf.
        self._parents: dict[bytes, bytes] = {}
        self._children: dict[bytes, dict[bytes, None]] = {}
        self._holds = Holds(self._host.pages)  # The references that are this index's.

    def __contains__(self, last_hash: bytes) -> bool:
        return _Key(last_hash) in self._snapshots

    @property
    def unused_pages(self) -> int:
        """The host pages that nothing else holds."""
        return int(((self._holds.counts == self._host.references) & (self._holds.counts > 0)).sum())

    @property
    def conversations(self) -> int:
        """The stored texts that no other continues."""
        return len(self._parents) - len(self._children) + bool(self._children)

    @property
    def held_bytes(self) -> int:
        """Those that running requests share included."""
        return self._holds.held * self._geometry.layout.host_page_bytes

    def goes_before(self, host_page: int, idle_since: int) -> bool:
        """Whether a snapshot should go before that page of an engine's oldest prefix, idle since a `clock`.

        Not if the page is older than every snapshot, or it would shield the old prefixes behind it.
        """
        if not self._holds.counts[host_page]:
            return False
        return self._used_at[next(iter(self._snapshots))] <= idle_since

    def add(self, hashes: list[bytes], snapshot: Snapshot, lends_only: bool = False) -> None:
        key = _Key(hashes[-1], lends_only or snapshot.tokens % self._geometry.layout.page_tokens > 0)
        self._remove(key)
        self._snapshots[key] = snapshot
        self._use(key)
        self._holds.add(snapshot.pages)
        for child, parent in pairwise(reversed([_ROOT, *hashes])):
            if child in self._parents:
                break
            self._parents[child] = parent
            self._children.setdefault(parent, {})[child] = None

    def find(self, hashes: list[bytes]) -> Snapshot | None:
        """The snapshot of the longest prefix, which becomes the most recently used."""
        known = hashes[: self.known_pages(hashes)]
        return next((self._use(_Key(last)) for last in reversed(known) if last in self), None)

    def known_pages(self, hashes: list[bytes]) -> int:
        """How many leading pages some snapshot holds, whether or not one ends there."""
        return bisect.bisect(hashes, False, key=lambda key: key not in self._parents)

    def lender(self, hashes: list[bytes]) -> tuple[Snapshot | None, int]:
        """A snapshot that holds the most leading pages, and how many. It becomes the most recently used."""
        if not (pages := self.known_pages(hashes)):
            return None, 0
        node = hashes[pages - 1]
        while not (key := self._ending_at(node)):
            node = next(reversed(self._children[node]))
        return self._use(key), pages

    def remove(self, last_hash: bytes) -> None:
        self._remove(_Key(last_hash))

    def make_room(self, pages: int, keep: Snapshot | None = None) -> bool:
        """Evicts until `pages` host pages are free. If that cannot be done, it evicts nothing."""
        if self._host.free_pages < pages:
            freeable = self._holds.counts == self._host.references
            if keep:
                freeable[keep.pages] = False
            if freeable.sum() < pages:
                return False
        while self._host.free_pages < pages:
            self.evict(keep)
        return True

    def make_room_for(self, max_tokens: int, start: Snapshot | None) -> None:
        """Makes room for a new request's host pages, if it is one that would be offloaded."""
        layout = self._geometry.layout
        if self._geometry.worth_offloading(pages := layout.pages(max_tokens)):
            self.make_room(pages - (start.tokens // layout.page_tokens if start else 0), keep=start)

    def evict(self, keep: Snapshot | None = None) -> bool:
        """Drops the least recently used snapshot other than `keep`, if there is one."""
        oldest = next((key for key, snapshot in self._snapshots.items() if snapshot is not keep), None)
        if oldest is not None:
            self._remove(oldest)
        return oldest is not None

    def _remove(self, key: _Key) -> None:
        if snapshot := self._snapshots.pop(key, None):
            del self._used_at[key]
            self._holds.remove(snapshot.pages)
            self._drop(snapshot)
            node = key.last_hash
            while node != _ROOT and node not in self._children and not self._ending_at(node):
                child, node = node, self._parents.pop(node)
                del self._children[node][child]
                if not self._children[node]:
                    del self._children[node]

    def _ending_at(self, node: bytes) -> _Key | None:
        return next((key for key in (_Key(node), _Key(node, True)) if key in self._snapshots), None)

    def _use(self, key: _Key) -> Snapshot:
        self._snapshots[key] = self._snapshots.pop(key)
        self.clock = self._used_at[key] = self.clock + 1
        return self._snapshots[key]
