"""The device arena: pages grow from one end of it and blocks from the other.

Both ends are kept dense, so any free byte can become either, and admission is plain arithmetic.
Resident pages and hot buffers are both made of pages, so attention needs one base pointer for a layer.
"""

import numpy as np
import torch
from torch import Tensor

from hisparse.cache.sizing import Sizing
from hisparse.cache.spill_area import SpillArea
from hisparse.kernels.rows.backend import RowKernels
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import LayerLayout
from hisparse.memory.carver import Carver
from hisparse.memory.device import upload
from hisparse.offload.source import PageSource
from hisparse.offload.tables import Tables
from hisparse.units import MIB

_MOVE_BYTES = 256 * MIB  # For each copy.


class Stack:
    """Equal units packed at one end of the arena. Each is owned by the table cell that names it."""

    def __init__(
        self, memory: Tensor, unit_bytes: int, tables: Tables, kernels: RowKernels, from_end: bool
    ) -> None:
        capacity = len(memory) // unit_bytes if unit_bytes else 0
        self.units = memory[: capacity * unit_bytes].view(capacity, unit_bytes)
        self.count = self.reserved = 0  # The reserved units are the outermost, and are counted.
        self.companion: Tensor | None = None  # uint8 [units, bytes]: more of each unit, which moves with it.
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
        self._close(freed)

    def reserve(self, units: int) -> None:
        """Takes the outermost units for another use, and moves those that were live inwards."""
        movers = np.arange(min(units, self.count))
        self._move(movers, movers + max(units, self.count))
        self.count, self.reserved = self.count + units, units

    def unreserve(self) -> None:
        self._close(np.arange(self.reserved))
        self.reserved = 0

    def warm(self, units: Tensor) -> None:
        """Moves nothing, so that the kernel is compiled before a request has to wait for it."""
        if units.numel():
            self._copy(units, np.full(1, -1), np.full(1, -1))

    def _close(self, freed: np.ndarray) -> None:
        end, self.count = self.count, self.count - len(freed)
        if len(holes := freed[freed < self.count]):
            self._move(np.setdiff1d(np.arange(self.count, end), freed), holes)

    def _move(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self._assign(targets, self._owners[sources])
        for units in (self.units, self.companion):
            if units is not None:
                self._copy(units, self._flip(sources), self._flip(targets))

    def _copy(self, units: Tensor, sources: np.ndarray, targets: np.ndarray) -> None:
        store, most = RowStore.raw(units), max(_MOVE_BYTES // units.shape[1], 1)
        for first in range(0, len(sources), most):
            # Each list is its own allocation: one of another alignment would need another kernel.
            lists = (side[first : first + most].astype(np.int32) for side in (sources, targets))
            self._kernels.copy_rows(store, store, *(upload(side, units.device) for side in lists))

    def _assign(self, depths: np.ndarray, cells: np.ndarray) -> None:
        self._owners[depths] = cells
        self._tables.set(cells, self._flip(depths))

    def _flip(self, numbers: np.ndarray) -> np.ndarray:
        """Depths to unit numbers, and back."""
        return len(self.units) - 1 - numbers if self._from_end else numbers


class Arena(PageSource):
    def __init__(self, sizing: Sizing, memory: Tensor, tables: Tables, kernels: RowKernels) -> None:
        geometry = sizing.geometry
        self.page_bytes, self._capacity_bytes = geometry.page_bytes, len(memory)
        memory = memory[: len(memory) // 16 * 16]  # Units are multiples of this, so none is lost.
        self.pages = Stack(memory, geometry.page_bytes, tables, kernels, from_end=False)
        # The last block ends with the arena, so the only gap is the one between the two stacks.
        blocks = memory[len(memory) - sizing.blocks * geometry.block_bytes :]
        self.blocks = Stack(blocks, geometry.block_bytes, tables, kernels, from_end=True)
        self.spill_area = SpillArea(geometry, geometry.settings.max_requests, sizing.blocks, Carver(memory))
        self.spill_area_bytes = sizing.spill_area_bytes
        self._spill_pages = self.spill_area_bytes // max(geometry.page_bytes, 1)
        self._slot_tables = self.spill_area.slot_of.flatten(1).view(torch.uint8)
        self._layout = geometry.layout
        if memory.is_cuda:
            self.warm()

    @property
    def capacity_bytes(self) -> int:
        return self._capacity_bytes

    @property
    def free_bytes(self) -> int:
        return self.capacity_bytes - self.pages.used_bytes - self.blocks.used_bytes

    def block_bytes(self, pages: int) -> int:
        return pages * self.blocks.units.shape[1]

    def take_pages(self, cells: np.ndarray) -> None:
        self.pages.allocate(cells)

    def give_back_pages(self, cells: np.ndarray) -> None:
        self.pages.free(cells)

    def take_blocks(self, cells: np.ndarray) -> None:
        self.blocks.allocate(cells)

    def give_back_blocks(self, cells: np.ndarray) -> None:
        self.blocks.free(cells)

    @property
    def spilling(self) -> bool:
        """Whether the spill area is in use as such, and holds no pages."""
        return self.pages.reserved > 0

    @property
    def bytes_to_begin_spilling(self) -> int:
        return (self._spill_pages - self.pages.reserved) * self.pages.units.shape[1]

    def begin_spilling(self) -> None:
        """Moves the pages out of the spill area, and leaves every hot buffer empty."""
        if not self.spilling:
            self.pages.reserve(self._spill_pages)
            self.spill_area.clear()
            self.blocks.companion = self._slot_tables

    def end_spilling(self) -> None:
        self.blocks.companion = None
        self.pages.unreserve()

    def warm(self) -> None:
        self.pages.warm(self.pages.units)
        self.blocks.warm(self.blocks.units)
        self.blocks.warm(self._slot_tables)

    def block_store(self, layer: LayerLayout) -> RowStore | None:
        """What a layer keeps in blocks: its indexer keys, or its rows if it reads them all."""
        if (part := self._layout.block_part(layer)) is None:
            return None
        start = self._layout.block_offsets()[0][layer.index]
        return RowStore(self.blocks.units[:, None, start:], *part)
