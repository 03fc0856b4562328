"""Plays a series of accesses against hot buffers that hold only row numbers."""

import numpy as np

from hisparse.planner.accesses import Series
from hisparse.planner.policies import Worths

_FREE, _PROTECTED = -(1 << 30), 1 << 30  # Worths below and above any row's.
_NO_SLOTS = np.empty(0, int)


def misses_by_step(series: Series, worths: Worths, hot_rows: int) -> np.ndarray:
    buffers, misses = _HotBuffers(series, hot_rows), np.zeros(series.steps, int)
    being_written = _NO_SLOTS  # A selection does not evict the last row that its step appends.
    for access, worth in zip(series.accesses, worths.by_access, strict=True):
        if access.later_rows >= hot_rows:
            continue  # Of more new rows than fit, only the last enter.
        slots = buffers.find(access.cells)
        hit = slots >= 0
        missed = access.cells[~hit]
        if len(missed):
            protected = np.concatenate([slots[hit], being_written]) if access.selects else slots[hit]
            slots[~hit] = buffers.insert(missed, protected)
        buffers.set_worth(slots, worth + hit * worths.hit_bonus)
        if access.selects:
            misses[access.step] = len(missed)
        being_written = _NO_SLOTS if access.selects else slots
    return misses


class _HotBuffers:
    """One for each layer, with their slots numbered through.

    A slot's *rank* orders it by worth and then by number: as in the kernel, the lowest of equals goes first.
    """

    def __init__(self, series: Series, hot_rows: int) -> None:
        self._layers, self._rows, slots = series.layers, series.rows, series.layers * hot_rows
        spare_cell = series.cells  # What free slots hold, so that filling one is no special case.
        self._slot_of = np.full(series.cells + 1, -1, np.int32)
        self._cell_of = np.full(slots, spare_cell)
        self._ranks = np.empty(slots, np.int64)
        self.set_worth(np.arange(slots), _FREE)

    def find(self, cells: np.ndarray) -> np.ndarray:
        """The slot of each cell, or -1."""
        return self._slot_of[cells]

    def set_worth(self, slots: np.ndarray, worth: np.ndarray | int) -> None:
        self._ranks[slots] = np.int64(len(self._ranks)) * worth + slots

    def insert(self, cells: np.ndarray, protected: np.ndarray) -> np.ndarray:
        """Puts the cells in place of the least worthy, outside the `protected` slots. Returns their slots."""
        ranks = self._ranks[protected]
        self.set_worth(protected, _PROTECTED)
        victims = self._lowest(np.bincount(cells // self._rows, minlength=self._layers))
        self._ranks[protected] = ranks
        self._slot_of[self._cell_of[victims]] = -1
        self._slot_of[cells], self._cell_of[victims] = victims, cells
        return victims

    def _lowest(self, wanted: np.ndarray) -> np.ndarray:
        """The `wanted[layer]` slots of lowest rank in each layer, in order of slot."""
        ranks, most = self._ranks.reshape(self._layers, -1), wanted.max()
        candidates = np.sort(np.partition(ranks, most - 1)[:, :most])
        highest_taken = candidates[np.arange(self._layers), wanted - 1]
        highest_taken[wanted == 0] = np.iinfo(np.int64).min
        return np.flatnonzero(ranks <= highest_taken[:, None])
