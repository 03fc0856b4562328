"""The device arena: pages grow from one end of it and blocks from the other.

Both ends are kept dense, so any free byte can become either, and admission is plain arithmetic.
Resident pages and hot buffers are both made of pages, so attention needs one base pointer for a layer.
"""

import numpy as np
import torch
from torch import Tensor

from hisparse.cache.geometry import Geometry
from hisparse.cache.memory import upload
from hisparse.cache.tables import Tables
from hisparse.kernels.backend import Kernels
from hisparse.kernels.store import RowStore
from hisparse.layout.layout import PAGE_ROWS, LayerLayout
from hisparse.units import MIB

_MOVE_BYTES = 256 * MIB  # For each copy.


class Stack:
    """Equal units packed at one end of the arena. Each is owned by the table cell that names it."""

    def __init__(
        self, memory: Tensor, unit_bytes: int, tables: Tables, kernels: Kernels, from_end: bool
    ) -> None:
        capacity = len(memory) // unit_bytes if unit_bytes else 0
        self.units = memory[: capacity * unit_bytes].view(capacity, unit_bytes)
        self.count = 0
        self._tables, self._kernels = tables, kernels
        self._from_end = from_end
        self._owners = np.empty(capacity, dtype=np.int64)  # By depth: distance from this stack's end.

    @property
    def used_bytes(self) -> int:
        return self.count * self.units.shape[1]

    def allocate(self, cells: np.ndarray) -> None:
        self._assign(np.arange(self.count, self.count + len(cells)), cells)
        self.count += len(cells)

    def free(self, cells: np.ndarray) -> None:
        """Frees the cells' units and moves the innermost live ones into the holes."""
        freed = self._flip(self._tables.values[cells].astype(np.int64))
        self._tables.set(cells, -1)
        self.count -= len(cells)
        holes = freed[freed < self.count]
        if len(holes):
            movers = np.setdiff1d(np.arange(self.count, self.count + len(cells)), freed)
            self._assign(holes, self._owners[movers])
            self._move(self._flip(movers), self._flip(holes))

    def warm(self) -> None:
        """Moves nothing, so that the kernel is compiled before a request has to wait for it."""
        if len(self.units):
            self._move(np.full(1, -1), np.full(1, -1))

    def _move(self, sources: np.ndarray, targets: np.ndarray) -> None:
        store, most = RowStore.raw(self.units), max(_MOVE_BYTES // self.units.shape[1], 1)
        for first in range(0, len(sources), most):
            # Each list is its own allocation: one of another alignment would need another kernel.
            lists = (side[first : first + most].astype(np.int32) for side in (sources, targets))
            self._kernels.copy_rows(store, store, *(upload(side, self.units.device) for side in lists))

    def _assign(self, depths: np.ndarray, cells: np.ndarray) -> None:
        self._owners[depths] = cells
        self._tables.set(cells, self._flip(depths))

    def _flip(self, numbers: np.ndarray) -> np.ndarray:
        """Depths to unit numbers, and back."""
        return len(self.units) - 1 - numbers if self._from_end else numbers


class Arena:
    def __init__(self, geometry: Geometry, memory: Tensor, tables: Tables, kernels: Kernels) -> None:
        self.capacity_bytes = len(memory) // 16 * 16
        memory = memory[: self.capacity_bytes]
        self.pages = Stack(memory, geometry.page_bytes, tables, kernels, from_end=False)
        # The last block ends with the arena, so the only gap is the one between the two stacks.
        self.blocks = Stack(
            memory[len(memory) % geometry.block_bytes :], geometry.block_bytes, tables, kernels, from_end=True
        )
        self._layout = geometry.layout
        if memory.is_cuda:
            self.pages.warm()
            self.blocks.warm()

    @property
    def free_bytes(self) -> int:
        return self.capacity_bytes - self.pages.used_bytes - self.blocks.used_bytes

    def group_stores(self) -> dict[int, RowStore]:
        """The pages of each selection group."""
        format, stores, first = self._layout.row_format, {}, 0
        for group, layers in self._layout.groups.items():
            by_layer = self.pages.units.unflatten(1, (-1, format.page_bytes(PAGE_ROWS)))
            stores[group] = RowStore(by_layer[:, first : first + len(layers)], format, PAGE_ROWS)
            first += len(layers)
        return stores

    def block_store(self, layer: LayerLayout) -> RowStore | None:
        """What a layer keeps in blocks: its indexer keys, or its rows if it reads them all."""
        if (part := self._layout.block_part(layer)) is None:
            return None
        start = self._layout.block_offsets()[0][layer.index]
        return RowStore(self.blocks.units[:, None, start:], *part)

    def slot_of(self, groups: int) -> Tensor:
        """int32 [blocks, groups, rows]. Keeping it in the blocks makes it grow with the request."""
        start = self._layout.block_offsets()[1]
        table = self.blocks.units[:, start : start + groups * PAGE_ROWS * 4]
        return table.view(torch.int32).unflatten(1, (groups, PAGE_ROWS))
