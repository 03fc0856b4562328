"""The sizes that the scheduler and every worker must agree on.

vLLM's pool is cut into *blocks*, and we make a block a whole number of *pages*: 64 rows of one layer.
Besides its history, a request takes *extra* blocks, whose pages are its hot buffers and its slot tables.
So vLLM's own arithmetic counts them, in its capacity figure and in admission.
"""

from msgspec import Struct

from hisparse.errors import CapacityError, ConfigError
from hisparse.kernels.rows.store import MAX_SLOTS
from hisparse.layout.layout import PAGE_ROWS, Layout
from hisparse.offload.geometry import Geometry
from hisparse.offload.settings import CacheSettings
from hisparse.units import GIB, ceil_div, format_bytes
from hisparse_vllm.settings import Settings


class Plan(Struct, frozen=True):
    geometry: Geometry
    host_pages: int
    step_tokens: int

    @classmethod
    def of(
        cls, layout: Layout, settings: Settings, requests: int, tokens: int, step_tokens: int, queries: int
    ) -> "Plan":
        if not layout.groups:
            raise ConfigError(f"{layout.name} has no ratio-4 layer to offload")
        cache = CacheSettings(
            max_requests=requests,
            max_tokens=tokens,
            offload="always",
            hot_rows=settings.hot_rows,
            max_queries=queries,
            policy=settings.policy,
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
        return cls(Geometry.of(layout, cache), pages, step_tokens)

    @property
    def layers(self) -> list[int]:
        return list(self.geometry.layout.groups)

    @property
    def page_bytes(self) -> int:
        return self.geometry.layout.row_format.page_bytes(PAGE_ROWS)

    @property
    def host_bytes(self) -> int:
        return self.host_pages * self.geometry.layout.host_page_bytes

    @property
    def tables_per_page(self) -> int:
        """A slot table has a word for each row of 256 tokens. Tables divide a page evenly."""
        most = self.page_bytes // (len(self.layers) * PAGE_ROWS * 4)
        return next(count for count in range(most, 0, -1) if self.page_bytes % (16 * count) == 0)

    def extra_blocks(self, history_pages: int, block_bytes: int) -> int:
        """Free hot slots are taken lowest first, so a hot buffer need be no larger than the history."""
        hot = min(history_pages, self.geometry.hot_pages) * len(self.layers)
        return ceil_div(hot + ceil_div(history_pages, self.tables_per_page), block_bytes // self.page_bytes)
