"""Remembers conversations in the host pool, so that an idle one needs nothing of the engine's GPU pool.

Their rows are there already. A snapshot adds the history's blocks, and the windows at one page edge.
A text is named by the hashes of its whole pages, each of which covers all before it and any salt.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hisparse.offload.bookmarks import Bookmarks
from hisparse.offload.guest.orders import Orders, Stretch
from hisparse.offload.lane import BACKGROUND_BYTES
from hisparse.offload.ledger import Ledger
from hisparse.offload.prefixes import PrefixIndex
from hisparse.offload.request import BlockRun, Snapshot
from hisparse.offload.runs import SHORTEST_SHARED_RUN, inherit, numbered
from hisparse.units import ceil_div

INTERVAL = 32  # Pages between the lasting snapshots of a long text.

# Frees so many host pages, or evicts nothing and says no. It must not count on those of the second argument.
MakeRoom = Callable[[int, np.ndarray], bool]


class Blocks(NamedTuple):
    """A request's blocks up to a page edge."""

    history: Sequence[int]  # One for each page.
    windows: Sequence[int]  # What later tokens read besides. Empty if the engine has freed any of it.


@dataclass
class _Turn:
    passed: int  # The last edge that was due,
    saved: int = 0  # and that was saved.


@dataclass
class _Step:
    """What has been decided since the last orders."""

    restores: list[tuple[Stretch, bool]] = field(default_factory=list)  # And whether each is read at once.
    saves: list[tuple[Stretch, bool]] = field(default_factory=list)  # And whether each is early.
    begun: set[Hashable] = field(default_factory=set)
    freed: set[int] = field(default_factory=set)  # Host pages of snapshots, which the step may write.


class Conversations:
    """Edges count pages. `add_copies` ends a step's calls."""

    def __init__(
        self, ledger: Ledger, block_bytes: int, parts: int, make_room: MakeRoom, needs_windows: bool = True
    ) -> None:
        self.index = PrefixIndex(ledger, self._drop)
        self.resumes, self.background_bytes = 0, BACKGROUND_BYTES
        self._ledger, self._layout, self._make_room = ledger, ledger.geometry.layout, make_room
        self._window_bytes, self._history_bytes = block_bytes, block_bytes // parts
        self._needs_windows = needs_windows  # To resume.
        self._bookmarks = Bookmarks(self.index, self._layout.page_tokens, INTERVAL)
        self._turns: dict[Hashable, _Turn] = {}
        self._step = _Step()

    def belongs_in_background(self, pages: int) -> bool:
        """Whether a request that needs so many back should sit a step out, and not hold the others up."""
        return bool(self._ledger.requests) and pages * self._history_bytes > self.background_bytes

    def restore(self, snapshot: Snapshot, first_page: int, blocks: Blocks, runs_now: bool = True) -> None:
        """Fills `blocks` from that page on. The snapshot may have been evicted since the last step."""
        stretches = []
        for first, run in numbered(snapshot.runs, len(blocks.history)):
            if wanted := blocks.history[max(first, first_page) : first + run.blocks]:
                stretches.append(Stretch(wanted, True, run.pages, max(first_page - first, 0)))
        if blocks.windows:
            stretches.append(Stretch(blocks.windows, False, snapshot.state))
        self._step.restores += [(stretch, runs_now) for stretch in stretches]
        self.resumes += 1

    def begin(self, name: Hashable, hashes: list[bytes], tokens: int, start: int) -> None:
        """A request of so many tokens starts. `hashes` leave out its last one, which a repeat computes."""
        passed = min(start // self._layout.page_tokens, len(hashes)) - 1
        self._turns[name] = _Turn(max(passed, 0))
        self._bookmarks.begin(name, hashes, tokens, start)
        self._step.begun.add(name)

    def end(self, name: Hashable) -> None:
        self._turns.pop(name, None)
        self._bookmarks.end(name)

    def due(self, name: Hashable, pages: int) -> Sequence[int]:
        """The edges to `save`, now that so many of a request's pages are computed and hashed."""
        turn = self._turns.get(name)
        if not turn or pages <= turn.passed:
            return ()
        edges, turn.passed = range(turn.passed + 1, pages + 1), pages
        return [edge for edge in edges if self._bookmarks.wants(name, edge)]

    def save(self, name: Hashable, hashes: list[bytes], blocks: Blocks, early: bool = False) -> None:
        """`early` says that the edge lies before the request's tokens of this step.

        If the model's windows are missing, only imports and later snapshots use this snapshot.
        """
        turn, (base, known) = self._turns[name], self.index.lender(hashes)
        if self._bookmarks.shares(name, hashes) or (known == len(hashes) and not blocks.windows):
            return
        # The pool is so full that its own snapshots were evicted. It must not copy all again at each edge.
        if known < turn.saved - SHORTEST_SHARED_RUN:
            return
        if snapshot := self._snapshot(name, base, known, blocks, early):
            turn.saved = len(hashes)
            if blocks.windows or not self._needs_windows:
                self._bookmarks.add(name, hashes, snapshot)
            else:
                self.index.add(hashes, snapshot, lends_only=True)

    def add_copies(self, orders: Orders) -> None:
        """No two of them write the same bytes, since a GPU copies in no order."""
        step, self._step = self._step, _Step()
        for restore, is_read in step.restores:
            urgent = is_read or step.freed.intersection(restore.host_pages.tolist())
            (orders.restores if urgent else orders.background_restores).append(restore)
        taken: set[int] = set()
        for save, early in reversed(step.saves):  # A later one may have evicted it, and got its pages.
            if taken.isdisjoint(pages := save.host_pages.tolist()):
                (orders.early_saves if early else orders.late_saves).append(save)
                taken.update(pages)

    def forget_all(self) -> None:
        while self.index.evict():
            pass

    def _drop(self, snapshot: Snapshot) -> None:
        self._step.freed.update(self._ledger.host.free(snapshot.pages).tolist())

    def _snapshot(
        self, name: Hashable, base: Snapshot | None, known: int, blocks: Blocks, early: bool
    ) -> Snapshot | None:
        """Pages that are stored already are not stored again, even if the request computed its own."""
        host, pages = self._ledger.host, len(blocks.history)
        first, rows, runs = inherit(base, known)
        rows = np.concatenate([rows, self._ledger.requests[name].host_pages[first:pages]])
        sizes = [
            ceil_div(size, self._layout.host_page_bytes)
            for size in ((pages - first) * self._history_bytes, len(blocks.windows) * self._window_bytes)
        ]
        shared = host.share(np.concatenate([rows, *(run.pages for run in runs)]))
        if not self._make_room(sum(sizes), shared):
            host.free(shared)
            return None
        run, state = (host.allocate(size, rotated=False) for size in sizes)
        if first < pages:
            runs.append(BlockRun(pages - first, run))
            self._step.saves.append((Stretch(blocks.history[first:], True, run), early))
        if blocks.windows:  # A request may begin from windows that another writes in the same step.
            early &= name not in self._step.begun
            self._step.saves.append((Stretch(blocks.windows, False, state), early))
        return Snapshot(pages * self._layout.page_tokens, rows, runs, state, self)
