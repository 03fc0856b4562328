"""A snapshot's blocks lie end to end in host pages, in runs that later snapshots share."""

from collections.abc import Iterator, Sequence

from hisparse.offload.request import BlockRun

SHORTEST_SHARED_RUN = 8  # A shorter run wastes much of its last host page, so the next snapshot redoes it.


def shared_runs(runs: Sequence[BlockRun], blocks: int) -> list[BlockRun]:
    """What a new snapshot takes over from one with which it has the first `blocks` in common."""
    shared = [run._replace(blocks=min(run.blocks, blocks - first)) for first, run in numbered(runs, blocks)]
    return shared[:-1] if shared and shared[-1].blocks < SHORTEST_SHARED_RUN else shared


def numbered(runs: Sequence[BlockRun], end: int) -> Iterator[tuple[int, BlockRun]]:
    """Those that begin before block `end`, each with the number of its first block."""
    first = 0
    for run in runs:
        if first >= end:
            return
        yield first, run
        first += run.blocks
