"""A trace as the series of accesses that hot buffers see.

Several layers are simulated at once, so their rows share one numbering: a *cell* is layer x rows + row.
"""

from typing import NamedTuple

import numpy as np

from hisparse.offload.settings import MAX_HOT_ROWS
from hisparse.traces.trace import Trace


class Access(NamedTuple):
    """A step's selection in every layer, or else one row that it appends to every layer."""

    step: int
    selects: bool
    cells: np.ndarray  # In order of layer.
    later_rows: int = 0  # Of an append: how many more its step appends.


class Series(NamedTuple):
    accesses: list[Access]
    layers: int
    rows: int  # Of each layer, at the end.
    steps: int

    @property
    def cells(self) -> int:
        return self.layers * self.rows


def series_of(trace: Trace) -> Series:
    """Each step appends its new rows, then selects."""
    (steps, layers, _), rows = trace.topk.shape, int(trace.rows[-1])
    first_cells = np.arange(layers) * rows
    accesses = []
    before = max(int(trace.rows[0]) - 1, 0)  # Of the rows that precede the trace, only the last is appended.
    for step, (selected, after) in enumerate(zip(trace.topk, trace.rows.tolist(), strict=True)):
        for row in range(before, after)[-MAX_HOT_ROWS:]:
            accesses.append(Access(step, False, first_cells + row, later_rows=after - 1 - row))
        accesses.append(Access(step, True, (first_cells[:, None] + selected)[selected >= 0]))
        before = after
    return Series(accesses, layers, rows, steps)
