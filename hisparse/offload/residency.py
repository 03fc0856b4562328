"""Which pages are on the GPU: spilling and bringing back.

A request's first `resident` pages are on the GPU, and it has a hot buffer unless that is all of them. Every
row of an offloaded request is written to the host as it is appended, so a spill only drops the GPU's copy.

With the NIXL spill transport, resident pages have no entry in the host table instead. Appends to them then
stay on the GPU, and a spill writes them back.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from hisparse.errors import TransferError
from hisparse.offload.banks import Banks
from hisparse.offload.filling import Filling
from hisparse.offload.geometry import Geometry
from hisparse.offload.placement import Placement
from hisparse.offload.request import Request
from hisparse.offload.source import PageSource
from hisparse.offload.tables import Tables
from hisparse.units import ceil_div

# Copies a request's resident pages to the host, from the given one on. A TransferError changes nothing.
WriteBack = Callable[[Request, int], None]


class Residency:
    """`requests` is a live view of those that are admitted."""

    def __init__(
        self,
        geometry: Geometry,
        tables: Tables,
        source: PageSource,
        filling: Filling,
        requests: Collection[Request],
        write_back: WriteBack,
    ) -> None:
        self._geometry, self._tables, self._source = geometry, tables, source
        self._filling, self._requests, self._write_back = filling, requests, write_back
        self.banks = Banks(geometry, tables, source)
        self.spilled_pages = self.promoted_pages = 0  # Of those that hold rows.
        self.steps_since_spill = 1 << 30
        self._new_hot_buffers: list[Request] = []  # Since the last placement.

    def held_pages(self, request: Request) -> int:
        """Without the banks that it has borrowed."""
        return request.resident + request.has_hot_buffer * self._geometry.hot_pages

    def resident_within(self, pages: int, device_pages: int) -> int:
        """How many of a request's pages are resident if it may hold that many on the device."""
        return pages if device_pages >= pages else device_pages - self._geometry.hot_pages

    def make_room(self, size: int) -> None:
        """Frees `size` bytes beside the spill area."""
        size += self._source.bytes_to_begin_spilling
        try:
            self.take_from_missing(size)
            self._spill(size, self._requests)
        except TransferError:  # No hot buffer may exist without the spill area.
            if not self._source.spilling:
                self.bring_all_back()
            raise
        self._source.begin_spilling()

    def take_from_missing(self, size: int) -> None:
        """Frees up to `size` bytes from requests that miss anyway: their pages, then their banks."""
        self._spill(size, (request for request in self._requests if request.has_hot_buffer))
        while self.banks.lent and (lacking := size - self._source.free_bytes) > 0:
            self.banks.recall(ceil_div(lacking, self.banks.size))

    def lend_bank(self, decodes: Sequence[Request]) -> bool:
        """Lends one to the neediest, out of their resident pages if need be. Returns whether it could."""
        banks = self.banks
        if not (banks.free_lines and (request := banks.neediest(decodes))):
            return False
        if (lacking := banks.size - self._source.free_bytes) > 0:
            spare = sum(map(self._spare_pages, decodes)) * self._source.page_bytes
            if spare < lacking or not self._geometry.writes_through:
                return False
            self._spill(banks.size, decodes)
        banks.lend(request)
        return True

    def promote(self, most_copies: int) -> bool:
        """Brings back pages of the request that lacks the fewest. Returns whether there was one, and room."""
        free_pages = self._source.free_bytes // self._source.page_bytes
        spilled = [request for request in self._requests if request.has_hot_buffer]
        if not spilled or free_pages <= 0:
            return False
        request = min(spilled, key=lambda request: request.pages - request.resident)
        # Pages that are still empty cost no copy.
        if self._written_pages(request) > request.resident + most_copies:
            free_pages = min(free_pages, most_copies)
        self.place(request, self.resident_within(request.pages, self.held_pages(request) + free_pages))
        return True

    def bring_all_back(self) -> None:
        """The pages that are still spilled take the place of the spill area."""
        self._source.end_spilling()
        for request in self._requests:
            self.banks.take_back(request)
        for request in self._requests:
            if request.has_hot_buffer:
                self.place(request, request.pages)

    def place(self, request: Request, resident: int) -> None:
        """Makes the first `resident` pages the resident ones. It frees before it allocates."""
        before, needs_hot_buffer = request.resident, resident < request.pages
        if request.offloaded and not self._geometry.writes_through:
            self._move_host_entries(request, resident)
        self._source.give_back_pages(self._tables.cells("resident", request.line, resident, before))
        if needs_hot_buffer != request.has_hot_buffer:
            hot = self._tables.cells("hot", request.line, 0, self._geometry.hot_pages)
            if needs_hot_buffer:
                self._source.take_pages(hot)
                self.empty_hot_buffer(request)
            else:
                self.banks.take_back(request)
                self._source.give_back_pages(hot)
        self._filling.take_pages(request, before, resident)
        request.resident, request.has_hot_buffer = resident, needs_hot_buffer
        self.banks.take_unfilled(request)
        written = self._written_pages(request)
        self.spilled_pages += max(min(before, written) - resident, 0)
        self.promoted_pages += max(min(resident, written) - before, 0)

    def empty_hot_buffer(self, request: Request) -> None:
        self.banks.take_back(request)
        self._new_hot_buffers.append(request)

    def release(self, request: Request) -> None:
        self.banks.take_back(request)
        resident = self._tables.cells("resident", request.line, 0, request.resident)
        hot = self._tables.cells("hot", request.line, 0, self.held_pages(request) - request.resident)
        self._filling.release(request, np.concatenate([resident, hot]))
        request.resident, request.has_hot_buffer = 0, False

    def placement(self) -> Placement | None:
        """Page numbers are looked up only now, since the source may have moved the pages."""
        tables, cells = self._tables, self._tables.take_changes()
        changed, fills = self._filling.due()
        if not (len(cells) or changed):
            return None
        emptied, self._new_hot_buffers = [r for r in self._new_hot_buffers if r.has_hot_buffer], []
        return Placement(
            cells=cells,
            values=tables.values[cells],
            resident={request.line: request.resident for request in changed},
            emptied_lines=np.array([r.line for r in emptied] + self.banks.take_new_lines(), dtype=np.int64),
            emptied_blocks=_joined(tables.pages("blocks", r.line, 0, r.pages) for r in emptied),
            fills=fills,
        )

    def _spill(self, size: int, requests: Iterable[Request]) -> None:
        """Spills until `size` bytes are free. Requests that already miss go first, then the largest."""
        source = self._source
        if source.free_bytes >= size:
            return
        self.steps_since_spill = 0
        for request in sorted(requests, key=lambda r: (r.has_hot_buffer, r.resident), reverse=True):
            if spare := self._spare_pages(request):
                lost = min(ceil_div(size - source.free_bytes, source.page_bytes), spare)
                self.place(request, self.resident_within(request.pages, self.held_pages(request) - lost))
                if source.free_bytes >= size:
                    return

    def _spare_pages(self, request: Request) -> int:
        return max(self.held_pages(request) - self._geometry.least_pages(request.pages, request.offloaded), 0)

    def _move_host_entries(self, request: Request, resident: int) -> None:
        """Where rows are not written through, a page is in the host table only while it is spilled."""
        tables, line, before = self._tables, request.line, request.resident
        if resident < before:
            self._write_back(request, resident)
        tables.set(tables.cells("host", line, resident, before), request.host_pages[resident:before])
        tables.set(tables.cells("host", line, before, resident), -1)

    def _written_pages(self, request: Request) -> int:
        return self._geometry.layout.pages(request.tokens)


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype=np.int64), *arrays])
