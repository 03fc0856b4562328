"""The page tables: kept on the CPU, and mirrored to the device before a step."""

from typing import Literal

import numpy as np
from torch import Tensor

from hisparse.kernels.rows.resolve import PageTables
from hisparse.memory.device import upload
from hisparse.offload.geometry import Geometry

TableName = Literal["blocks", "resident", "host", "hot"]


class Tables:
    """All tables lie in one array, so one number, a *cell*, names any entry of any of them."""

    def __init__(self, geometry: Geometry, storage: Tensor) -> None:
        lines = geometry.settings.max_requests
        self._storage = storage.fill_(-1)
        self._changed: list[np.ndarray] = []
        self.values = np.full(len(storage), -1, dtype=np.int32)
        self._places: dict[str, tuple[int, int]] = {}
        views, start = {}, 0
        for name in PageTables._fields:
            width = geometry.hot_pages if name == "hot" else geometry.table_pages
            self._places[name] = (start, width)
            views[name] = storage[start : start + lines * width].view(lines, width)
            start += lines * width
        self.on_device = PageTables(**views)

    def cells(self, table: TableName, line: int | np.ndarray, pages: np.ndarray) -> np.ndarray:
        start, width = self._places[table]
        return start + np.asarray(line, dtype=np.int64) * width + pages

    def pages(self, table: TableName, line: int, first: int, end: int) -> np.ndarray:
        return self.values[self.cells(table, line, np.arange(first, end))].astype(np.int64)

    def slots(self, table: TableName, line: int | np.ndarray, index: np.ndarray, per_page: int) -> np.ndarray:
        """Translates tokens or rows, with `per_page` of them to a page; -1 where either is -1."""
        page = self.values[self.cells(table, line, np.maximum(index, 0) // per_page)]
        return np.where((index >= 0) & (page >= 0), page * per_page + index % per_page, -1).astype(np.int32)

    def set(self, cells: np.ndarray, values: np.ndarray | int) -> None:
        if len(cells):
            self.values[cells] = values
            self._changed.append(cells)
        # A caller may admit and release for ever without a step.
        if len(self._changed) > 4096:
            self.flush()

    def flush(self) -> None:
        if self._changed:
            cells = np.concatenate(self._changed)
            device = self._storage.device
            self._storage[upload(cells, device)] = upload(self.values[cells], device)
            self._changed.clear()
