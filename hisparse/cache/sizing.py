"""The arithmetic of capacity. The manager allocates by it and `hisparse plan` reports it."""

import bisect

import torch
from msgspec import Struct, structs

from hisparse.cache.geometry import Geometry
from hisparse.cache.lines import ALIGNMENT, Carver, Lines
from hisparse.cache.settings import MAX_HOT_ROWS
from hisparse.errors import CapacityError
from hisparse.layout.layout import PAGE_ROWS
from hisparse.units import ceil_div, format_bytes

_MOST_SELECTIONS = (
    8  # That a hot buffer grows to hold. Beyond, resolving costs more than the few misses left.
)


class Sizing(Struct, frozen=True):
    """GPU memory is `shared_bytes`, `line_bytes` for each of `max_requests`, and the arena."""

    geometry: Geometry
    line_bytes: int
    staging_pages: int
    shared_bytes: int

    @classmethod
    def of(cls, geometry: Geometry) -> "Sizing":
        """Fits the geometry to the GPU budget, if there is one.

        Under "auto" nothing is offloaded if staging and hot buffers would cost more requests than they gain.
        Under "always" no page is resident, so what the budget leaves over goes to larger hot buffers.
        """
        sizing, settings, layout = cls._exactly(geometry), geometry.settings, geometry.layout
        if not (budget := settings.gpu_bytes) or not geometry.offloads:
            return sizing
        if settings.offload == "auto":
            host_bytes = sizing.host_pages * layout.host_page_bytes  # Snapshots still need it.
            never = structs.replace(settings, offload="never", host_bytes=host_bytes)
            resident = cls._exactly(Geometry.of(layout, never))
            gains = sizing._requests_under_auto(budget) >= resident.requests_on_gpu(budget)
            return sizing if gains else resident
        if settings.hot_rows:
            return sizing

        def grown(pages: int) -> "Sizing":
            return cls._exactly(structs.replace(geometry, hot_rows=pages * PAGE_ROWS))

        most = min(_MOST_SELECTIONS * layout.top_k, MAX_HOT_ROWS, geometry.table_pages * PAGE_ROWS)
        pages = range(geometry.hot_pages + 1, most // PAGE_ROWS + 1)
        fitting = bisect.bisect(pages, budget, key=lambda count: grown(count).least_gpu_bytes)
        return grown(pages[fitting - 1]) if fitting else sizing

    @classmethod
    def _exactly(cls, geometry: Geometry) -> "Sizing":
        counter = Carver(torch.empty(1 << 60, dtype=torch.uint8, device="meta"))
        Lines(geometry, 1, counter)
        staging_pages = ceil_div(geometry.staging_rows, PAGE_ROWS) if geometry.offloads else 0
        staging_bytes = staging_pages * geometry.layout.row_format.page_bytes(PAGE_ROWS)
        padding = (counter.tensors + 1) * ALIGNMENT
        return cls(geometry, counter.payload_bytes, staging_pages, staging_bytes + padding)

    @property
    def request_gpu_bytes(self) -> int:
        """What a request of `max_tokens` needs of the GPU, all tables included."""
        return self.line_bytes + self.geometry.arena_bytes(self.geometry.table_pages, self.geometry.offloads)

    @property
    def request_host_bytes(self) -> int:
        geometry = self.geometry
        return geometry.table_pages * geometry.layout.host_page_bytes if geometry.offloads else 0

    @property
    def least_gpu_bytes(self) -> int:
        """What holds `max_requests` requests of `max_tokens`."""
        return self.shared_bytes + self.geometry.settings.max_requests * self.request_gpu_bytes

    @property
    def gpu_bytes(self) -> int:
        budget = self.geometry.settings.gpu_bytes
        return self.least_gpu_bytes if budget is None else budget

    @property
    def arena_bytes(self) -> int:
        requests = self.geometry.settings.max_requests
        fixed = self.shared_bytes + requests * self.line_bytes
        least = fixed + self.geometry.block_bytes + self.geometry.page_bytes
        if self.gpu_bytes < least:
            raise CapacityError(
                f"the gpu pool has {format_bytes(self.gpu_bytes)}, but {format_bytes(least)} is needed for "
                f"the fixed state of {requests} requests and one page",
                "gpu",
                permanent=True,
            )
        return self.gpu_bytes - fixed

    @property
    def host_pages(self) -> int:
        settings = self.geometry.settings
        least = settings.max_requests * self.request_host_bytes
        return (
            least if settings.host_bytes is None else settings.host_bytes
        ) // self.geometry.layout.host_page_bytes

    def requests_on_gpu(self, gpu_bytes: int) -> int:
        return max(gpu_bytes - self.shared_bytes, 0) // self.request_gpu_bytes

    def _requests_under_auto(self, gpu_bytes: int) -> int:
        """With a host pool too small for any request that is worth offloading, all stay whole."""
        geometry = self.geometry
        arena_bytes = geometry.arena_bytes(geometry.table_pages, geometry.worth_offloading(self.host_pages))
        return max(gpu_bytes - self.shared_bytes, 0) // (self.line_bytes + arena_bytes)
