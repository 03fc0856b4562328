"""How requests take vLLM's pool of equal blocks on one GPU, with the connector and without.

vLLM puts its caches in groups, and a block is as wide as the widest. A request has a block for each page of
history, and a few for each window. The connector takes the offloadable rows out of the history, puts several
pages of the rest in one block, and adds a hot buffer and slot tables, unless the request is no larger.
"""

import math
from typing import NamedTuple

from msgspec import Struct, structs

from hisparse.layout.formats import FLASHMLA_ALIGNMENT
from hisparse.layout.layout import PAGE_ROWS, Layout
from hisparse.offload.geometry import Geometry
from hisparse.offload.guest.blocks import tables_per_block
from hisparse.offload.guest.conversations import INTERVAL
from hisparse.units import ceil_div, round_up

STEP_TOKENS = 8192  # --max-num-batched-tokens
_STEPS_IN_FLIGHT = 2  # vLLM schedules a step while the last one runs.
_STATE_PAGE_TOKENS = {4: 4, 128: 8}  # Of a compressor's state, by its ratio.


class _Window(NamedTuple):
    """A group that keeps only the last `tokens`."""

    tokens: int
    block_tokens: int
    block_bytes: int
    crosses_pages: bool = True  # Whether tokens after a page edge read it before that.


class Pool(Struct, frozen=True, kw_only=True):
    blocks: int
    block_bytes: int
    window_blocks: float  # That a decoding request holds on average.
    prefill_blocks: int  # That the windows of a prompt hold while it is computed.
    edge_blocks: int  # Of the windows, those that a request needs to resume from a page edge.
    parts: int = 1  # Pages of history in a block.
    hot_blocks: int = 0
    tables: float = math.inf  # Pages whose slot tables fill a block.

    @classmethod
    def stock(cls, layout: Layout, size: int, queries: int) -> "Pool":
        windows = _windows(layout)
        widest = max(history_bytes(layout) + layout.page_bytes, *(w.block_bytes for w in windows))
        return cls._of(size, widest, windows, queries)

    @classmethod
    def offloaded(cls, geometry: Geometry, size: int) -> "Pool":
        layout = geometry.layout
        windows, history = _windows(layout), history_bytes(layout)
        widest = max(layout.page_bytes, *(window.block_bytes for window in windows))
        parts = max(round(widest / history), 1)
        block_bytes = parts * _aligned(max(history, ceil_div(widest, parts)))
        pool = cls._of(size - _fixed_bytes(geometry), block_bytes, windows, geometry.settings.max_queries)
        tables = tables_per_block(layout, block_bytes)
        return structs.replace(pool, parts=parts, hot_blocks=geometry.hot_pages, tables=tables)

    @classmethod
    def _of(cls, size: int, block_bytes: int, windows: list[_Window], queries: int) -> "Pool":
        # A run of n tokens that starts anywhere touches 1 + (n - 1) / size blocks on average.
        decode = sum(1 + (w.tokens - 2 + _STEPS_IN_FLIGHT * queries) / w.block_tokens for w in windows)
        prefill = sum(
            1 + ceil_div(w.tokens + _STEPS_IN_FLIGHT * STEP_TOKENS, w.block_tokens) for w in windows
        )
        blocks = max(size // block_bytes - 1, 0)  # One is vLLM's padding.
        edge = sum(ceil_div(w.tokens, w.block_tokens) for w in windows if w.crosses_pages)
        return cls(
            blocks=blocks,
            block_bytes=block_bytes,
            window_blocks=decode,
            prefill_blocks=prefill,
            edge_blocks=edge,
        )

    def remembered_bytes(self, pages: float) -> float:
        """What a conversation takes of the host pool beside its rows.

        That is its history's blocks, and windows at intervals and at the ends of its last prompt and reply.
        """
        return self.block_bytes * (pages / self.parts + self.edge_blocks * (pages / INTERVAL + 2))

    def needed(self, requests: int, pages: float, distinct_pages: float) -> float:
        """The least blocks for requests of so many `pages` each, which may share some."""
        rows = pages if pages <= self.hot_blocks else self.hot_blocks + math.ceil(pages / self.tables)
        unfilled = (1 - 1 / self.parts) / 2  # Of a request's last block.
        return distinct_pages / self.parts + requests * (self.window_blocks + rows + unfilled)

    def starts(self, longest_pages: int) -> bool:
        """vLLM refuses to start unless it can prefill one request of the greatest length."""
        return self.needed(1, longest_pages, longest_pages) + self.prefill_blocks <= self.blocks


def history_bytes(layout: Layout) -> int:
    """Of a page, what every step reads: indexer keys, and the rows of layers that do not select."""
    parts = filter(None, map(layout.block_part, layout.layers))
    return sum(_aligned(rows * format.row_bytes) for format, rows in parts)


def _windows(layout: Layout) -> list[_Window]:
    """The layers' own windows are dealt into groups about as large as that of the offloadable layers."""
    groups = max(round(len(layout.layers) / layout.offloadable_layers), 1)
    size = ceil_div(len(layout.layers), groups) * layout.row_format.page_bytes(PAGE_ROWS)
    windows = [_Window(layout.window_tokens, PAGE_ROWS, size)] * groups
    for ratio, tokens in _STATE_PAGE_TOKENS.items():
        layers = (layer for layer in layout.layers if layer.ratio == ratio)
        if states := [c for layer in layers for c in (layer.compressor, layer.key_compressor) if c]:
            size = sum(_aligned(tokens * 4 * state.width) for state in states)
            windows.append(_Window(states[0].span_tokens, tokens, size, states[0].span_tokens > ratio))
    return windows


def _fixed_bytes(geometry: Geometry) -> int:
    """What the connector keeps outside the pool: page tables, two words for each hot row, and staging."""
    layout = geometry.layout
    words = 3 * geometry.table_pages + 2 * len(layout.groups) * geometry.hot_slots
    rows = geometry.table_pages * PAGE_ROWS + STEP_TOKENS
    return 4 * words * geometry.settings.max_requests + rows * layout.row_format.row_bytes


def _aligned(size: int) -> int:
    return round_up(size, FLASHMLA_ALIGNMENT)
