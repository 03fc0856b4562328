"""The ledger's records of requests, live and saved."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


def _nothing() -> np.ndarray:
    return np.empty(0, dtype=np.int64)


class BlockRun(NamedTuple):
    blocks: int
    pages: np.ndarray  # The host pages that hold them. Their bytes interleave, so none can be left out.


@dataclass(eq=False)
class Snapshot:
    """All that is needed to continue from a request's first `tokens` tokens, in host memory.

    It holds a reference to each of its host pages, so snapshots can share pages and go in any order.
    """

    tokens: int
    rows: np.ndarray  # A host page for each page of the request.
    runs: list[BlockRun]
    state: np.ndarray  # The host pages that hold its windows and the tokens of its open groups.
    owner: object | None  # None once dropped.
    sources: np.ndarray = field(default_factory=_nothing)  # Its request's.

    @property
    def pages(self) -> np.ndarray:
        return np.concatenate([self.rows, *(run.pages for run in self.runs), self.state])


@dataclass(eq=False)
class Request:
    line: int
    max_tokens: int
    pages: int
    offloaded: bool  # It has host pages. Otherwise it stays resident.
    host_pages: np.ndarray = field(default_factory=_nothing)
    # Under the self-check, the names of the host pages that its history came from, if only as copies.
    sources: np.ndarray = field(default_factory=_nothing)
    resident: int = 0
    # By resident page: whether it came with its rows, which an earlier request had left there.
    reclaimed: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=bool))
    has_hot_buffer: bool = False
    borrowed: list[int] = field(default_factory=list)  # The free lines whose banks enlarge it.
    suspect: bool = False  # It has read a wrong row, or the host pages of a request that has.
    tokens: int = 0
    oldest_rollback: int = 0
    saved_tokens: int = 0  # Those of its last snapshot, whose rows are certainly on the host.
    snapshots: list[Snapshot] = field(default_factory=list)  # Of its history, shortest first.
    foreign: set[int] = field(default_factory=set)  # The pages for which they may hold another's bytes.
