"""All the memory of one cache."""

import numpy as np
import torch

from hisparse.cache.arena import Arena
from hisparse.cache.background import Background
from hisparse.cache.guard import Guard
from hisparse.cache.lines import Lines
from hisparse.cache.sizing import Sizing
from hisparse.cache.writeback import BUFFER_BYTES, WriteBack
from hisparse.errors import ConfigError, TransferError
from hisparse.kernels.rows.backend import RowKernels
from hisparse.kernels.rows.store import MAX_SLOTS
from hisparse.memory.carver import Carver
from hisparse.memory.device import allocate_device
from hisparse.memory.pinned import HostMemory
from hisparse.offload.buffers import Buffers
from hisparse.offload.host_pages import HostPages
from hisparse.offload.host_rows import HostRows
from hisparse.offload.request import Request
from hisparse.offload.rows import RowCache
from hisparse.offload.tables import Tables
from hisparse.transport.extents import Extents


class Pools:
    """The GPU side is one allocation of exactly the budget: the lines, then the arena."""

    def __init__(self, sizing: Sizing, device: torch.device, kernels: RowKernels) -> None:
        sizing.check_budget()
        geometry = self.geometry = sizing.geometry
        layout, arena_bytes = geometry.layout, sizing.arena_bytes
        smallest = min(geometry.block_bytes, geometry.page_bytes or geometry.block_bytes)
        for name, pages in (("gpu", arena_bytes // smallest), ("host", sizing.host_pages)):
            if pages * layout.page_tokens >= MAX_SLOTS:
                raise ConfigError(f"the {name} pool is too large: int32 slots cannot address its tokens")
        self.device, self.guard, self.background = device, Guard(), Background(device)
        self.memory = allocate_device(sizing.gpu_bytes, device)
        self.host = HostPages(sizing.host_pages)
        self.host_rows = HostRows(layout, HostMemory(sizing.host_pages * layout.host_page_bytes, device))
        carver = Carver(self.memory)
        self.lines = Lines(geometry, geometry.settings.max_requests, carver)
        self.tables = Tables(geometry)
        self.arena = Arena(sizing, carver.take(torch.uint8, arena_bytes), self.tables, kernels)
        self.block_rows = self.arena.blocks.units[:, : layout.block_offsets()[1]]  # Without their padding.
        area = self.arena.spill_area
        counters = self.lines.counters[: len(area.age)]
        buffers = Buffers(self.lines.tables, counters, area.staging, area.position_of, area.age, area.clock)
        self.rows = RowCache(geometry, buffers, self.host_rows, kernels)
        self.rows.bind(self.arena.pages.units, area.slot_of)
        if device.type == "cuda":
            self.rows.meter.warm()
        self.write_back = None if geometry.writes_through else WriteBack(device)

    def close(self) -> None:
        self.background.join()
        if self.write_back:
            self.write_back.close()
        self.host_rows.memory.close()

    def settle(self) -> None:
        """Call before handing out host pages: a write-back that timed out may still land in free ones."""
        if self.write_back:
            self.write_back.settle()

    def save_resident(self, request: Request, first_page: int = 0) -> None:
        """Gives the host what it lacks of a request's resident pages, from `first_page` on."""
        layout = self.geometry.layout
        first = max(first_page, request.saved_tokens // layout.page_tokens)
        end = min(request.resident, layout.pages(request.tokens))
        self.pages_to_host(
            self.tables.pages("resident", request.line, first, end), request.host_pages[first:end]
        )

    def ready_for_spill(self, request: Request, first_page: int) -> None:
        """The ledger's write-back. If it raises a TransferError, nothing has changed."""
        self.settle()  # Even with nothing to write: a late copy would undo the appends to come.
        try:
            self.save_resident(request, first_page)
        except torch.OutOfMemoryError as error:
            raise TransferError("the GPU has no memory left to pack a spill", "refused") from error

    def pages_to_host(self, resident_pages: np.ndarray, host_pages: np.ndarray) -> None:
        """Copies resident pages by the spill transport."""
        rows, host = self.rows, self.host_rows
        rows.meter.pages_out += len(host_pages)
        if self.write_back is None:
            return rows.copy_pages(rows.stores, resident_pages, host.stores, host_pages)
        page_bytes = self.geometry.layout.host_page_bytes
        at_once = max(BUFFER_BYTES // page_bytes, 1)
        for first in range(0, len(host_pages), at_once):
            sources, targets = resident_pages[first : first + at_once], host_pages[first : first + at_once]
            packed = torch.zeros(len(sources) * page_bytes, dtype=torch.uint8, device=self.device)
            rows.copy_pages(rows.stores, sources, host.stores_in(packed), np.arange(len(sources)))
            self.write_back.write(Extents.of(packed), host.extents(targets))
