"""Decides which pages are on the GPU: admission, spilling and bringing back.

A request gets all its pages when it is admitted, so nothing can run out later. Its first `resident`
pages are on the GPU, and it has a hot buffer unless that is all of them. Every row of an offloaded
request is written to the host as it is appended, so a spill only drops the GPU's copy.
"""

from dataclasses import dataclass

import numpy as np

from hisparse.cache.memory import upload
from hisparse.cache.pools import Pools
from hisparse.cache.tables import TableName
from hisparse.errors import CapacityError
from hisparse.layout.layout import PAGE_ROWS
from hisparse.units import ceil_div, format_bytes


@dataclass(eq=False)
class Request:
    line: int
    max_tokens: int
    pages: int
    offloaded: bool  # It has host pages. Otherwise it stays resident.
    resident: int = 0
    has_hot_buffer: bool = False
    tokens: int = 0
    oldest_rollback: int = 0


class Residency:
    def __init__(self, pools: Pools) -> None:
        self._pools = pools
        self._geometry = pools.geometry
        self._free_lines = list(range(pools.geometry.settings.max_requests))[::-1]
        self._requests: dict[int, Request] = {}
        self.reserved_bytes = 0
        self.spilled_pages = 0
        self.promoted_pages = 0

    def check(self, max_tokens: int) -> bool:
        """Whether a new request would be offloaded. Raises CapacityError if it does not fit at all."""
        geometry = self._geometry
        ways = [True, False] if geometry.settings.offload == "auto" else [True]
        refusals = []
        for offloaded in ways if geometry.offloads else [False]:
            if (refusal := self._refusal(max_tokens, offloaded)) is None:
                return offloaded
            refusals.append(refusal)
        raise min(refusals, key=lambda refusal: refusal.permanent)

    def admit(self, max_tokens: int) -> Request:
        geometry, pools = self._geometry, self._pools
        offloaded = self.check(max_tokens)
        request = Request(self._free_lines.pop(), max_tokens, geometry.layout.pages(max_tokens), offloaded)
        reserved = geometry.arena_bytes(request.pages, offloaded)
        self._make_room(reserved)
        self.reserved_bytes += reserved
        self._requests[request.line] = request
        pools.arena.blocks.allocate(self._cells("blocks", request, 0, request.pages))
        if offloaded:
            pools.tables.set(
                self._cells("host", request, 0, request.pages), pools.host.allocate(request.pages)
            )
        if geometry.page_bytes:
            always = geometry.settings.offload == "always"
            self._place(request, 0 if always else self._resident_within(request, self._free_pages))
        return request

    def release(self, request: Request) -> None:
        pools = self._pools
        hot = self._cells("hot", request, 0, request.has_hot_buffer * self._geometry.hot_pages)
        pools.arena.pages.free(np.concatenate([self._cells("resident", request, 0, request.resident), hot]))
        pools.arena.blocks.free(self._cells("blocks", request, 0, request.pages))
        if request.offloaded:
            cells = self._cells("host", request, 0, request.pages)
            pools.host.free(pools.tables.values[cells])
            pools.tables.set(cells, -1)
        self.reserved_bytes -= self._geometry.arena_bytes(request.pages, request.offloaded)
        del self._requests[request.line]
        self._free_lines.append(request.line)

    def promote(self) -> None:
        """Brings back some pages of the request that lacks the fewest, if there is room."""
        geometry, budget = self._geometry, self._geometry.settings.promote_pages
        if geometry.settings.offload != "auto" or not geometry.offloads or not budget or not self._free_pages:
            return
        if spilled := [request for request in self._requests.values() if request.has_hot_buffer]:
            request = min(spilled, key=lambda request: request.pages - request.resident)
            room = self._held_pages(request) + self._free_pages
            # Pages that are still empty cost no copy, so they do not count against the budget.
            if self._written_pages(request) > request.resident + budget:
                room = min(room, self._held_pages(request) + budget)
            self._place(request, self._resident_within(request, room))

    @property
    def _free_pages(self) -> int:
        return self._pools.arena.free_bytes // self._geometry.page_bytes

    def _refusal(self, max_tokens: int, offloaded: bool) -> CapacityError | None:
        geometry, host, arena = self._geometry, self._pools.host, self._pools.arena
        pages, page = geometry.layout.pages(max_tokens), geometry.host_page_bytes
        pools = (
            ("host", pages * page * offloaded, host.free_pages * page, host.pages * page),
            (
                "gpu",
                geometry.arena_bytes(pages, offloaded),
                arena.capacity_bytes - self.reserved_bytes,
                arena.capacity_bytes,
            ),
        )
        for permanent in (True, False):
            for name, needed, free, capacity in pools:
                if needed > (capacity if permanent else free):
                    has = (
                        f"holds only {format_bytes(capacity)}"
                        if permanent
                        else f"has {format_bytes(free)} free"
                    )
                    needs = f"a request of {max_tokens:,} tokens needs {format_bytes(needed)}"
                    return CapacityError(f"{needs} of the {name} pool, which {has}", name, permanent)
        if not self._free_lines:
            return CapacityError(
                f"the requests pool is full: max_requests is {len(self._requests)}", "requests"
            )
        return None

    def _make_room(self, size: int) -> None:
        """Spills until `size` bytes are free. Requests that already miss go first, then the largest."""
        geometry, arena = self._geometry, self._pools.arena
        if arena.free_bytes >= size:
            return
        for request in sorted(
            self._requests.values(), key=lambda r: (r.has_hot_buffer, r.resident), reverse=True
        ):
            held, least = self._held_pages(request), geometry.least_pages(request.pages, request.offloaded)
            if arena.free_bytes < size and held > least:
                kept = max(held - ceil_div(size - arena.free_bytes, geometry.page_bytes), least)
                self._place(request, self._resident_within(request, kept))

    def _held_pages(self, request: Request) -> int:
        return request.resident + request.has_hot_buffer * self._geometry.hot_pages

    def _written_pages(self, request: Request) -> int:
        return self._geometry.layout.pages(request.tokens)

    def _resident_within(self, request: Request, device_pages: int) -> int:
        return request.pages if device_pages >= request.pages else device_pages - self._geometry.hot_pages

    def _place(self, request: Request, resident: int) -> None:
        """Makes the first `resident` pages the resident ones. It frees before it allocates."""
        pages, before, written = self._pools.arena.pages, request.resident, self._written_pages(request)
        needs_hot_buffer = resident < request.pages
        hot = self._cells("hot", request, 0, self._geometry.hot_pages)
        pages.free(self._cells("resident", request, resident, before))
        if request.has_hot_buffer and not needs_hot_buffer:
            pages.free(hot)
        elif needs_hot_buffer and not request.has_hot_buffer:
            pages.allocate(hot)
            self._pools.hot.position_of[:, request.line].fill_(-1)
        pages.allocate(self._cells("resident", request, before, resident))
        request.resident, request.has_hot_buffer = resident, needs_hot_buffer
        change = min(resident, written) - min(before, written)
        self.spilled_pages += max(-change, 0)
        self.promoted_pages += max(change, 0)
        if change > 0:
            self._load(request, np.arange(before * PAGE_ROWS, (before + change) * PAGE_ROWS))

    def _load(self, request: Request, rows: np.ndarray) -> None:
        pools = self._pools
        source = upload(pools.tables.slots("host", request.line, rows, PAGE_ROWS), pools.device)
        target = upload(pools.tables.slots("resident", request.line, rows, PAGE_ROWS), pools.device)
        for group, store in pools.stores.items():
            pools.kernels.copy_rows(pools.host.stores[group], store, source, target)

    def _cells(self, table: TableName, request: Request, first: int, end: int) -> np.ndarray:
        return self._pools.tables.cells(table, request.line, np.arange(first, end))
