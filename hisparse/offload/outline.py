"""What a request's next snapshot shares with earlier ones, and what it must copy.

Another request may have computed the same text to other bits. A prefix takes those, so that the text is
stored once. A preemption or an export does not, since its request goes on from it.
"""

from typing import NamedTuple

import numpy as np

from hisparse.layout.layout import Layout
from hisparse.offload.request import BlockRun, Request, Snapshot
from hisparse.offload.runs import inherit, numbered


class Loan(NamedTuple):
    """A stored snapshot that holds so many leading pages of the request's text."""

    lender: Snapshot | None
    pages: int


class Outline(NamedTuple):
    rows: np.ndarray  # A host page for each page, or -1 for one that must be copied.
    runs: dict[int, BlockRun]  # By their first page.
    gaps: list[range]  # The pages whose blocks no run holds.
    foreign: set[int]  # What `Request.foreign` becomes, once the snapshot is made.


def outline(layout: Layout, request: Request, loan: Loan | None) -> Outline:
    """With a `loan` it is for a prefix."""
    request.snapshots = [s for s in request.snapshots if s.owner and s.tokens % layout.page_tokens == 0]
    base = request.snapshots[-1] if request.snapshots else None
    pages, saved = layout.pages(request.tokens), layout.pages(base.tokens) if base else 0
    held, rows = inherit(base, saved), np.full(pages * bool(layout.groups), -1)
    if request.offloaded:
        rows[:] = request.host_pages[:pages]
    elif base:
        rows[: len(base.rows)] = base.rows
    foreign = request.foreign
    if loan and (lent := inherit(*loan)).pages > saved:
        same = np.flatnonzero(lent.rows == rows[: lent.pages])  # Their blocks have one origin too.
        foreign = foreign | ({*range(lent.pages)} - {*same.tolist()})
        held = lent
    runs = dict(numbered(held.runs, pages))
    if loan:
        rows[: held.pages] = held.rows
    elif foreign:
        runs = {
            first: run for first, run in runs.items() if foreign.isdisjoint(range(first, first + run.blocks))
        }
        if layout.groups and not request.offloaded:
            rows[[*foreign]] = -1
    ends = [0, *(first + run.blocks for first, run in runs.items())]
    gaps = [range(end, first) for end, first in zip(ends, [*runs, pages], strict=True) if end < first]
    return Outline(rows, runs, gaps, foreign)


def add_to_history(request: Request, snapshot: Snapshot, foreign: set[int]) -> None:
    shorter = request.snapshots
    if shorter and not np.array_equal(shorter[-1].rows, snapshot.rows[: len(shorter[-1].rows)]):
        shorter = []
    for earlier in shorter:  # One array for all, or their lists would grow as the length squared.
        earlier.rows = snapshot.rows[: len(earlier.rows)]
    request.snapshots, request.foreign = [*shorter, snapshot], foreign
    # Its rows so far may now be another request's too.
    request.oldest_rollback = request.saved_tokens = request.tokens
