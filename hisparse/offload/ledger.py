"""The part that decides: who is admitted, which host pages they own or share, and what is on the GPU.

It holds no tensor and runs once for all ranks, so they cannot disagree. `placement` tells them what to do.
"""

from collections.abc import Collection, Hashable, Iterable

import numpy as np

from hisparse.errors import CapacityError
from hisparse.offload.admission import Admission
from hisparse.offload.filling import Filling
from hisparse.offload.geometry import Geometry
from hisparse.offload.host_pages import HostPages
from hisparse.offload.placement import Placement
from hisparse.offload.request import Request
from hisparse.offload.residency import Residency, WriteBack
from hisparse.offload.source import PageSource
from hisparse.offload.tables import Tables

# The tokens of a new page select a quarter or more of so many pages' rows, and scattered rows cross the link
# at half the rate. So for a longer turn the whole history costs about as much as its selections.
_LOADED_FOR_A_NEW_PAGE = 64


def _no_write_back(request: Request, first_page: int) -> None:
    raise NotImplementedError("without `write_back`, admit every request as offloaded")


class Ledger:
    """A request holds all that it needs up to its `max_tokens`, so nothing can run out in a step.

    `calm_steps` is how long pages stay spilled after a spill, for an engine whose own use of memory swings.
    """

    def __init__(
        self,
        geometry: Geometry,
        tables: Tables,
        host: HostPages,
        source: PageSource,
        write_back: WriteBack = _no_write_back,
        calm_steps: int = 0,
    ) -> None:
        self.geometry, self.tables, self.host = geometry, tables, host
        self.requests: dict[Hashable, Request] = {}
        self.admission = Admission(geometry, source, host)
        self._filling = Filling(geometry.layout, tables, host, source, self.requests.values())
        self.residency = Residency(
            geometry, tables, source, self._filling, self.requests.values(), write_back
        )
        self._banks = self.residency.banks
        self._source, self._write_back, self._calm_steps = source, write_back, calm_steps

    @property
    def free_lines(self) -> int:
        """A line whose bank is lent counts as free."""
        return self.geometry.settings.max_requests - len(self.requests)

    @property
    def spillable_bytes(self) -> int:
        """What `make_room` can add to the source's free bytes, if it has no spill area."""
        return self._source.held_bytes - self.admission.total.least

    def check_new(self, max_tokens: int, shared_pages: int = 0, without: Collection[Request] = ()) -> bool:
        """Whether a new request would be offloaded. Raises CapacityError if it would not fit at all.

        `shared_pages` of its host pages exist already. The requests in `without` count as off the GPU.
        """
        full = None
        if not (self.free_lines or without):
            full = CapacityError(
                f"the requests pool is full: max_requests is {len(self.requests)}", "requests"
            )
        return self._first_that_fits(self._ways(max_tokens), max_tokens, shared_pages, without, full)

    def check_growth(self, request: Request, max_tokens: int) -> bool:
        """The same for a request that would grow. One that was too small to be offloaded may become so."""
        settled = request.offloaded or self.geometry.worth_offloading(request.pages)
        ways = [request.offloaded] if settled else self._ways(max_tokens)
        return self._first_that_fits(ways, max_tokens, len(request.host_pages), [request], None)

    def admit(
        self,
        request_id: Hashable,
        max_tokens: int,
        offloaded: bool,
        shared_pages: np.ndarray | None = None,
        prompt_tokens: int = 0,
    ) -> Request:
        """The request must fit. If it is offloaded, its history begins with `shared_pages` of the host.

        An engine that admits a prompt chunk by chunk gives the `prompt_tokens` of all.
        """
        if not self._banks.free_lines:
            self._banks.recall(1)
        request = Request(self._banks.free_lines[-1], max_tokens=0, pages=0, offloaded=offloaded)
        self._extend(request, max_tokens, offloaded, shared_pages, prompt_tokens)
        self._banks.free_lines.pop()
        self.requests[request_id] = request
        return request

    def grow(self, request: Request, max_tokens: int, offloaded: bool) -> None:
        if self.geometry.layout.pages(max_tokens) > request.pages:
            self._extend(request, max_tokens, offloaded)
        request.max_tokens = max(request.max_tokens, max_tokens)

    def arrive(self, request: Request, tokens: int) -> None:
        """Says that a request's host pages hold its first tokens: a shared prefix, an import, or its own."""
        self._filling.refill(request, min(request.tokens, tokens) // self.geometry.layout.page_tokens)
        request.tokens = tokens
        self.residency.empty_hot_buffer(request)

    def release(self, request_id: Hashable) -> None:
        request = self.requests.pop(request_id)
        self.residency.release(request)
        self._source.give_back_blocks(self.tables.cells("blocks", request.line, 0, request.pages))
        if request.offloaded:
            self.host.free(request.host_pages)
            self.tables.set(self.tables.cells("host", request.line, 0, request.pages), -1)
        self.admission.total -= self.admission.need(request.pages, request.offloaded)
        self._banks.free_lines.append(request.line)
        if not self.requests:
            self._source.end_spilling()

    def make_room(self, size: int) -> None:
        """Spills until the source has `size` free bytes for the engine's own use."""
        self.residency.make_room(size)

    def promote(self, decodes: Iterable[Request] = ()) -> None:
        """Gives spare memory to the hot buffers of the step's `decodes`, or else brings some pages back.

        Call it once a step. The last pages, which fit only in the spill area, all come back at once.
        """
        budget, residency = self.geometry.settings.promote_pages, self.residency
        residency.steps_since_spill += 1
        self._banks.steps_since_recall += 1
        if self.geometry.always_spills or not (budget and self._source.spilling):
            return
        if not (all_fit := self.admission.fits_whole(self.admission.total)):
            if self._has_room_for_a_bank() and residency.lend_bank(decodes := [*decodes]):
                return
            self._banks.even_out(decodes)
        calm = residency.steps_since_spill > self._calm_steps
        if calm and not residency.promote(budget) and all_fit:
            residency.bring_all_back()

    def end_prefill(self, request: Request) -> None:
        """Under "always", spills what a request has gathered on the GPU for NIXL to move."""
        if self.geometry.always_spills and request.resident:
            lacking = self.geometry.hot_pages - self.residency.held_pages(request)
            self.residency.make_room(lacking * self._source.page_bytes)
            self.residency.place(request, 0)

    def placement(self) -> Placement | None:
        """What has changed since the last call, if anything has."""
        return self.residency.placement()

    def _has_room_for_a_bank(self) -> bool:
        admission, banks = self.admission, self._banks
        spare = self._source.capacity_bytes - admission.reserved_bytes(admission.total)
        return spare >= (banks.lent + 1) * banks.size and banks.steps_since_recall > self._calm_steps

    def _ways(self, max_tokens: int) -> list[bool]:
        """Offloaded or not, in order of preference."""
        geometry = self.geometry
        if not geometry.worth_offloading(geometry.layout.pages(max_tokens)):
            return [False]
        return [True] if geometry.always_spills else [True, False]

    def _first_that_fits(
        self,
        ways: list[bool],
        max_tokens: int,
        held_host_pages: int,
        without: Collection[Request],
        otherwise: CapacityError | None,
    ) -> bool:
        refusals = []
        for offloaded in ways:
            refusal = self.admission.refusal(max_tokens, offloaded, held_host_pages, without) or otherwise
            if refusal is None:
                return offloaded
            refusals.append(refusal)
        raise min(refusals, key=lambda refusal: refusal.permanent)

    def _extend(
        self,
        request: Request,
        max_tokens: int,
        offloaded: bool,
        shared: np.ndarray | None = None,
        prompt_tokens: int = 0,
    ) -> None:
        """Spills come first, since a write-back can fail."""
        admission, first, pages = self.admission, request.pages, self.geometry.layout.pages(max_tokens)
        total = admission.total - admission.need(first, request.offloaded) + admission.need(pages, offloaded)
        block_bytes = self._source.block_bytes(pages) - self._source.block_bytes(first)
        if admission.fits_whole(total):
            self._clear_way_for_whole(request, pages, block_bytes)
        else:
            self._spill_for(request, pages, offloaded, block_bytes)
        if offloaded and not request.offloaded:
            self._give_host_copy(request)
        resident = self._resident_share(request, pages, block_bytes, shared is not None and len(shared) > 0)
        if resident and offloaded and shared is not None:
            worth = self._worth_loading(shared, max(max_tokens, prompt_tokens))
            if worth < resident and self._begin_spilling_beside(pages, block_bytes):
                resident = worth
        if resident < request.resident:
            self.residency.place(request, resident)

        request.max_tokens, request.pages, admission.total = max_tokens, pages, total
        self._source.take_blocks(self.tables.cells("blocks", request.line, first, pages))
        if offloaded:
            held = request.host_pages if shared is None else self.host.share(shared)
            request.host_pages = np.concatenate([held, self.host.allocate(pages - len(held))])
            self.tables.set(self.tables.cells("host", request.line, first, pages), request.host_pages[first:])
        if self._source.page_bytes:
            self.residency.place(request, resident)

    def _clear_way_for_whole(self, request: Request, pages: int, block_bytes: int) -> None:
        """All requests fit whole, but perhaps only without the spill area."""
        new_pages = 0 if request.has_hot_buffer else pages - request.resident
        if block_bytes + new_pages * self._source.page_bytes > self._source.free_bytes:
            self.residency.bring_all_back()

    def _spill_for(self, request: Request, pages: int, offloaded: bool, block_bytes: int) -> None:
        residency, page_bytes = self.residency, self._source.page_bytes
        lacking = self.geometry.least_pages(pages, offloaded) - residency.held_pages(request)
        residency.make_room(block_bytes + max(lacking, 0) * page_bytes)
        if request.resident and not request.has_hot_buffer:  # It stays whole while others miss anyway.
            residency.take_from_missing(block_bytes + (pages - request.resident) * page_bytes)

    def _resident_share(self, request: Request, pages: int, block_bytes: int, has_prefix: bool) -> int:
        """How many of its `pages` a request is to have resident."""
        geometry, source = self.geometry, self._source
        if request.has_hot_buffer or not source.page_bytes:
            return request.resident
        # NIXL moves whole pages, so even under "always" a new prompt is gathered on the GPU first.
        if geometry.always_spills and (geometry.writes_through or has_prefix):
            return 0
        free_pages = (source.free_bytes - block_bytes) // source.page_bytes
        least = geometry.least_pages(pages, request.offloaded)
        return self.residency.resident_within(pages, max(request.resident + free_pages, least))

    def _worth_loading(self, shared: np.ndarray, tokens: int) -> int:
        """A short turn after a long history begins with the pages that the GPU has. `promote` adds others."""
        geometry, pages = self.geometry, self.geometry.layout.pages(tokens)
        most = max(
            geometry.settings.promote_pages,
            geometry.hot_pages,
            (pages - len(shared)) * _LOADED_FOR_A_NEW_PAGE,
        )
        if len(shared) <= most or not geometry.settings.promote_pages:
            return pages
        at_hand = self._filling.at_hand(shared)
        return pages if len(shared) - at_hand <= most else at_hand

    def _begin_spilling_beside(self, pages: int, block_bytes: int) -> bool:
        """Only if the spill area leaves room for all of a new request. Returns whether it is in use."""
        source = self._source
        if source.free_bytes >= source.bytes_to_begin_spilling + block_bytes + pages * source.page_bytes:
            source.begin_spilling()
        return source.spilling

    def _give_host_copy(self, request: Request) -> None:
        """Makes a wholly resident request an offloaded one."""
        pages = request.host_pages = self.host.allocate(request.pages)
        request.saved_tokens = 0
        try:
            self._write_back(request, 0)
        except BaseException:
            self.host.free(pages)
            request.host_pages = pages[:0]
            raise
        request.offloaded, request.snapshots = True, []  # Its earlier snapshots are in other pages.
        if self.geometry.writes_through:
            self.tables.set(self.tables.cells("host", request.line, 0, request.pages), pages)
