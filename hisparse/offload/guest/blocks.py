"""A page source for an engine whose GPU pool is cut into equal blocks."""

from typing import Protocol

import numpy as np

from hisparse.errors import LayoutError
from hisparse.layout.layout import PAGE_ROWS, Layout
from hisparse.offload.geometry import Geometry
from hisparse.offload.source import PageSource
from hisparse.offload.tables import Tables
from hisparse.units import ceil_div

TABLE_BYTES = PAGE_ROWS * 4  # Of a page's slot table, for each group.


class BlockPool(Protocol):
    def free_blocks(self) -> int:
        """Less any reserve, which resident pages then leave alone. It may be negative."""

    def take(self, count: int) -> list[int]: ...

    def give_back(self, blocks: list[int]) -> None: ...


def tables_per_block(layout: Layout, block_bytes: int) -> int:
    """Slot tables divide a block evenly."""
    if block_bytes < layout.page_bytes or block_bytes % layout.row_format.page_alignment:
        raise LayoutError(
            f"a block of {block_bytes:,} bytes cannot hold a page: it needs {layout.page_bytes:,} or more, "
            f"in multiples of {layout.row_format.page_alignment}"
        )
    most = block_bytes // (len(layout.groups) * TABLE_BYTES)
    return next(count for count in range(most, 0, -1) if block_bytes % (16 * count) == 0)


def least_blocks(geometry: Geometry, block_bytes: int, pages: int) -> int:
    """What an offloaded request of that many pages needs: its hot buffer and its slot tables."""
    tables = ceil_div(pages, tables_per_block(geometry.layout, block_bytes))
    return geometry.least_pages(pages, offloaded=True) + tables


class BlockSource(PageSource):
    """A page takes one of the engine's blocks, and a request's slot tables are packed into further ones."""

    def __init__(self, geometry: Geometry, tables: Tables, pool: BlockPool, block_bytes: int) -> None:
        self.page_bytes = block_bytes
        self._tables, self._pool, self._table_pages = tables, pool, geometry.table_pages
        self._per_block = tables_per_block(geometry.layout, block_bytes)
        self._held_blocks = 0

    @property
    def capacity_bytes(self) -> int:
        return self.free_bytes + self.held_bytes

    @property
    def held_bytes(self) -> int:
        return self._held_blocks * self.page_bytes

    @property
    def free_bytes(self) -> int:
        return self._pool.free_blocks() * self.page_bytes

    def block_bytes(self, pages: int) -> int:
        return ceil_div(pages, self._per_block) * self.page_bytes

    def take_pages(self, cells: np.ndarray) -> None:
        self._tables.set(cells, self._take(len(cells)))

    def give_back_pages(self, cells: np.ndarray) -> None:
        self._give_back(self._tables.values[cells])
        self._tables.set(cells, -1)

    def take_blocks(self, cells: np.ndarray) -> None:
        used = int(cells[0]) % self._table_pages % self._per_block  # Of the request's last block of tables.
        last = self._tables.values[cells[: min(used, 1)] - 1] // self._per_block
        blocks = np.concatenate([last, self._take(ceil_div(used + len(cells), self._per_block) - len(last))])
        block, place = np.divmod(used + np.arange(len(cells)), self._per_block)
        self._tables.set(cells, blocks[block] * self._per_block + place)

    def give_back_blocks(self, cells: np.ndarray) -> None:
        self._give_back(self._tables.values[cells[:: self._per_block]] // self._per_block)
        self._tables.set(cells, -1)

    def _take(self, count: int) -> np.ndarray:
        self._held_blocks += count
        return np.array(self._pool.take(count) if count else [], dtype=np.int64)

    def _give_back(self, blocks: np.ndarray) -> None:
        if len(blocks):
            self._held_blocks -= len(blocks)
            self._pool.give_back(blocks.tolist())
