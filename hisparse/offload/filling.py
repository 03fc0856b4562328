"""Where the rows of newly resident pages come from. Those that the GPU has already do not cross the link.

Requests share a host page only once it is whole, and then none writes it again. So a resident page with its
rows can stand in for it: while its request runs, and afterwards until the source has another use for it.
"""

from collections.abc import Collection

import numpy as np

from hisparse.layout.layout import Layout
from hisparse.offload.host_pages import HostPages
from hisparse.offload.placement import Fill
from hisparse.offload.request import Request
from hisparse.offload.source import PageSource
from hisparse.offload.tables import Tables


class Filling:
    """`requests` is a live view of those that are admitted."""

    def __init__(
        self,
        layout: Layout,
        tables: Tables,
        host: HostPages,
        source: PageSource,
        requests: Collection[Request],
    ) -> None:
        self._layout, self._tables, self._host = layout, tables, host
        self._source, self._requests = source, requests
        # Since the last `due`: who has changed, with the first resident page that may lack its rows.
        self._first_unfilled: dict[Request, int] = {}

    def at_hand(self, host_pages: np.ndarray) -> int:
        """How many of a history's first pages the GPU has."""
        found = 0
        for other in self._requests:
            count = min(self._filled(other), len(host_pages))
            if count > found and other.host_pages[found] == host_pages[found]:
                found = int(np.append(other.host_pages[:count] == host_pages[:count], False).argmin())
        return found + self._source.count_kept(self._host.names(host_pages[found:]))

    def take_pages(self, request: Request, first: int, end: int) -> None:
        """For its resident pages from `first` to `end`, of which there may be none."""
        cells = self._tables.cells("resident", request.line, first, end)
        found = self._source.reclaim_pages(cells, self._host.names(request.host_pages[first:end]))
        request.reclaimed = np.concatenate([request.reclaimed[:first], found])
        self.refill(request, first)

    def refill(self, request: Request, first_page: int) -> None:
        """Has the next placement fill the request's resident pages, from this one on."""
        self._first_unfilled[request] = min(first_page, self._first_unfilled.get(request, first_page))

    def release(self, request: Request, cells: np.ndarray) -> None:
        """The cells are those of all its pages, the resident ones first."""
        self._source.leave_pages(cells, self._host.names(request.host_pages[: self._filled(request)]))
        self._first_unfilled.pop(request, None)

    def due(self) -> tuple[list[Request], list[Fill]]:
        """The requests that have changed since the last call, and the copies that they need."""
        changed, fills = [*self._first_unfilled], []
        for request in changed:
            first = self._first_unfilled[request]
            end = min(request.resident, self._layout.pages(request.tokens))
            if not request.reclaimed[first:end].all():
                fills.append(self._fill(request, first, end))
            del self._first_unfilled[request]  # Now it can stand in for the next.
        return changed, fills

    def _fill(self, request: Request, first: int, end: int) -> Fill:
        tables, pages, lacking = self._tables, request.host_pages[first:end], ~request.reclaimed[first:end]
        twins, place = np.full(len(pages), -1), int(lacking.argmax())
        for other in self._requests:
            count = min(self._filled(other), end) - first
            # Histories share their beginnings, so one page tells whether another request can help.
            if count > place and other.host_pages[first + place] == pages[place]:
                same = np.flatnonzero(lacking[:count] & (other.host_pages[first:][:count] == pages[:count]))
                twins[same], lacking[same] = tables.pages("resident", other.line, first, end)[same], False
                if not lacking[place := int(lacking.argmax())]:
                    break
        targets = tables.pages("resident", request.line, first, end)
        return Fill(np.stack([pages, targets])[:, lacking], np.stack([twins, targets])[:, twins >= 0])

    def _filled(self, request: Request) -> int:
        """How many of its first pages are whole, resident, and equal to their host pages."""
        whole = min(request.tokens // self._layout.page_tokens, len(request.host_pages))
        return min(whole, request.resident, self._first_unfilled.get(request, whole))
