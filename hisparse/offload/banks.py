"""Lends the hot buffers of free lines, as further banks, to the requests with the most spilled rows.

Byte for byte a bank saves many times the misses that resident pages do, so a request loses those first.
"""

import heapq
from collections import deque
from collections.abc import Iterable

from hisparse.layout.layout import BORROWED_BANKS, HOT_SLOT_BITS
from hisparse.offload.geometry import Geometry
from hisparse.offload.request import Request
from hisparse.offload.source import PageSource
from hisparse.offload.tables import Tables

_STEPS_BETWEEN_MOVES = 8  # Looking for one takes two passes over the requests.


class Banks:
    """A request takes its line from the right of `free_lines`. Lent ones leave and return on the left."""

    def __init__(self, geometry: Geometry, tables: Tables, source: PageSource) -> None:
        self._tables, self._source, self._pages = tables, source, geometry.hot_pages
        self._page_tokens = geometry.layout.page_tokens
        self._most = min(BORROWED_BANKS, (1 << HOT_SLOT_BITS) // max(geometry.hot_slots, 1) - 1)
        self.size = geometry.hot_pages * source.page_bytes  # Of one, in bytes.
        self.free_lines = deque(reversed(range(geometry.settings.max_requests)))
        self.lent = 0
        self.steps_since_recall = 1 << 30
        self._borrowers: dict[Request, None] = {}
        self._new_lines: list[int] = []

    def neediest(self, requests: Iterable[Request]) -> Request | None:
        """Of those whose spilled rows would fill a further bank. Any other is cheaper to bring back whole."""
        able = (r for r in requests if r.has_hot_buffer and len(r.borrowed) < self._most)
        filling = (r for r in able if self._need(r, 2 + len(r.borrowed)) >= 1)
        return max(filling, key=lambda r: self._need(r, 1 + len(r.borrowed)), default=None)

    def lend(self, request: Request) -> None:
        """There must be a free line, and room."""
        tables, line, place = self._tables, self.free_lines.popleft(), len(request.borrowed)
        self._source.take_pages(tables.cells("hot", line, 0, self._pages))
        tables.set(tables.cells("borrowed", request.line, place, place + 1), line)
        request.borrowed.append(line)
        self._new_lines.append(line)
        self._borrowers[request] = None
        self.lent += 1

    def recall(self, count: int) -> None:
        """Takes back up to so many."""
        for _, request in self._missed_least(count):
            self._take_last(request)
        self.steps_since_recall = 0

    def even_out(self, requests: Iterable[Request]) -> None:
        """Now and then moves a bank to the neediest, if that has twice the need that the loser will have."""
        is_due = self.lent and not self.steps_since_recall % _STEPS_BETWEEN_MOVES
        if is_due and (request := self.neediest(requests)):
            [(need, loser)] = self._missed_least(1)
            if self._need(request, 1 + len(request.borrowed)) > 2 * need:
                self._take_last(loser)
                self.lend(request)

    def take_unfilled(self, request: Request) -> None:
        """Takes back those that its spilled rows no longer fill."""
        while request.borrowed and self._need(request, 1 + len(request.borrowed)) < 1:
            self._take_last(request)

    def take_back(self, request: Request) -> None:
        while request.borrowed:
            self._take_last(request)

    def take_new_lines(self) -> list[int]:
        """Those lent since the last call. Their banks must be emptied."""
        lines, self._new_lines = self._new_lines, []
        return lines

    def _take_last(self, request: Request) -> None:
        """Any other would renumber the request's slots."""
        tables, line = self._tables, request.borrowed.pop()
        place = len(request.borrowed)
        self._source.give_back_pages(tables.cells("hot", line, 0, self._pages))
        tables.set(tables.cells("borrowed", request.line, place, place + 1), -1)
        self.free_lines.appendleft(line)
        self.lent -= 1
        if not place:
            del self._borrowers[request]

    def _missed_least(self, count: int) -> list[tuple[float, Request]]:
        """Lent banks, each as its borrower's need without it, and the borrower."""
        lent = ((self._need(r, left + 1), r) for r in self._borrowers for left in range(len(r.borrowed)))
        return heapq.nsmallest(count, lent, key=lambda bank: bank[0])

    def _need(self, request: Request, banks: int) -> float:
        """How many times its spilled rows would fill so many banks."""
        return (request.tokens / self._page_tokens - request.resident) / (banks * self._pages)
