"""The bytes of the host pool: a copy of every row of every offloaded request, and snapshots."""

import math

import numpy as np
from torch import Tensor

from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import Layout
from hisparse.memory.pinned import HostMemory
from hisparse.transport.extents import Extents


class HostRows:
    """Scattered reads of host memory are slow, so what one fetch reads lies close together.

    Each selection group has a region of its own. In it, a row's values and scales are adjacent, the
    group's layers follow one another, and a request gets consecutive pages where it can. A page can
    hold any other bytes instead.
    """

    def __init__(self, layout: Layout, memory: HostMemory) -> None:
        self.memory, self._layout = memory, layout
        self.pages = pages = len(memory.tensor) // layout.host_page_bytes
        self._shapes = {  # Of each group's share of a page.
            group: (layout.page_tokens // ratio, len(layers), layout.row_format.page_bytes(1))
            for (group, layers), ratio in zip(
                layout.groups.items(), layout.group_ratios.values(), strict=True
            )
        }
        self.stores = self.stores_in(self.memory.tensor)
        self.group_page_bytes = np.array([*map(math.prod, self._shapes.values())] or [layout.host_page_bytes])
        self._regions = (self.group_page_bytes.cumsum() - self.group_page_bytes) * pages

    def stores_in(self, memory: Tensor) -> dict[int, RowStore]:
        """Views flat uint8 memory of whole pages as a pool of that many: a store for each group."""
        format, stores = self._layout.row_format, {}
        pages = len(memory) // self._layout.host_page_bytes
        for group, (rows, *others) in self._shapes.items():
            shape = (pages * rows, *others)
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
