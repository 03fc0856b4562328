"""Where the rows of newly resident pages come from. Only those that the GPU lacks cross the link.

A host page is shared only once it is whole, and is then never written again. So a resident page with its rows
can stand in for it: while its request runs, and afterwards for as long as the source leaves it alone.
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
        # Since the last `take`: who has changed, with the first resident page that lacks its rows.
        self.first_unfilled: dict[Request, int] = {}

    def refill(self, request: Request, first_page: int) -> None:
        """Has the next placement fill the request's resident pages, from this one on."""
        self.first_unfilled[request] = min(first_page, self.first_unfilled.get(request, first_page))

    def release(self, request: Request) -> np.ndarray:
        """Returns the names of the host pages that its first resident pages can stand in for."""
        names = self._host.own_names(request.host_pages[: self._filled(request)])
        self.first_unfilled.pop(request, None)
        return names

    def take(self) -> list[Fill]:
        """The copies that are due. Reclaiming a page changes the tables."""
        fills = []
        for request, first in [*self.first_unfilled.items()]:
            if first < (end := min(request.resident, self._layout.pages(request.tokens))):
                fills.append(self._fill(request, first, end))
            del self.first_unfilled[request]
        return fills

    def _fill(self, request: Request, first: int, end: int) -> Fill:
        tables, pages = self._tables, request.host_pages[first:end]
        cells = tables.cells("resident", request.line, first, end)
        lacking = ~self._source.reclaim_pages(cells, self._host.own_names(pages))
        twins, place = np.full(len(pages), -1), int(lacking.argmax())
        for other in self._requests if lacking.any() else ():
            count = min(self._filled(other), end) - first
            # Histories share their beginnings, so one page tells whether another request can help.
            if count > place and other.host_pages[first + place] == pages[place]:
                same = np.flatnonzero(lacking[:count] & (other.host_pages[first:][:count] == pages[:count]))
                twins[same], lacking[same] = tables.pages("resident", other.line, first, end)[same], False
                if not lacking[place := int(lacking.argmax())]:
                    break
        targets = tables.values[cells]
        return Fill(np.stack([pages, targets])[:, lacking], np.stack([twins, targets])[:, twins >= 0])

    def _filled(self, request: Request) -> int:
        """How many of its first pages are whole, resident, and equal to their host pages."""
        whole = min(request.tokens // self._layout.page_tokens, len(request.host_pages))
        return min(whole, request.resident, self.first_unfilled.get(request, whole))
