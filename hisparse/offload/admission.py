"""Whether a request fits.

Requests fit if they fit whole, or if their least needs do beside the source's spill area. So whatever
fits without offload fits under "auto", and nothing is spilled to admit it.
"""

from collections.abc import Collection
from dataclasses import dataclass

from hisparse.errors import CapacityError
from hisparse.offload.geometry import Geometry
from hisparse.offload.host_pages import HostPages
from hisparse.offload.request import Request
from hisparse.offload.source import PageSource
from hisparse.units import format_bytes


@dataclass(frozen=True, slots=True)
class Need:
    """GPU bytes for some requests: with every page resident, and with all spilled that can be."""

    whole: int = 0
    least: int = 0

    def __add__(self, other: "Need") -> "Need":
        return Need(self.whole + other.whole, self.least + other.least)

    def __sub__(self, other: "Need") -> "Need":
        return Need(self.whole - other.whole, self.least - other.least)


class Admission:
    """`total` is the need of all admitted requests, which the ledger keeps up to date."""

    def __init__(self, geometry: Geometry, source: PageSource, host: HostPages) -> None:
        self._geometry, self._source, self._host = geometry, source, host
        self.total = Need()

    def need(self, pages: int, offloaded: bool) -> Need:
        if not pages:
            return Need()
        blocks, page_bytes = self._source.block_bytes(pages), self._source.page_bytes
        least = self._geometry.least_pages(pages, offloaded)
        return Need(blocks + pages * page_bytes, blocks + least * page_bytes)

    def fits_whole(self, need: Need) -> bool:
        return not self._geometry.always_spills and need.whole <= self._source.capacity_bytes

    def reserved_bytes(self, need: Need) -> int:
        spilling = need.least + self._source.spill_area_bytes
        return spilling if self._geometry.always_spills and need.least else min(need.whole, spilling)

    def refusal(
        self, max_tokens: int, offloaded: bool, held_host_pages: int, without: Collection[Request]
    ) -> CapacityError | None:
        """Why a request does not fit, if the requests in `without` count as off the GPU."""
        layout, host, capacity = self._geometry.layout, self._host, self._source.capacity_bytes
        pages, page = layout.pages(max_tokens), layout.host_page_bytes
        own, others, on_host = self.need(pages, offloaded), self.total, pages * page * offloaded
        for request in without:
            others -= self.need(request.pages, request.offloaded)
        reserved = self.reserved_bytes(others)
        for pool, size, room, permanent in (
            ("host", on_host, host.pages * page, True),
            ("gpu", self.reserved_bytes(own), capacity, True),
            ("host", on_host, (host.free_pages + held_host_pages) * page, False),
            ("gpu", self.reserved_bytes(others + own) - reserved, capacity - reserved, False),
        ):
            if size > room:
                need = f"a request of {max_tokens:,} tokens needs {format_bytes(size)} of the {pool} pool"
                excess = f"{format_bytes(size - room)} more than {'it holds' if permanent else 'is free'}"
                return CapacityError(f"{need}, {excess}", pool, permanent, size - room)
        return None
