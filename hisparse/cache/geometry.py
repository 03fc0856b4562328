"""The dimensions that follow from a layout and the settings together."""

from msgspec import Struct

from hisparse.cache.settings import MAX_HOT_ROWS, MAX_QUERIES, CacheSettings
from hisparse.errors import ConfigError
from hisparse.layout.layout import PAGE_ROWS, Layout
from hisparse.units import ceil_div

MAX_DEFAULT_STAGING_ROWS = 1 << 17
# Windows and compressor rings outlast their span by this much, so that drafts can be taken back.
ROLLBACK_TOKENS = MAX_QUERIES


class Geometry(Struct, frozen=True):
    layout: Layout
    settings: CacheSettings
    hot_rows: int  # 0 if nothing is ever offloaded
    staging_rows: int
    table_pages: int
    page_bytes: int
    block_bytes: int
    host_page_bytes: int

    @classmethod
    def of(cls, layout: Layout, settings: CacheSettings) -> "Geometry":
        if settings.max_tokens > layout.max_tokens:
            raise ConfigError(
                f"{settings.max_tokens:,} tokens exceed the {layout.max_tokens:,} positions of {layout.name}"
            )
        groups = len(layout.groups) if settings.offload != "never" else 0
        pages = layout.pages(settings.max_tokens)
        # Room for a whole history lets a prefill chunk fetch each row once.
        staging = settings.staging_rows or max(
            min(pages * PAGE_ROWS, MAX_DEFAULT_STAGING_ROWS), 16 * layout.top_k
        )
        if staging < layout.top_k:
            raise ConfigError(f"staging_rows is {staging}, but one token selects {layout.top_k} rows")
        return cls(
            layout=layout,
            settings=settings,
            hot_rows=_hot_rows(layout, settings) if groups else 0,
            staging_rows=staging,
            table_pages=pages,
            page_bytes=layout.page_bytes,
            block_bytes=layout.block_bytes(table_bytes=groups * PAGE_ROWS * 2),  # int16 `slot_of`
            host_page_bytes=layout.host_page_bytes if groups else 0,
        )

    @property
    def offloads(self) -> bool:
        return self.hot_rows > 0

    @property
    def hot_pages(self) -> int:
        return ceil_div(self.hot_rows, PAGE_ROWS)

    @property
    def window_ring(self) -> int:
        return self.layout.window_tokens + ROLLBACK_TOKENS

    def least_pages(self, pages: int, offloaded: bool) -> int:
        """The device pages that a request of `pages` pages can always count on."""
        if not offloaded:
            return pages if self.page_bytes else 0
        return self.hot_pages if self.settings.offload == "always" else min(pages, self.hot_pages)

    def arena_bytes(self, pages: int, offloaded: bool) -> int:
        """What admission reserves of the arena for a request."""
        return pages * self.block_bytes + self.least_pages(pages, offloaded) * self.page_bytes


def _hot_rows(layout: Layout, settings: CacheSettings) -> int:
    queries, k = settings.max_queries, layout.top_k
    # Where layers share a selection, the step's new rows must survive until the last layer has written them.
    shared = any(len(layers) > 1 for layers in layout.groups.values())
    least = queries * (k + shared)
    if least > MAX_HOT_ROWS:
        raise ConfigError(
            f"{queries} queries of {k:,} rows need more than the limit of {MAX_HOT_ROWS:,} hot rows"
        )
    hot_rows = settings.hot_rows or min(max((queries + 1) * k, least), MAX_HOT_ROWS)
    if hot_rows < least:
        raise ConfigError(
            f"hot_rows is {hot_rows:,}, but a step of {queries} x top-{k} needs at least {least:,}"
        )
    return hot_rows
