"""The page tables, as the ledger keeps them. A `Placement` carries their changes to the device."""

from typing import Literal, get_args

import numpy as np

from hisparse.layout.layout import BORROWED_BANKS
from hisparse.offload.geometry import Geometry

TableName = Literal["blocks", "resident", "host", "hot", "borrowed"]


def table_shapes(geometry: Geometry) -> dict[TableName, tuple[int, int]]:
    """Each table's lines and pages, in the order in which they are stored."""
    lines, widths = geometry.settings.max_requests, {"hot": geometry.hot_pages, "borrowed": BORROWED_BANKS}
    return {name: (lines, widths.get(name, geometry.table_pages)) for name in get_args(TableName)}


class Tables:
    """All tables lie in one array, so one number, a *cell*, names any entry of any of them."""

    def __init__(self, geometry: Geometry) -> None:
        self._places: dict[TableName, tuple[int, int]] = {}
        size = 0
        for name, (lines, width) in table_shapes(geometry).items():
            self._places[name] = (size, width)
            size += lines * width
        self.values = np.full(size, -1, dtype=np.int32)
        self._changed: list[np.ndarray] = []

    def cells(self, table: TableName, line: int, first: int, end: int) -> np.ndarray:
        start, width = self._places[table]
        return np.arange(start + line * width + first, start + line * width + end)

    def pages(self, table: TableName, line: int, first: int, end: int) -> np.ndarray:
        return self.values[self.cells(table, line, first, end)].astype(np.int64)

    def slots(self, table: TableName, line: int | np.ndarray, index: np.ndarray, per_page: int) -> np.ndarray:
        """Translates tokens or rows, with `per_page` of them to a page; -1 where either is -1."""
        start, width = self._places[table]
        page = self.values[
            start + np.asarray(line, dtype=np.int64) * width + np.maximum(index, 0) // per_page
        ]
        return np.where((index >= 0) & (page >= 0), page * per_page + index % per_page, -1).astype(np.int32)

    def set(self, cells: np.ndarray, values: np.ndarray | int) -> None:
        if len(cells):
            self.values[cells] = values
            self._changed.append(cells)

    def take_changes(self) -> np.ndarray:
        """The cells that have been set since the last call."""
        changed, self._changed = self._changed, []
        return np.concatenate(changed) if changed else np.empty(0, dtype=np.int64)
