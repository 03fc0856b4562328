"""A page source for an engine whose GPU pool is cut into equal blocks."""

from collections.abc import Callable
from itertools import takewhile
from typing import Protocol, runtime_checkable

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


@runtime_checkable
class KeepingPool(BlockPool, Protocol):
    """With these, a finished request's rows stay on the GPU until their blocks are needed."""

    def keep(self, blocks: list[int], reused: Callable[[int], None]) -> None:
        """They count as free, and go in this order once no empty one is left. Each is then `reused`."""

    def reclaim(self, blocks: list[int]) -> None:
        """Takes these kept blocks."""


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
    return geometry.least_pages(pages, offloaded=True) + tables * geometry.worth_offloading(pages)


class BlockSource(PageSource):
    """A page takes one of the engine's blocks, and a request's slot tables are packed into further ones.

    A request that is too short for a hot buffer has no slot tables.
    """

    def __init__(self, geometry: Geometry, tables: Tables, pool: BlockPool, block_bytes: int) -> None:
        self.page_bytes = block_bytes
        self._tables, self._pool, self._table_pages = tables, pool, geometry.table_pages
        self._per_block = tables_per_block(geometry.layout, block_bytes)
        self._has_tables, self._held_blocks = geometry.worth_offloading, 0
        self._keeper = pool if isinstance(pool, KeepingPool) else None
        self._kept: dict[int, int] = {}  # Blocks by the name of their host page, and the reverse.
        self._names: dict[int, int] = {}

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
        return ceil_div(pages, self._per_block) * self._has_tables(pages) * self.page_bytes

    def take_pages(self, cells: np.ndarray) -> None:
        self._tables.set(cells, self._take(len(cells)))

    def give_back_pages(self, cells: np.ndarray) -> None:
        self._give_back(self._tables.values[cells])
        self._tables.set(cells, -1)

    def leave_pages(self, cells: np.ndarray, names: np.ndarray) -> None:
        if self._keeper:
            new = [place for place, name in enumerate(names.tolist()) if name not in self._kept]
            blocks, own = self._tables.values[cells[new]].tolist(), names[new].tolist()
            self._kept.update(zip(own, blocks, strict=True))
            self._names.update(zip(blocks, own, strict=True))
            self._held_blocks -= len(blocks)
            self._keeper.keep(blocks[::-1], self._forget)  # A history's end is the least likely to be shared.
            self._tables.set(cells[new], -1)
            cells = np.delete(cells, new)
        self.give_back_pages(cells)

    def reclaim_pages(self, cells: np.ndarray, names: np.ndarray) -> np.ndarray:
        kept = np.full(len(cells), -1)
        kept[: len(names)] = [self._kept.pop(name, -1) for name in names.tolist()]
        found = kept >= 0
        if self._keeper and (blocks := kept[found].tolist()):
            for block in blocks:
                del self._names[block]
            self._keeper.reclaim(blocks)
            self._held_blocks += len(blocks)
            self._tables.set(cells[found], kept[found])
        self.take_pages(cells[~found])
        return found

    def count_kept(self, names: np.ndarray) -> int:
        return len([*takewhile(self._kept.__contains__, names.tolist())])

    def take_blocks(self, cells: np.ndarray) -> None:
        first = int(cells[0]) % self._table_pages
        if not self._has_tables(first + len(cells)):
            return
        if not self._has_tables(first):
            cells, first = np.arange(cells[0] - first, cells[-1] + 1), 0
        used = first % self._per_block  # Of the request's last block of tables.
        last = self._tables.values[cells[: min(used, 1)] - 1] // self._per_block
        blocks = np.concatenate([last, self._take(ceil_div(used + len(cells), self._per_block) - len(last))])
        block, place = np.divmod(used + np.arange(len(cells)), self._per_block)
        self._tables.set(cells, blocks[block] * self._per_block + place)

    def give_back_blocks(self, cells: np.ndarray) -> None:
        tables = self._tables.values[cells[:: self._per_block]]
        self._give_back(tables[tables >= 0] // self._per_block)
        self._tables.set(cells, -1)

    def _forget(self, block: int) -> None:
        """A pool may still report a block that was reclaimed."""
        if block in self._names:
            del self._kept[self._names.pop(block)]

    def _take(self, count: int) -> np.ndarray:
        self._held_blocks += count
        return np.array(self._pool.take(count) if count else [], dtype=np.int64)

    def _give_back(self, blocks: np.ndarray) -> None:
        if len(blocks):
            self._held_blocks -= len(blocks)
            self._pool.give_back(blocks.tolist())
