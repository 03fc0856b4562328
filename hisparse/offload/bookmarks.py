"""Where a request leaves snapshots for later ones to resume from. Edges count pages.

A snapshot's windows outweigh a page several times. So one lasts only at intervals, at the last whole page of
a prompt, and where two prompts are seen to part. Each page of a reply replaces the snapshot before.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from hisparse.offload.prefixes import PrefixIndex
from hisparse.offload.request import Snapshot


@dataclass
class _Turn:
    marks: set[int]
    prompt_pages: int
    latest: bytes  # The key of its last snapshot, or empty.


class Bookmarks:
    """A text is named by the hashes of its whole pages. `interval` counts pages."""

    def __init__(self, index: PrefixIndex, page_tokens: int, interval: int) -> None:
        self._index, self._page, self._interval = index, page_tokens, interval
        self._turns: dict[Hashable, _Turn] = {}
        self._replaceable: dict[bytes, Hashable] = {}  # By key: the reply that made it.

    def begin(self, name: Hashable, hashes: list[bytes], prompt_tokens: int, start: int) -> None:
        """A request starts, or starts again, from that token."""
        pages, earlier = prompt_tokens // self._page, self._turns.get(name)
        # The same prompt again must compute its last token, so it may need the page before.
        marks = {self._index.known_pages(hashes), pages, (prompt_tokens - 1) // self._page}
        self._turns[name] = _Turn(marks, pages, earlier.latest if earlier else b"")
        if self._page <= start < prompt_tokens and hashes:  # Another reply must leave this one's start.
            self._replaceable.pop(hashes[: start // self._page][-1], None)

    def end(self, name: Hashable) -> None:
        """The last snapshot of its reply stays."""
        if (turn := self._turns.pop(name, None)) and self._replaceable.get(turn.latest) == name:
            del self._replaceable[turn.latest]

    def mark(self, name: Hashable, edge: int) -> None:
        self._turns[name].marks.add(edge)

    def next_lasting(self, name: Hashable, edge: int) -> int:
        """The first edge after this one at which a snapshot lasts."""
        marks = (mark for mark in self._turns[name].marks if mark > edge)
        return min([(edge // self._interval + 1) * self._interval, *marks])

    def wants(self, name: Hashable, edge: int) -> bool:
        return edge > self._turns[name].prompt_pages or self._lasts(name, edge)

    def shares(self, name: Hashable, hashes: list[bytes]) -> bool:
        """Whether the text has a snapshot already. If the request's own would have lasted, that one does."""
        if self._lasts(name, len(hashes)):
            self._replaceable.pop(hashes[-1], None)
        return hashes[-1] in self._index

    def add(self, name: Hashable, hashes: list[bytes], snapshot: Snapshot) -> None:
        turn = self._turns[name]
        self._index.add(hashes, snapshot)  # First, so that the text's path in the index stays.
        if self._replaceable.get(turn.latest) == name:
            del self._replaceable[turn.latest]
            if turn.latest != hashes[-1]:  # Or else it was evicted, and has been computed again.
                self._index.remove(turn.latest)
        turn.latest = hashes[-1]
        if not self._lasts(name, len(hashes)):
            self._replaceable[turn.latest] = name

    def _lasts(self, name: Hashable, edge: int) -> bool:
        return edge in self._turns[name].marks or edge % self._interval == 0
