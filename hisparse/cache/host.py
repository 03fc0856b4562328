"""The host pool: a copy of every row of every offloaded request."""

import numpy as np
import torch

from hisparse.cache.geometry import Geometry
from hisparse.cache.memory import HostMemory
from hisparse.kernels.store import RowStore
from hisparse.layout.layout import PAGE_ROWS


class HostPool:
    """Scattered reads of host memory are slow, so what one fetch reads lies close together.

    Each selection group has a region of its own. In it, a row's values and scales are adjacent, the
    group's layers follow one another, and a request gets consecutive pages where it can.
    """

    def __init__(self, geometry: Geometry, pages: int, device: torch.device) -> None:
        self.pages = self.free_pages = pages
        self.memory = HostMemory(pages * geometry.host_page_bytes, device)
        self._free = np.ones(pages, dtype=bool)
        self._allocations = 0
        self.stores: dict[int, RowStore] = {}
        format, start = geometry.layout.row_format, 0
        for group, layers in geometry.layout.groups.items() if pages else ():
            shape = (pages * PAGE_ROWS, len(layers), format.page_bytes(1))
            region = self.memory.tensor[start : start + shape[0] * shape[1] * shape[2]]
            self.stores[group] = RowStore(region.view(shape), format, page_rows=1)
            start += len(region)

    def allocate(self, count: int) -> np.ndarray:
        """The first free run that is long enough, or else the lowest free pages; rotated."""
        free = np.flatnonzero(self._free)
        runs = np.flatnonzero(free[count - 1 :] - free[: len(free) - count + 1] == count - 1)
        first = runs[0] if len(runs) else 0
        pages = free[first : first + count]
        self._free[pages] = False
        self.free_pages -= count
        # Requests that decode in step would otherwise write a power of two apart. Such addresses
        # collide on their way into host memory, and the writes take a hundred times longer.
        self._allocations += 1
        return np.roll(pages, self._allocations)

    def free(self, pages: np.ndarray) -> None:
        self._free[pages] = True
        self.free_pages += len(pages)
