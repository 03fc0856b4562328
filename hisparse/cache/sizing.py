"""The arithmetic of capacity. The manager allocates by it and `hisparse plan` reports it."""

import torch
from msgspec import Struct

from hisparse.cache.geometry import Geometry
from hisparse.cache.lines import ALIGNMENT, Carver, Lines
from hisparse.errors import CapacityError
from hisparse.layout.layout import PAGE_ROWS
from hisparse.units import ceil_div, format_bytes


class Sizing(Struct, frozen=True):
    """GPU memory is `shared_bytes`, `line_bytes` for each of `max_requests`, and the arena."""

    geometry: Geometry
    line_bytes: int
    staging_pages: int
    shared_bytes: int

    @classmethod
    def of(cls, geometry: Geometry) -> "Sizing":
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
    def gpu_bytes(self) -> int:
        settings = self.geometry.settings
        least = self.shared_bytes + settings.max_requests * self.request_gpu_bytes
        return least if settings.gpu_bytes is None else settings.gpu_bytes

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
