"""The sizes that the scheduler and every worker must agree on."""

from msgspec import Struct, structs

from hisparse.errors import CapacityError, ConfigError
from hisparse.kernels.rows.store import MAX_SLOTS
from hisparse.layout.layout import PAGE_ROWS, Layout
from hisparse.offload.geometry import Geometry
from hisparse.offload.settings import CacheSettings
from hisparse.units import GIB, format_bytes
from hisparse_vllm.settings import Settings


class Plan(Struct, frozen=True):
    geometry: Geometry
    host_pages: int

    @classmethod
    def of(cls, layout: Layout, settings: Settings, requests: int, tokens: int, queries: int) -> "Plan":
        if not layout.groups:
            raise ConfigError(f"{layout.name} has no ratio-4 layer to offload")
        cache = CacheSettings(
            max_requests=requests,
            max_tokens=tokens,
            offload="always",
            hot_rows=settings.hot_rows,
            max_queries=queries,
            policy=settings.policy,
            staging_rows=max(layout.pages(tokens) * PAGE_ROWS, layout.top_k),
            verify_rows=settings.verify_rows,
        )
        pages = int(settings.host_pool_gib * GIB) // layout.host_page_bytes
        if pages * PAGE_ROWS >= MAX_SLOTS:
            raise ConfigError("the host pool is too large: int32 slots cannot address its rows")
        if pages < (least := layout.pages(tokens) + 1):
            raise CapacityError(
                f"host_pool_gib is {settings.host_pool_gib:g}, but one request of {tokens:,} tokens needs "
                f"{format_bytes(least * layout.host_page_bytes)}: raise it, or lower --max-model-len",
                "host",
                permanent=True,
            )
        # Cached prefixes keep their rows on the host, so even the shortest context needs the offload's tables.
        geometry = Geometry.of(layout, cache)
        return cls(
            structs.replace(geometry, settings=structs.replace(cache, offload=settings.offload)), pages
        )

    @property
    def host_bytes(self) -> int:
        return self.host_pages * self.geometry.layout.host_page_bytes
