"""Decides which pages are on the GPU: admission, spilling and bringing back.

A request gets all its pages when it is admitted, so nothing can run out later. Its first `resident`
pages are on the GPU, and it has a hot buffer unless that is all of them. Every row of an offloaded
request is written to the host as it is appended, so a spill only drops the GPU's copy.

Requests fit if they fit whole, or if their least needs do beside the arena's spill area. So whatever
fits without offload fits under "auto", and nothing is spilled to admit it.

With the NIXL spill transport, resident pages have no entry in the host table instead. Appends to them
then stay on the GPU, and a spill writes them back.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from hisparse.cache.pools import Pools
from hisparse.cache.request import Request
from hisparse.cache.tables import TableName
from hisparse.errors import CapacityError, TransferError
from hisparse.memory.device import upload
from hisparse.units import ceil_div, format_bytes


class _Need(NamedTuple):
    """Bytes of the arena for some requests: with every page resident, and with all spilled that can be."""

    whole: int = 0
    least: int = 0

    def plus(self, other: "_Need", sign: int = 1) -> "_Need":
        return _Need(self.whole + sign * other.whole, self.least + sign * other.least)


class Residency:
    """`requests` is a live view. A request joins it after `admit`, and leaves it before `release`."""

    def __init__(self, pools: Pools, requests: Collection[Request]) -> None:
        self._pools = pools
        self._geometry = pools.geometry
        self._always_spills = pools.geometry.offloads and pools.geometry.settings.offload == "always"
        self._free_lines = list(range(pools.geometry.settings.max_requests))[::-1]
        self._requests = requests
        self._need = _Need()
        self.spilled_pages = 0
        self.promoted_pages = 0

    @property
    def reserved_bytes(self) -> int:
        return self._gpu_bytes(self._need)

    def choose_offload(self, max_tokens: int, shared_pages: int, without: Collection[Request] = ()) -> bool:
        """Whether a new request would be offloaded. Raises CapacityError if it would not fit at all.

        `shared_pages` of its host pages exist already. The requests in `without` count as off the GPU.
        """
        geometry = self._geometry
        ways = [geometry.worth_offloading(geometry.layout.pages(max_tokens))]
        if ways[0] and geometry.settings.offload == "auto":
            ways.append(False)
        refusals = []
        for offloaded in ways:
            if (refusal := self._refusal(max_tokens, offloaded, shared_pages, without)) is None:
                return offloaded
            refusals.append(refusal)
        raise min(refusals, key=lambda refusal: refusal.permanent)

    def admit(self, max_tokens: int, offloaded: bool, shared_pages: np.ndarray) -> Request:
        """`offloaded` is what `choose_offload` said."""
        geometry, pools = self._geometry, self._pools
        pages = geometry.layout.pages(max_tokens)
        own = self._need_of(pages, offloaded)
        if not self._fits_whole(need := self._need.plus(own)):
            self._make_room(own.least)
        elif own.whole > pools.arena.free_bytes:
            self._bring_all_back()
        request, self._need = Request(self._free_lines.pop(), max_tokens, pages, offloaded), need
        pools.arena.blocks.allocate(self._cells("blocks", request, 0, request.pages))
        if offloaded:
            fresh = pools.host.allocate(request.pages - len(shared_pages))
            request.host_pages = np.concatenate([pools.host.share(shared_pages), fresh])
            pools.tables.set(self._cells("host", request, 0, request.pages), request.host_pages)
        if geometry.page_bytes:
            # NIXL moves whole pages, so even under "always" a new prompt is gathered on the GPU first.
            spilled = self._always_spills and (not pools.write_back or len(shared_pages))
            self._place(request, 0 if spilled else self._resident_within(request, self._free_pages))
        return request

    def release(self, request: Request) -> None:
        pools = self._pools
        hot = self._cells("hot", request, 0, request.has_hot_buffer * self._geometry.hot_pages)
        pools.arena.pages.free(np.concatenate([self._cells("resident", request, 0, request.resident), hot]))
        pools.arena.blocks.free(self._cells("blocks", request, 0, request.pages))
        if request.offloaded:
            pools.host.free(request.host_pages)
            pools.tables.set(self._cells("host", request, 0, request.pages), -1)
        self._need = self._need.plus(self._need_of(request.pages, request.offloaded), -1)
        self._free_lines.append(request.line)
        if not self._requests:
            pools.arena.end_spilling()

    def promote(self) -> None:
        """Brings back some pages of the request that lacks the fewest, if there is room.

        The last pages, which fit only in the spill area, all come back at once.
        """
        budget = self._geometry.settings.promote_pages
        if self._always_spills or not self._pools.arena.spilling or not budget:
            return
        spilled = [request for request in self._requests if request.has_hot_buffer]
        if spilled and self._free_pages:
            request = min(spilled, key=lambda request: request.pages - request.resident)
            room = self._held_pages(request) + self._free_pages
            # Pages that are still empty cost no copy, so they do not count against the budget.
            if self._written_pages(request) > request.resident + budget:
                room = min(room, self._held_pages(request) + budget)
            self._place(request, self._resident_within(request, room))
        elif self._fits_whole(self._need):
            self._bring_all_back()

    def end_prefill(self, requests: list[Request], counts: list[int]) -> None:
        """Under "always", spills what the requests that now decode have gathered on the GPU."""
        geometry = self._geometry
        if self._pools.write_back and self._always_spills:
            for request, count in zip(requests, counts, strict=True):
                if request.resident and count <= geometry.settings.max_queries:
                    self._make_room((geometry.hot_pages - self._held_pages(request)) * geometry.page_bytes)
                    self._place(request, 0)

    @property
    def _free_pages(self) -> int:
        return self._pools.arena.free_bytes // self._geometry.page_bytes

    def _fits_whole(self, need: _Need) -> bool:
        return not self._always_spills and need.whole <= self._pools.arena.capacity_bytes

    def _need_of(self, pages: int, offloaded: bool) -> _Need:
        return _Need(self._geometry.arena_bytes(pages, False), self._geometry.arena_bytes(pages, offloaded))

    def _gpu_bytes(self, need: _Need) -> int:
        spilling = need.least + self._pools.arena.spill_area_bytes
        return spilling if self._always_spills and need.least else min(need.whole, spilling)

    def _refusal(
        self, max_tokens: int, offloaded: bool, shared_pages: int, without: Collection[Request]
    ) -> CapacityError | None:
        geometry, host, capacity = self._geometry, self._pools.host, self._pools.arena.capacity_bytes
        pages, page = geometry.layout.pages(max_tokens), geometry.layout.host_page_bytes
        own, others, on_host = self._need_of(pages, offloaded), self._need, pages * page * offloaded
        for request in without:
            others = others.plus(self._need_of(request.pages, request.offloaded), -1)
        reserved = self._gpu_bytes(others)
        for pool, size, room, permanent in (
            ("host", on_host, host.pages * page, True),
            ("gpu", self._gpu_bytes(own), capacity, True),
            ("host", on_host, (host.free_pages + shared_pages) * page, False),
            ("gpu", self._gpu_bytes(others.plus(own)) - reserved, capacity - reserved, False),
        ):
            if size > room:
                need = f"a request of {max_tokens:,} tokens needs {format_bytes(size)} of the {pool} pool"
                excess = f"{format_bytes(size - room)} more than {'it holds' if permanent else 'is free'}"
                return CapacityError(f"{need}, {excess}", pool, permanent, size - room)
        if not self._free_lines and not without:
            return CapacityError(
                f"the requests pool is full: max_requests is {len(self._requests)}", "requests"
            )
        return None

    def _make_room(self, size: int) -> None:
        """Frees `size` bytes beside the spill area."""
        arena = self._pools.arena
        if arena.free_bytes < (size := size + arena.bytes_to_begin_spilling):
            try:
                self._spill(size)
            except TransferError:  # A write-back can fail, and no hot buffer may exist without its tables.
                if not arena.spilling:
                    self._bring_all_back()
                raise
        arena.begin_spilling()

    def _spill(self, size: int) -> None:
        """Spills until `size` bytes are free. Requests that already miss go first, then the largest."""
        geometry, arena = self._geometry, self._pools.arena
        for request in sorted(self._requests, key=lambda r: (r.has_hot_buffer, r.resident), reverse=True):
            held, least = self._held_pages(request), geometry.least_pages(request.pages, request.offloaded)
            if arena.free_bytes < size and held > least:
                kept = max(held - ceil_div(size - arena.free_bytes, geometry.page_bytes), least)
                self._place(request, self._resident_within(request, kept))

    def _bring_all_back(self) -> None:
        """The pages that are still spilled take the place of the spill area."""
        self._pools.arena.end_spilling()
        for request in self._requests:
            if request.has_hot_buffer:
                self._place(request, request.pages)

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
        if self._pools.write_back and request.offloaded:
            if resident < before:
                self._write_back(request, resident)
            spilled = request.host_pages[resident:before]
            self._pools.tables.set(self._cells("host", request, resident, before), spilled)
            self._pools.tables.set(self._cells("host", request, before, resident), -1)
        pages.free(self._cells("resident", request, resident, before))
        if request.has_hot_buffer and not needs_hot_buffer:
            pages.free(hot)
        elif needs_hot_buffer and not request.has_hot_buffer:
            pages.allocate(hot)
            self._empty_hot_buffer(request)
        pages.allocate(self._cells("resident", request, before, resident))
        request.resident, request.has_hot_buffer = resident, needs_hot_buffer
        change = min(resident, written) - min(before, written)
        self.spilled_pages += max(-change, 0)
        self.promoted_pages += max(change, 0)
        if change > 0:
            pools, end = self._pools, before + change
            target = pools.tables.pages("resident", request.line, before, end)
            pools.pages_to_device(request.host_pages[before:end], target)

    def _write_back(self, request: Request, first_page: int) -> None:
        """Readies pages for a spill. If it raises a TransferError, nothing has changed."""
        self._pools.settle()  # Even with nothing to write: a late copy would undo the appends to come.
        try:
            write_back(self._pools, request, first_page)
        except torch.OutOfMemoryError as error:
            raise TransferError("the GPU has no memory left to pack a spill", "refused") from error

    def _empty_hot_buffer(self, request: Request) -> None:
        pools = self._pools
        if pools.arena.spilling:  # Otherwise that is about to begin, which empties them all.
            pools.hot.position_of[:, request.line].fill_(-1)
            # Stamps left by an earlier owner would make miss counts depend on the past.
            blocks = pools.tables.pages("blocks", request.line, 0, request.pages)
            pools.hot.slot_of.index_fill_(0, upload(blocks, pools.device), 0)

    def _cells(self, table: TableName, request: Request, first: int, end: int) -> np.ndarray:
        return self._pools.tables.cells(table, request.line, np.arange(first, end))


def write_back(pools: Pools, request: Request, first_page: int = 0) -> None:
    """Gives the host what it lacks of an offloaded request's resident pages, from `first_page` on."""
    layout = pools.geometry.layout
    first = max(first_page, request.saved_tokens // layout.page_tokens)
    end = min(request.resident, layout.pages(request.tokens))
    pools.pages_to_host(
        pools.tables.pages("resident", request.line, first, end), request.host_pages[first:end]
    )
