"""The host pool: a copy of every row of every offloaded request, and snapshots."""

import math

import numpy as np
import torch
from torch import Tensor

from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import PAGE_ROWS
from hisparse.memory.pinned import HostMemory
from hisparse.offload.geometry import Geometry
from hisparse.transport.extents import Extents


class HostPages:
    """Which pages of a host pool are in use. Pages are reference-counted.

    For the self-check, a page gets a new name each time it is allocated. A name holds no reference.
    """

    def __init__(self, pages: int) -> None:
        self.pages = self.free_pages = pages
        self.references = np.zeros(pages, dtype=np.int32)
        self._names = np.arange(pages)  # A name modulo `pages` is its page.
        self._blamed = np.empty(0, dtype=np.int64)  # Names under which a page may have had a wrong row.
        self._allocations = 0

    def allocate(self, count: int, rotated: bool = True) -> np.ndarray:
        """The first free run that is long enough, or else the lowest free pages."""
        if not count:
            return np.empty(0, dtype=np.int64)
        free = self.references == 0
        first = free.tobytes().find(b"\1" * count)
        # A slice would keep the numbers of all free pages alive for as long as its owner.
        pages = np.arange(first, first + count) if first >= 0 else np.flatnonzero(free)[:count].copy()
        self.references[pages] = 1
        self._names[pages] += self.pages
        self.free_pages -= count
        if not rotated:
            return pages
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

    def names(self, pages: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Those of the pages, and the `earlier` names that are blamed or still can be."""
        matter = (self._names[earlier % self.pages] == earlier) | np.isin(earlier, self._blamed)
        return np.union1d(self._names[pages], earlier[matter])

    def blame(self, pages: np.ndarray) -> None:
        self._blamed = np.union1d(self._blamed, self._names[pages])

    def suspects(self, pages: np.ndarray, earlier: np.ndarray) -> bool:
        """Whether any of the pages, or of the `earlier` names, is blamed."""
        return bool(np.isin(np.concatenate([self._names[pages], earlier]), self._blamed).any())


class HostPool(HostPages):
    """Scattered reads of host memory are slow, so what one fetch reads lies close together.

    Each selection group has a region of its own. In it, a row's values and scales are adjacent, the
    group's layers follow one another, and a request gets consecutive pages where it can. A page can
    hold any other bytes instead.
    """

    def __init__(self, geometry: Geometry, pages: int, device: torch.device) -> None:
        super().__init__(pages)
        self.memory = HostMemory(pages * geometry.layout.host_page_bytes, device)
        self._layout = geometry.layout
        self.stores = self.stores_in(self.memory.tensor)
        widths = np.array([len(layers) for layers in geometry.layout.groups.values()] or [1])
        self.group_page_bytes = widths * (geometry.layout.host_page_bytes // widths.sum())
        self._regions = (self.group_page_bytes.cumsum() - self.group_page_bytes) * pages

    def stores_in(self, memory: Tensor) -> dict[int, RowStore]:
        """Views flat uint8 memory of whole pages as a pool of that many: a store for each group."""
        format, stores = self._layout.row_format, {}
        rows = len(memory) // self._layout.host_page_bytes * PAGE_ROWS
        for group, layers in self._layout.groups.items():
            shape = (rows, len(layers), format.page_bytes(1))
            stores[group] = RowStore(memory[: math.prod(shape)].view(shape), format, page_rows=1)
            memory = memory[math.prod(shape) :]
        return stores

    def extents_by_group(self, pages: np.ndarray) -> list[Extents]:
        """Each region's share of the pages. Consecutive pages are one range."""
        firsts = np.flatnonzero(np.diff(pages, prepend=-2) != 1)
        starts = self._regions[:, None] + self.group_page_bytes[:, None] * pages[firsts]
        sizes = self.group_page_bytes[:, None] * np.diff(firsts, append=len(pages))
        return [Extents(self.memory.tensor, *group) for group in zip(starts, sizes, strict=True)]

    def extents(self, pages: np.ndarray) -> Extents:
        """The pages' bytes, group by group."""
        return Extents.join(self.extents_by_group(pages))
