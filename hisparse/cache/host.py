"""The host pool: a copy of every row of every offloaded request, and snapshots."""

import numpy as np
import torch

from hisparse.cache.geometry import Geometry
from hisparse.cache.memory import HostMemory
from hisparse.kernels.store import RowStore
from hisparse.layout.layout import PAGE_ROWS


class HostPool:
    """Scattered reads of host memory are slow, so what one fetch reads lies close together.

    Each selection group has a region of its own. In it, a row's values and scales are adjacent, the
    group's layers follow one another, and a request gets consecutive pages where it can. A page can
    hold any other bytes instead, as one *cell* for each layer. Pages are reference-counted.
    """

    def __init__(self, geometry: Geometry, pages: int, device: torch.device) -> None:
        self.pages = self.free_pages = pages
        self.memory = HostMemory(pages * geometry.layout.host_page_bytes, device)
        self.references = np.zeros(pages, dtype=np.int32)
        self._allocations = 0
        format, groups = geometry.layout.row_format, geometry.layout.groups
        cells = self.memory.tensor.view(-1, PAGE_ROWS * format.page_bytes(1))
        self.cells = RowStore.raw(cells)
        widths = np.array([len(layers) for layers in groups.values()] or [1])
        starts = (widths.cumsum() - widths) * pages
        self._first_cells = np.concatenate(
            [start + np.arange(n) for start, n in zip(starts, widths, strict=True)]
        )
        self._cell_strides = np.repeat(widths, widths)
        self.stores: dict[int, RowStore] = {}
        for group, start, width in zip(groups, starts, widths, strict=False):
            region = cells[start : start + pages * width].view(pages * PAGE_ROWS, width, format.page_bytes(1))
            self.stores[group] = RowStore(region, format, page_rows=1)

    def cells_of(self, pages: np.ndarray) -> np.ndarray:
        return (self._first_cells + pages[:, None] * self._cell_strides).ravel()

    def allocate(self, count: int) -> np.ndarray:
        """The first free run that is long enough, or else the lowest free pages; rotated."""
        if not count:
            return np.empty(0, dtype=np.int64)
        free = np.flatnonzero(self.references == 0)
        runs = np.flatnonzero(free[count - 1 :] - free[: len(free) - count + 1] == count - 1)
        first = runs[0] if len(runs) else 0
        pages = free[first : first + count]
        self.references[pages] = 1
        self.free_pages -= count
        # Requests that decode in step would otherwise write a power of two apart. Such addresses
        # collide on their way into host memory, and the writes take a hundred times longer.
        self._allocations += 1
        return np.roll(pages, self._allocations)

    def share(self, pages: np.ndarray) -> np.ndarray:
        self.references[pages] += 1
        return pages

    def free(self, pages: np.ndarray) -> None:
        self.references[pages] -= 1
        self.free_pages += int((self.references[pages] == 0).sum())
