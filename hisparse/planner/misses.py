"""The miss curve: how often traces miss in hot buffers of each size, counted without moving a row.

1. `_split` cuts the traces into parts of a few layers, to bound memory.
2. `series_of` turns a part into its appends and selections.
3. A policy rates every access.
4. `misses_by_step` plays them against a hot buffer of each size.
5. The misses after the warm-up are pooled, and divided by the rows selected.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec import Struct

from hisparse.errors import TraceError
from hisparse.planner import policies
from hisparse.planner.accesses import Series, series_of
from hisparse.planner.simulation import misses_by_step
from hisparse.progress import Track, silent
from hisparse.traces.trace import Trace

MOST_STEPS = 8192  # Of a trace. Later ones are left out.
_MOST_CELLS = 1 << 24  # Rows or selections of the layers that are simulated together.
_Policy = Callable[[Series], policies.Worths]
_POLICIES = (policies.decayed, policies.lru, policies.belady)  # In the order of `MissRates`.


class MissRates(Struct, frozen=True):
    """Rows fetched over rows selected. Belady's policy knows the future, so none can beat it."""

    decayed: float
    lru: float
    belady: float


def miss_rates(
    traces: Sequence[Trace], top_k: int, sizes: Sequence[int], warmup: int | None, track: Track = silent
) -> list[MissRates]:
    """For hot buffers of each size. A trace with fewer columns than `top_k` gets smaller ones to match."""
    return [MissRates(*rates) for rates in _simulate(traces, top_k, sizes, warmup, _POLICIES, track)]


def own_miss_rates(
    traces: Sequence[Trace], top_k: int, sizes: Sequence[int], warmup: int | None, track: Track = silent
) -> dict[int, float]:
    """Under the default policy alone, by size."""
    rates = _simulate(traces, top_k, sizes, warmup, _POLICIES[:1], track)
    return {size: rate for size, (rate,) in zip(sizes, rates, strict=True)}


def _simulate(
    traces: Sequence[Trace],
    top_k: int,
    sizes: Sequence[int],
    warmup: int | None,
    chosen: Sequence[_Policy],
    track: Track,
) -> list[list[float]]:
    parts = [part for trace in traces for part in _split(trace, top_k)]
    selected = sum(_selected_rows(part, warmup) for part in parts)
    if not selected:
        raise TraceError("the trace selects no row after its warm-up")
    runs = itertools.chain.from_iterable(_count_misses(part, top_k, sizes, warmup, chosen) for part in parts)
    shape = len(parts), len(chosen), len(sizes)
    counts = [next(runs) for _ in track(range(math.prod(shape)), "Simulating hot buffers")]
    by_size = np.reshape(counts, shape).sum(axis=0).T
    return (by_size / selected).tolist()


def _split(trace: Trace, top_k: int) -> Iterator[Trace]:
    topk, rows = trace.topk[:MOST_STEPS, :, :top_k], trace.rows[:MOST_STEPS]
    layers = max(_MOST_CELLS // max(int(rows[-1]), topk[:, 0].size), 1)
    for first in range(0, topk.shape[1], layers):
        yield Trace(topk[:, first : first + layers], rows)


def _selected_rows(part: Trace, warmup: int | None) -> int:
    return int((part.topk[part.warmup(warmup) :] >= 0).sum())


def _count_misses(
    part: Trace, top_k: int, sizes: Sequence[int], warmup: int | None, chosen: Sequence[_Policy]
) -> Iterator[int]:
    """A count for each policy and size. They come one at a time, so that progress can be shown."""
    series, k = series_of(part), part.topk.shape[2]
    for policy in chosen:
        worths = policy(series)
        for size in sizes:
            hot_rows = max(size * k // top_k, k + 1)  # The cache always has room for a step's new row.
            yield int(misses_by_step(series, worths, hot_rows)[part.warmup(warmup) :].sum())
