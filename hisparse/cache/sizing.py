"""The arithmetic of capacity. The manager allocates by it and `hisparse plan` reports it."""

import bisect

from msgspec import Struct, structs

from hisparse.cache.lines import Lines
from hisparse.cache.spill_area import spill_area_bytes
from hisparse.errors import CapacityError
from hisparse.layout.layout import PAGE_ROWS, Layout
from hisparse.memory.carver import ALIGNMENT, Carver
from hisparse.offload.geometry import Geometry
from hisparse.offload.settings import MAX_HOT_ROWS, CacheSettings
from hisparse.units import format_bytes, round_up

# That a hot buffer grows to hold. Beyond, resolving costs more than the few misses left.
_MOST_SELECTIONS = 8


class Sizing(Struct, frozen=True):
    """GPU memory is padding, `line_bytes` for each of `max_requests`, and the arena with its spill area."""

    geometry: Geometry
    line_bytes: int
    padding_bytes: int
    shared_bytes: int  # What is paid once.
    request_gpu_bytes: int  # What a request of `max_tokens` needs, all tables included.

    @classmethod
    def of(cls, layout: Layout, settings: CacheSettings) -> "Sizing":
        geometry, counter = Geometry.of(layout, settings), Carver.counting()
        Lines(geometry, 1, counter)
        line, padding = counter.payload_bytes, (counter.tensors + 1) * ALIGNMENT
        shared, with_one = (spill_area_bytes(geometry, n, n * geometry.table_pages) for n in (0, 1))
        request = line + with_one - shared + geometry.arena_bytes(geometry.table_pages, geometry.offloads)
        return cls(geometry, line, padding, padding + shared, request)

    def fitted(self) -> "Sizing":
        """Fits the geometry to the GPU budget, if there is one.

        Under "auto" nothing is offloaded if there is no room for the spill area. Under "always" no page is
        resident, so what the budget leaves over goes to larger hot buffers.
        """
        geometry, settings, layout = self.geometry, self.geometry.settings, self.geometry.layout
        if not (budget := settings.gpu_bytes) or not geometry.offloads:
            return self
        if settings.offload == "auto" and budget < self._floor_bytes:
            host_bytes = self.host_pages * layout.host_page_bytes  # Snapshots still need it.
            return self._with(offload="never", host_bytes=host_bytes)
        if settings.offload == "auto" or settings.hot_rows:
            return self
        most = min(_MOST_SELECTIONS * layout.top_k, geometry.table_pages * PAGE_ROWS)
        most = min(most, MAX_HOT_ROWS * geometry.hot_rows // geometry.hot_slots)
        sizes = range(round_up(geometry.hot_rows, PAGE_ROWS) + PAGE_ROWS, most + 1, PAGE_ROWS)
        fitting = bisect.bisect(sizes, budget, key=lambda rows: self._with(hot_rows=rows).least_gpu_bytes)
        return self._with(hot_rows=sizes[fitting - 1]) if fitting else self

    def resident(self) -> "Sizing":
        """The same cache without offload."""
        return self._with(offload="never")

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
        return self.gpu_bytes - self.padding_bytes - self.geometry.settings.max_requests * self.line_bytes

    @property
    def blocks(self) -> int:
        """The most that can be in use at once."""
        geometry = self.geometry
        wanted = geometry.settings.max_requests * geometry.table_pages
        return min(wanted, max(self.arena_bytes, 0) // geometry.block_bytes)

    @property
    def spill_area_bytes(self) -> int:
        return spill_area_bytes(self.geometry, self.geometry.settings.max_requests, self.blocks)

    @property
    def host_pages(self) -> int:
        settings = self.geometry.settings
        least = settings.max_requests * self.request_host_bytes
        return (
            least if settings.host_bytes is None else settings.host_bytes
        ) // self.geometry.layout.host_page_bytes

    def limits(self, gpu_bytes: int | None, host_bytes: int | None = None) -> dict[str, int]:
        """The requests of `max_tokens` that each budget holds, by pool. One that is no limit is left out."""
        limits = {}
        if gpu_bytes is not None:
            limits["gpu"] = max(gpu_bytes - self.shared_bytes, 0) // self.request_gpu_bytes
        if host_bytes is not None and self.request_host_bytes:
            limits["host"] = host_bytes // self.request_host_bytes
        return limits

    def check_budget(self) -> None:
        if self.gpu_bytes < (floor := self._floor_bytes):
            raise CapacityError(
                f"the gpu pool has {format_bytes(self.gpu_bytes)}, but at least {format_bytes(floor)} is "
                f"needed for the fixed state of {self.geometry.settings.max_requests} requests and one page",
                "gpu",
                permanent=True,
            )

    @property
    def _floor_bytes(self) -> int:
        fixed = self.gpu_bytes - self.arena_bytes + self.spill_area_bytes
        return fixed + self.geometry.block_bytes + self.geometry.page_bytes

    def _with(self, **changes: object) -> "Sizing":
        return Sizing.of(self.geometry.layout, structs.replace(self.geometry.settings, **changes))
