"""A worker's record of where each running request's rows, hot buffers and slot tables lie."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hisparse.kernels.rows.resolve import PageTables
from hisparse.memory.device import upload
from hisparse_vllm.plan import Plan


class Growth(NamedTuple):
    """What the scheduler has given a request since the workers last heard of it."""

    host_pages: list[int]
    extra_blocks: list[int]


@dataclass
class Line:
    number: int
    host_pages: list[int] = field(default_factory=list)
    spare_pages: list[int] = field(default_factory=list)
    table_page: int = -1


class Tables:
    """The tables are one tensor, so a step's changes are one write. No page is ever resident."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        geometry, self._plan = plan.geometry, plan
        lines, layers = geometry.settings.max_requests, len(plan.layers)
        sizes = [lines * geometry.table_pages] * 3 + [layers * lines * geometry.hot_pages]
        self.storage = torch.full((sum(sizes),), -1, dtype=torch.int32, device=device)
        *by_page, hot = self.storage.split(sizes)
        blocks, resident, self.host = (table.view(lines, -1) for table in by_page)
        self.by_layer = [PageTables(blocks, resident, self.host, own) for own in hot.view(layers, lines, -1)]
        self.lines: dict[str, Line] = {}
        self._free = list(range(lines))[::-1]

    def update(self, gone: Iterable[str], grown: Mapping[str, Growth], pages_per_block: int) -> list[int]:
        """Returns the lines that have a new owner."""
        self._free += [self.lines.pop(request).number for request in gone if request in self.lines]
        taken, cells = [], []
        for request, growth in grown.items():
            if request not in self.lines:
                taken.append(self._free.pop())
                self.lines[request] = Line(taken[-1])
            line = self.lines[request]
            line.spare_pages += [
                block * pages_per_block + page
                for block in growth.extra_blocks
                for page in range(pages_per_block)
            ]
            cells += self._extend(line, growth.host_pages)
        if cells:
            places, values = upload(np.array(cells).T.copy(), self.storage.device)
            self.storage[places] = values.int()
        return taken

    def _extend(self, line: Line, host_pages: list[int]) -> list[tuple[int, int]]:
        """Uses spare pages as `Plan.extra_blocks` counted them. Returns cells of `storage`: place, value."""
        per_page, hot_pages = self._plan.tables_per_page, self._plan.geometry.hot_pages
        host, blocks = _start(self.host, line), _start(self.by_layer[0].blocks, line)
        cells = []
        for index, page in enumerate(host_pages, len(line.host_pages)):
            if index % per_page == 0:
                line.table_page = line.spare_pages.pop()
            cells += [(host + index, page), (blocks + index, line.table_page * per_page + index % per_page)]
            if index < hot_pages:
                cells += [(_start(own.hot, line) + index, line.spare_pages.pop()) for own in self.by_layer]
        line.host_pages += host_pages
        return cells


def _start(table: Tensor, line: Line) -> int:
    return int(table.storage_offset()) + line.number * table.shape[1]
