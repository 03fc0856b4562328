"""All the memory of one cache."""

import numpy as np
import torch

from hisparse.cache.arena import Arena
from hisparse.cache.lines import Lines
from hisparse.cache.sizing import Sizing
from hisparse.cache.tables import Tables
from hisparse.cache.writeback import BUFFER_BYTES, WriteBack
from hisparse.errors import ConfigError
from hisparse.kernels.backend import Kernels
from hisparse.kernels.rows.resolve import HotState
from hisparse.kernels.rows.store import MAX_SLOTS, RowStore
from hisparse.layout.layout import PAGE_ROWS
from hisparse.memory.carver import Carver
from hisparse.memory.device import allocate_device, upload
from hisparse.offload.host import HostPool
from hisparse.offload.meter import Meter
from hisparse.transport.extents import Extents


class Pools:
    """The GPU side is one allocation of exactly the budget: the lines, then the arena."""

    def __init__(self, sizing: Sizing, device: torch.device, kernels: Kernels) -> None:
        sizing.check_budget()
        geometry = self.geometry = sizing.geometry
        layout, arena_bytes = geometry.layout, sizing.arena_bytes
        smallest = min(geometry.block_bytes, geometry.page_bytes or geometry.block_bytes)
        for name, pages in (("gpu", arena_bytes // smallest), ("host", sizing.host_pages)):
            if pages * layout.page_tokens >= MAX_SLOTS:
                raise ConfigError(f"the {name} pool is too large: int32 slots cannot address its tokens")
        self.device, self.kernels = device, kernels
        self.memory = allocate_device(sizing.gpu_bytes, device)
        self.host = HostPool(geometry, sizing.host_pages, device)
        carver = Carver(self.memory)
        self.lines = Lines(geometry, geometry.settings.max_requests, carver)
        self.tables = Tables(geometry, self.lines.tables)
        self.arena = Arena(sizing, carver.take(torch.uint8, arena_bytes), self.tables, kernels)
        self.stores = self.arena.group_stores()
        self.block_rows = self.arena.blocks.units[:, : layout.block_offsets()[1]]  # Without their padding.
        area = self.arena.spill_area
        self.staging = area.staging
        counters = self.lines.counters[: len(area.age)].zero_()
        self.hot = HotState(area.slot_of, area.position_of, area.age, area.clock, counters)
        self.meter = Meter(layout, counters, verifies=geometry.verified_rows > 0)
        self.write_back = WriteBack(device) if geometry.settings.spill_transport == "nixl" else None

    def close(self) -> None:
        if self.write_back:
            self.write_back.close()
        self.host.memory.close()

    def settle(self) -> None:
        """Call before handing out host pages: a write-back that timed out may still land in free ones."""
        if self.write_back:
            self.write_back.settle()

    def pages_to_device(self, host_pages: np.ndarray, resident_pages: np.ndarray) -> None:
        self.meter.pages_in += len(host_pages)
        self.copy_pages(self.host.stores, host_pages, self.stores, resident_pages)

    def pages_to_host(self, resident_pages: np.ndarray, host_pages: np.ndarray) -> None:
        """Copies resident pages by the spill transport."""
        self.meter.pages_out += len(host_pages)
        if self.write_back is None:
            return self.copy_pages(self.stores, resident_pages, self.host.stores, host_pages)
        page_bytes = self.geometry.layout.host_page_bytes
        at_once = max(BUFFER_BYTES // page_bytes, 1)
        for first in range(0, len(host_pages), at_once):
            sources, targets = resident_pages[first : first + at_once], host_pages[first : first + at_once]
            packed = torch.zeros(len(sources) * page_bytes, dtype=torch.uint8, device=self.device)
            self.copy_pages(self.stores, sources, self.host.stores_in(packed), np.arange(len(sources)))
            self.write_back.write(Extents.of(packed), self.host.extents(targets))

    def copy_pages(
        self,
        source: dict[int, RowStore],
        source_pages: np.ndarray,
        target: dict[int, RowStore],
        target_pages: np.ndarray,
    ) -> None:
        """Copies whole pages of every group. Each side is `stores` or `host.stores`."""
        if len(source_pages):
            slots = np.stack([source_pages, target_pages])[..., None] * PAGE_ROWS + np.arange(PAGE_ROWS)
            sources, targets = upload(slots.reshape(2, -1).astype(np.int32), self.device)
            for group in source:
                self.kernels.copy_rows(source[group], target[group], sources, targets)
