"""Counts the misses of a trace in a hot buffer, without moving a row.

Every policy gives a row a *worth* when it is selected or appended, and evicts the rows of least worth.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct

from hisparse.errors import TraceError
from hisparse.kernels.rows.eviction import decayed_credit
from hisparse.offload.settings import MAX_HOT_ROWS
from hisparse.progress import Track, silent
from hisparse.traces.trace import Trace

MOST_STEPS = 8192  # Of a trace. Later ones are left out.
_MOST_CELLS = 1 << 24  # Rows or selections of the layers that are simulated together.
_FREE, _IN_USE = -(1 << 30), 1 << 30


class MissRates(Struct, frozen=True):
    """Rows fetched over rows selected. Belady's policy knows the future, so none can beat it."""

    decayed: float
    lru: float
    belady: float


class _Access(NamedTuple):
    """One new row, or a step's selection, in some layers."""

    step: int
    selects: bool
    cells: np.ndarray  # layer x rows + row, in order of layer


class _Layers:
    """Some layers of a trace, as one series of accesses."""

    def __init__(self, topk: np.ndarray, rows: np.ndarray) -> None:
        self.count, self.rows, self.rows_at = topk.shape[1], int(rows[-1]), rows
        first = np.arange(self.count)[:, None] * self.rows
        self.accesses = []
        # Of the rows that precede the trace, only the last counts as appended.
        for step, before in enumerate([max(rows[0] - 1, 0), *rows[:-1]]):
            new_rows = range(before, rows[step])[-MAX_HOT_ROWS:]
            self.accesses += [_Access(step, False, first[:, 0] + row) for row in new_rows]
            self.accesses.append(_Access(step, True, (first + topk[step])[topk[step] >= 0]))


def miss_rates(
    traces: Sequence[Trace], top_k: int, sizes: Sequence[int], warmup: int | None, track: Track = silent
) -> list[MissRates]:
    """For hot buffers of each size. A trace with fewer columns than `top_k` gets smaller ones to match."""
    parts = [part for trace in traces for part in _split(trace, top_k)]
    selected = sum(int((part.topk[part.warmup(warmup) :] >= 0).sum()) for part in parts)
    if not selected:
        raise TraceError("the trace selects no row after its warm-up")
    misses = np.zeros((len(sizes), len(_POLICIES)))
    runs = list(np.ndindex(len(parts), len(_POLICIES), len(sizes)))
    for number in track(range(len(runs)), "Simulating hot buffers"):
        index, policy, size = runs[number]
        part, (worths_of, hit_bonus) = parts[index], _POLICIES[policy]
        if policy == size == 0:
            layers = _Layers(part.topk, part.rows)
        if size == 0:
            worths = worths_of(layers)
        k = part.topk.shape[2]
        hot_rows = max(sizes[size] * k // top_k, k + 1)  # The cache always has room for a step's new row.
        misses[size, policy] += _simulate(layers, worths, hit_bonus, hot_rows)[part.warmup(warmup) :].sum()
    return [MissRates(*rates) for rates in (misses / selected).tolist()]


def _split(trace: Trace, top_k: int) -> Iterator[Trace]:
    topk, rows = trace.topk[:MOST_STEPS, :, :top_k], trace.rows[:MOST_STEPS]
    layers = max(_MOST_CELLS // max(int(rows[-1]), topk[:, 0].size), 1)
    for first in range(0, topk.shape[1], layers):
        yield Trace(topk[:, first : first + layers], rows)


def _decayed(layers: _Layers) -> list[np.ndarray]:
    """The kernel's stamps, by a clock that gains 2 with each selection."""
    credits = decayed_credit(torch.arange(1 << 16), torch.tensor(0)).numpy()
    stamps, worths, clock = np.zeros(layers.count * layers.rows, np.int32), [], 0
    for _, selects, cells in layers.accesses:
        stamps[cells] = clock + credits[stamps[cells] - clock & 0xFFFF]
        worths.append(stamps[cells] - (0 if selects else 2))
        clock += 2 * (selects and len(cells) > 0)
    return worths


def _lru(layers: _Layers) -> list[np.ndarray]:
    return [np.broadcast_to(2 * (step + selects), cells.shape) for step, selects, cells in layers.accesses]


def _belady(layers: _Layers) -> list[np.ndarray]:
    """The sooner a row is selected again, the more it is worth."""
    next_step, worths = np.full(layers.count * layers.rows, len(layers.accesses), np.int32), []
    for step, selects, cells in reversed(layers.accesses):
        worths.append(-next_step[cells])
        if selects:
            next_step[cells] = step
    return worths[::-1]


# In the order of `MissRates`: the worths of each access, and what a hit adds to them.
_POLICIES: list[tuple[Callable[[_Layers], list[np.ndarray]], int]] = [(_decayed, 0), (_lru, 1), (_belady, 0)]


def _simulate(layers: _Layers, worths: list[np.ndarray], hit_bonus: int, hot_rows: int) -> np.ndarray:
    """The misses of each step. As in the kernel, of equally worthy slots the lowest goes first."""
    nowhere, each = layers.count * layers.rows, np.arange(layers.count)
    slot_of, cell_of = np.full(nowhere + 1, -1, np.int32), np.full(layers.count * hot_rows, nowhere)
    slots = np.arange(len(cell_of))
    order = _FREE * len(slots) + slots  # Worth, then slot.
    by_layer, misses = order.reshape(layers.count, hot_rows), np.zeros(layers.accesses[-1].step + 1, int)
    newest = slots[:0]
    for (step, selects, cells), worth in zip(layers.accesses, worths, strict=True):
        if not selects and cells[0] < layers.rows_at[step] - hot_rows:
            continue  # Of more new rows than fit, only the last enter.
        slot = slot_of[cells]
        hit = slot >= 0
        missed = cells[~hit]
        # A selection evicts neither its own hits nor the row that its step is writing.
        kept = np.concatenate([slot[hit], newest]) if selects else slot[hit]
        before, order[kept] = order[kept], _IN_USE * len(slots)
        if len(missed):
            wanted = np.bincount(missed // layers.rows, minlength=layers.count)
            least = np.sort(np.partition(by_layer, wanted.max() - 1)[:, : wanted.max()])
            last = np.where(wanted > 0, least[each, wanted - 1], _FREE * len(slots) - 1)
            victims = np.flatnonzero(by_layer <= last[:, None])
            slot_of[cell_of[victims]] = -1
            slot[~hit] = slot_of[missed] = victims
            cell_of[victims] = missed
        order[kept] = before
        order[slot] = (worth + hit * hit_bonus) * len(slots) + slot
        newest = slots[:0] if selects else slot
        misses[step] += len(missed) * selects
    return misses
