"""A snapshot's blocks lie end to end in host pages, in runs that later snapshots share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hisparse.offload.request import BlockRun, Snapshot

SHORTEST_SHARED_RUN = 8  # A shorter run wastes much of its last host page, so the next snapshot redoes it.


class Inherited(NamedTuple):
    """The start of a text, which is stored already."""

    pages: int
    rows: np.ndarray
    runs: list[BlockRun]


def inherit(base: Snapshot | None, known: int) -> Inherited:
    """What a new snapshot takes over from one with which it has the first `known` pages in common."""
    if not base:
        return Inherited(0, np.empty(0, dtype=np.int64), [])
    runs = leading(base.runs, known)
    if runs and runs[-1].blocks < SHORTEST_SHARED_RUN:
        runs.pop()
    pages = sum(run.blocks for run in runs)
    return Inherited(pages, base.rows[:pages], runs)


def leading(runs: Sequence[BlockRun], end: int) -> list[BlockRun]:
    """Those that hold the blocks before `end`. The last counts no later block, but keeps all its pages."""
    return [run._replace(blocks=min(run.blocks, end - first)) for first, run in numbered(runs, end)]


def numbered(runs: Sequence[BlockRun], end: int) -> Iterator[tuple[int, BlockRun]]:
    """Those that begin before block `end`, each with the number of its first block."""
    first = 0
    for run in runs:
        if first >= end:
            return
        yield first, run
        first += run.blocks
