"""The GPU memory that is needed only while pages are spilled: staging, and the hot buffers' tables.

It lies at the front of the arena, and holds resident pages until the first spill. So a cache that may
offload has room for all that one without offload has, and a captured graph keeps its addresses.
"""

import torch

from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import PAGE_ROWS
from hisparse.memory.carver import ALIGNMENT, Carver
from hisparse.offload.geometry import Geometry
from hisparse.units import ceil_div


class SpillArea:
    """Nothing may write to these tensors unless the arena is `spilling`."""

    def __init__(self, geometry: Geometry, lines: int, blocks: int, carver: Carver) -> None:
        format, groups = geometry.layout.row_format, len(geometry.layout.groups) * geometry.offloads
        pages = ceil_div(geometry.staging_rows, PAGE_ROWS) * geometry.offloads
        staging = carver.take(torch.uint8, pages, 1, format.page_bytes(PAGE_ROWS))
        self.staging = RowStore(staging, format, PAGE_ROWS)
        self.slot_of = carver.take(torch.int32, blocks, groups, PAGE_ROWS)
        self.position_of = carver.take(torch.int32, groups, lines, geometry.hot_slots)
        self.age = carver.take(torch.int32, groups, lines, geometry.hot_slots)
        self.clock = carver.take(torch.int32, groups, lines)

    def clear(self) -> None:
        self.position_of.fill_(-1)
        for table in (self.slot_of, self.age, self.clock):
            table.zero_()


def spill_area_bytes(geometry: Geometry, lines: int, blocks: int) -> int:
    """It is linear in both counts, and has room to end on a page's edge."""
    counter = Carver.counting()
    SpillArea(geometry, lines, blocks, counter)
    return (counter.payload_bytes + counter.tensors * ALIGNMENT + geometry.page_bytes) * geometry.offloads
