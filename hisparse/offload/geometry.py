"""The dimensions that follow from a layout and the settings together."""

import math
from collections import Counter

from msgspec import Struct

from hisparse.errors import ConfigError
from hisparse.layout.layout import PAGE_ROWS, Layout
from hisparse.offload.settings import MAX_HOT_ROWS, MAX_QUERIES, CacheSettings
from hisparse.units import ceil_div

MAX_DEFAULT_STAGING_ROWS = 1 << 17
# Windows and compressor rings outlast their span by this much, so that drafts can be taken back.
ROLLBACK_TOKENS = MAX_QUERIES


class Geometry(Struct, frozen=True):
    layout: Layout
    settings: CacheSettings
    hot_rows: int  # For each selection. 0 if nothing is ever offloaded.
    hot_slots: int  # Of a group's hot buffer, or as many pages' worth if it has fewer rows in a page.
    hot_pages: int
    staging_rows: int
    table_pages: int
    page_bytes: int
    block_bytes: int

    @classmethod
    def of(cls, layout: Layout, settings: CacheSettings) -> "Geometry":
        if settings.max_tokens > layout.max_tokens:
            raise ConfigError(
                f"{settings.max_tokens:,} tokens exceed the {layout.max_tokens:,} positions of {layout.name}"
            )
        pages, hot_rows, hot_slots = layout.pages(settings.max_tokens), 0, 0
        if layout.groups and settings.offload != "never":
            hot_slots = _hot_slots(layout, hot_rows := _hot_rows(layout, settings))
        if settings.offload == "auto" and pages <= ceil_div(hot_slots, PAGE_ROWS):
            hot_rows = hot_slots = 0  # Every request is smaller than a hot buffer.
        # Room for a whole history lets a prefill chunk fetch each row once.
        staging = settings.staging_rows or max(
            min(pages * PAGE_ROWS, MAX_DEFAULT_STAGING_ROWS), 16 * layout.top_k
        )
        if staging < layout.top_k:
            raise ConfigError(f"staging_rows is {staging}, but one token selects {layout.top_k} rows")
        return cls(
            layout=layout,
            settings=settings,
            hot_rows=hot_rows,
            hot_slots=hot_slots,
            hot_pages=ceil_div(hot_slots, PAGE_ROWS),
            staging_rows=staging,
            table_pages=pages,
            page_bytes=layout.page_bytes,
            block_bytes=layout.block_bytes(),
        )

    @property
    def offloads(self) -> bool:
        return self.hot_rows > 0

    @property
    def always_spills(self) -> bool:
        return self.offloads and self.settings.offload == "always"

    @property
    def writes_through(self) -> bool:
        """Whether rows of resident pages reach the host as they are appended."""
        return self.settings.spill_transport == "local"

    @property
    def window_ring(self) -> int:
        return self.layout.window_tokens + ROLLBACK_TOKENS

    @property
    def verified_rows(self) -> int:
        """Of each token's selection in a decode step."""
        return math.ceil(self.settings.verify_rows * self.layout.top_k) if self.offloads else 0

    def worth_offloading(self, pages: int) -> bool:
        """Under "auto", a request no larger than a hot buffer just stays resident."""
        return self.offloads and (self.settings.offload == "always" or pages > self.hot_pages)

    def least_pages(self, pages: int, offloaded: bool) -> int:
        """The device pages that a request of `pages` pages can always count on."""
        return (
            self.hot_pages if offloaded and self.worth_offloading(pages) else pages if self.page_bytes else 0
        )

    def arena_bytes(self, pages: int, offloaded: bool) -> int:
        """What admission reserves of the arena for a request."""
        return pages * self.block_bytes + self.least_pages(pages, offloaded) * self.page_bytes


def _hot_rows(layout: Layout, settings: CacheSettings) -> int:
    queries, k = settings.max_queries, layout.top_k
    if queries * (k + 1) > MAX_HOT_ROWS:
        raise ConfigError(f"{queries} queries of {k:,} rows exceed the limit of {MAX_HOT_ROWS:,} hot rows")
    hot_rows = settings.hot_rows or min((queries + 1) * k, MAX_HOT_ROWS)
    if hot_rows < queries * k:
        raise ConfigError(f"{hot_rows:,} hot rows are too few: a step can select {queries * k:,} rows")
    # A step's new rows get their slots first, and its selections must never need to evict them.
    return max(hot_rows, queries * (k + 1))


def _hot_slots(layout: Layout, hot_rows: int) -> int:
    """The selections of a group take turns in its buffer, so it need not grow past the limit for them."""
    sparseness = {group: ratio // layout.ratio for group, ratio in layout.group_ratios.items()}
    if hot_rows > (most := MAX_HOT_ROWS // max(sparseness.values())):
        raise ConfigError(f"{hot_rows:,} hot rows exceed the limit for {layout.name}, {most:,}")
    selections = Counter(layout.selections.values())
    return min(max(hot_rows * count * sparseness[group] for group, count in selections.items()), MAX_HOT_ROWS)
