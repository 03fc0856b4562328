"""The hot buffers' state, and what resolving a selection takes and returns."""

from typing import NamedTuple

from torch import Tensor

from hisparse.kernels.rows.batch import Segments
from hisparse.layout.layout import PAGE_ROWS
from hisparse.units import ceil_div

COUNTERS = ("resident", "hits", "misses")
_LIST_ENTRIES, _MANY_OWNERS = 512, 64
_SHORT_LIST_ENTRIES, _FEW_ENTRIES = 128, 2048


class PageTables(NamedTuple):
    """Contiguous int32 [lines, pages] each: where a request's pages lie, -1 for nowhere."""

    blocks: Tensor
    resident: Tensor
    host: Tensor
    hot: Tensor  # [lines, hot pages]: the device pages of the line's bank.
    borrowed: Tensor  # [lines, BORROWED_BANKS]: the lines whose banks it has too. Any -1 comes last.


class HotState(NamedTuple):
    """The hot buffers of one or more selection groups. All but `slot_of` are contiguous, or `cut` so."""

    slot_of: Tensor  # int32 [blocks, groups, PAGE_ROWS]: a cell for each row, as notes.py packs it
    position_of: Tensor  # int32 [groups, lines, hot rows of a bank]; -1 for a free slot
    age: Tensor  # int32 [groups, lines, hot rows]. Triton 3.6's assembler miscompiles paired 16-bit sums.
    clock: Tensor  # int32 [groups, lines]
    counters: Tensor  # int64 [groups, lines, COUNTERS]

    def cut(self, groups: slice, hot_rows: int) -> "HotState":
        """Some groups, which use only their first slots."""
        position_of, age = self.position_of[groups, :, :hot_rows], self.age[groups, :, :hot_rows]
        return HotState(self.slot_of[:, groups], position_of, age, self.clock[groups], self.counters[groups])


class Resolved(NamedTuple):
    """Device slots [groups, tokens, k], and the fetch that makes them valid, as `copy_rows` takes it."""

    slots: Tensor
    host_slots: Tensor  # [groups x requests, lists, entries in a list]
    hot_slots: Tensor
    counts: Tensor  # [groups x requests x lists]


class ResolveMode(NamedTuple):
    ratio: int  # Tokens per row. A selected row that its query cannot see yet counts as -1.
    queries: int  # The most tokens of any request. A bank must hold `queries` x k rows.
    decayed: bool  # Evict by decayed count, not LRU.
    reading: bool  # False finds slots for rows about to be written: nothing ages or is counted.
    page_rows: int = PAGE_ROWS  # Or fewer, which leaves cells of `slot_of` unused.


def allocate_resolved(selected: Tensor, segments: Segments, hot: HotState, mode: ResolveMode) -> Resolved:
    """A small batch needs several lists to fill the GPU, but queries must see each other's misses in one."""
    groups, entries = len(hot.age), mode.queries * selected.shape[1]
    owners, width = groups * len(segments.line), entries
    if mode.queries == 1 and owners < _MANY_OWNERS:
        width = min(entries, _SHORT_LIST_ENTRIES if owners * entries <= _FEW_ENTRIES else _LIST_ENTRIES)
    host_slots, hot_slots = (selected.new_empty((owners, ceil_div(entries, width), width)) for _ in range(2))
    lists = host_slots.numel() // width
    return Resolved(
        selected.new_empty((groups, *selected.shape)), host_slots, hot_slots, selected.new_empty(lists)
    )
