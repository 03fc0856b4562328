"""Resolves selected rows to device slots, and evicts hot rows to make room for the misses.

There is no hash table. A row is hot if `position_of[slot_of[row]] == row`, so an eviction invalidates
nothing and `slot_of` may hold garbage. banks.py says in which line's `position_of` a slot lies.

One kernel finds the hits and lists the misses, with a program for each *list* of a request's entries. A
second, with a program for each request, evicts; the fetch can begin to read while it runs.

An *entry* is one of the `queries` x k places of a request's selection. Each of these masks lies within the
one before it:

- in_batch: its query is one of the request's tokens.
- valid: it names a row that its query can see.
- spilled: that row's page is not resident.
- missed: nor is the row hot. The other spilled entries are hits.
- fetched: of the entries that miss the same row, it is the one that fetches it.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.banks import bank_line, evicting_bank
from hisparse.kernels.rows.batch import Segments
from hisparse.kernels.rows.chain import await_previous, chaining, load_early
from hisparse.kernels.rows.eviction import CREDIT_SHIFT, SELECTED_AGE, STEP_AGE, list_victims, load_credit
from hisparse.kernels.rows.hot import COUNTERS, HotState, PageTables, Resolved, ResolveMode, allocate_resolved
from hisparse.kernels.rows.notes import (
    cell_slot,
    cell_stamp,
    miss_note,
    pack_cell,
    pack_miss,
    tally,
    unpack_miss,
    wrap_clock,
)
from hisparse.kernels.rows.paging import load_slots
from hisparse.kernels.rows.resolve_twin import resolve_torch
from hisparse.layout.layout import PAGE_ROWS
from hisparse.units import ceil_div, next_power_of_two

__all__ = ["COUNTERS", "HotState", "PageTables", "ResolveMode", "Resolved", "resolve_torch", "resolve_triton"]

_SELECTED_AGE, _STEP_AGE, _PAGE = tl.constexpr(SELECTED_AGE), tl.constexpr(STEP_AGE), tl.constexpr(PAGE_ROWS)
_CREDIT_SHIFT = tl.constexpr(CREDIT_SHIFT)
_COUNTERS, _COUNTER_BLOCK = tl.constexpr(len(COUNTERS)), tl.constexpr(next_power_of_two(len(COUNTERS)))
_RESIDENT, _HITS = tl.constexpr(COUNTERS.index("resident")), tl.constexpr(COUNTERS.index("hits"))
_WARP_THREADS, _MOST_WARPS = 32, 16
_FEWEST_EVICTING_WARPS, _HOT_ROWS_OF_A_WARP = 4, 128


class _Sizes(NamedTuple):
    k: int
    hot_rows: int  # Of a bank.
    hot_stride: int  # From one bank's slots to the next one's.
    page_rows: int
    lists: int  # Of a request.
    width: int  # Entries in a list.
    list_block: int
    entry_block: int
    hot_block: int


class _Scratch(NamedTuple):
    spilled: Tensor  # Like `counts`: the entries that are not resident.
    victims: Tensor  # Like `hot_slots`, but with each request's victims in one run.


@triton.jit
def _first_token(segments: Segments, request: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """The segments may be a part of a batch, so tokens count from their first."""
    if QUERIES > 1:
        request = load_early(segments.first_token + request) - load_early(segments.first_token)
    return request.to(tl.int64)


@triton.jit
def _cells(
    blocks: tl.tensor,
    hot: HotState,
    row: tl.tensor,
    mask: tl.tensor,
    group: tl.tensor,
    slot_of_stride: int,
    sizes: _Sizes,
) -> tl.tensor:
    """Pointers into `slot_of`."""
    block = load_early(blocks + row // sizes.page_rows, mask).to(tl.int64)
    return hot.slot_of + block * slot_of_stride + group * _PAGE + row % sizes.page_rows


@triton.jit
def _lanes(COUNT: tl.constexpr) -> tl.tensor:
    """Most accesses are scattered. Without vectors, all share one layout and none is converted."""
    return tl.max_contiguous(tl.arange(0, COUNT), 1)


@triton.jit
def _visible_rows(start: tl.tensor, entry: tl.tensor, mode: ResolveMode, sizes: _Sizes) -> tl.tensor:
    """How many rows each entry's query can see, if the request's first query is at `start`."""
    return (start + entry // sizes.k + 1) // mode.ratio


@triton.jit
def _device_slots(
    tables: PageTables, line: tl.tensor, place: tl.tensor, mask: tl.tensor, sizes: _Sizes
) -> tl.tensor:
    """Where the places of a line's bank lie on the device."""
    pages = tables.hot + line * tl.cdiv(sizes.hot_rows, sizes.page_rows)
    return load_slots(pages, place, mask, sizes.page_rows)


@triton.jit
def _selected_age(credit: tl.tensor) -> tl.tensor:
    return -(credit >> _CREDIT_SHIFT) + _SELECTED_AGE


@triton.jit
def _real_tokens(segments: Segments, requests: tl.tensor) -> tl.tensor:
    """The batch's tokens before its padding."""
    last = requests - 1
    end = tl.load(segments.first_token + last) + tl.load(segments.tokens + last)
    return end - tl.load(segments.first_token)


@triton.jit
def _find_hits(
    tables: PageTables,
    hot: HotState,
    line: tl.tensor,
    first_buffer: tl.tensor,
    row: tl.tensor,
    hot_slot: tl.tensor,
    spilled: tl.tensor,
    sizes: _Sizes,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which rows really are in the `hot_slot` that their cells name, their device slots, and their ages."""
    holder, place = bank_line(tables.borrowed, line, hot_slot // sizes.hot_rows), hot_slot % sizes.hot_rows
    possible, index = spilled & (holder >= 0), (first_buffer + holder) * sizes.hot_stride + place
    hit = possible & (tl.load(hot.position_of + index, possible, -1) == row)
    # Masked by `possible` and not by `hit`, this load need not wait for the one above.
    return hit, _device_slots(tables, holder, place, possible, sizes), hot.age + index


@triton.jit
def _choose_fetchers(
    cell: tl.tensor, entry: tl.tensor, missed: tl.tensor, mode: ResolveMode, sizes: _Sizes
) -> tl.tensor:
    """Of the entries that miss the same row, the last query's fetches it. Each signs its cell in turn."""
    fetched = missed
    if mode.queries > 1:
        for query in tl.static_range(mode.queries):
            tl.debug_barrier()
            tl.store(cell, entry, missed & (entry // sizes.k == query))
        tl.debug_barrier()
        fetched = missed & (tl.load(cell, missed, -1) == entry)
    return fetched


@triton.jit
def _count_reads(
    hot: HotState, buffer: tl.tensor, reads: tl.tensor, spills: tl.tensor, misses: tl.tensor
) -> None:
    kind = tl.arange(0, _COUNTER_BLOCK)
    counts = tl.where(kind == _RESIDENT, reads - spills, tl.where(kind == _HITS, spills - misses, misses))
    counters = hot.counters + buffer * _COUNTERS + kind
    tl.atomic_add(counters, counts, (kind < _COUNTERS) & (counts > 0), sem="relaxed")


@triton.jit(do_not_specialize=["lines", "tokens"])
def _classify_kernel(
    selected: tl.tensor,
    segments: Segments,
    tables: PageTables,
    hot: HotState,
    out: Resolved,
    scratch: _Scratch,
    lines: int,
    tokens: int,
    table_pages: int,
    slot_of_stride: int,
    mode: ResolveMode,
    sizes: _Sizes,
    CHAINED: tl.constexpr,
) -> None:
    """Gives each entry of one list its slot, or else a miss note, and lists the host slots to fetch."""
    await_previous(CHAINED)
    request, group = tl.program_id(0) // sizes.lists, tl.program_id(1).to(tl.int64)
    line, start = tl.load(segments.line + request).to(tl.int64), tl.load(segments.start + request)
    first_token = _first_token(segments, request, mode.queries)
    real_tokens = _real_tokens(segments, tl.num_programs(0) // sizes.lists)

    # Read this list's part of the selection.
    lane = _lanes(sizes.list_block)
    entry = tl.program_id(0) % sizes.lists * sizes.width + lane
    own = (lane < sizes.width) & (entry < mode.queries * sizes.k)
    in_bounds = own & (first_token + entry // sizes.k < tokens)
    row = tl.load(selected + first_token * sizes.k + entry, in_bounds, -1)
    in_batch = own & (entry < tl.load(segments.tokens + request) * sizes.k)
    valid = in_batch & (row >= 0) & (row < _visible_rows(start, entry, mode, sizes))

    # Look each row up. These three loads do not depend on each other, so their latencies overlap.
    resident_slot = load_slots(tables.resident + line * table_pages, row, valid, sizes.page_rows)
    host_slot = load_slots(tables.host + line * table_pages, row, valid, sizes.page_rows)
    cell = _cells(tables.blocks + line * table_pages, hot, row, valid, group, slot_of_stride, sizes)

    # Sort the spilled rows into hits and misses.
    buffer = group * lines + line
    clock, spilled = tl.load(hot.clock + buffer), valid & (resident_slot < 0)
    noted = tl.load(cell, spilled, 0)
    hot_slot = cell_slot(noted)
    at_risk = hot_slot // sizes.hot_rows == evicting_bank(tables.borrowed, line, clock)
    hit, hit_slot, ages = _find_hits(tables, hot, line, group * lines, row, hot_slot, spilled, sizes)
    credit = load_credit(cell_stamp(noted), clock) if mode.decayed else hit.to(tl.int32) << _CREDIT_SHIFT
    missed = spilled & ~hit
    fetched = _choose_fetchers(cell, entry, missed, mode, sizes)

    # Renew the hits. An inverted age tells the evicting kernel to spare a slot of its bank.
    tl.store(ages, tl.where(at_risk, ~_selected_age(credit), _selected_age(credit)), hit)
    tl.store(cell, pack_cell(clock + credit, hot_slot), hit)

    # List the fetches, and write the slots.
    rank = tl.cumsum(fetched.to(tl.int32), 0) - 1
    this_list = group * tl.num_programs(0) + tl.program_id(0)
    tl.store(out.host_slots + this_list * sizes.width + rank, host_slot, fetched)
    slot = tl.where(missed, pack_miss(fetched, rank, credit), tl.where(hit, hit_slot, resident_slot))
    tl.store(out.slots + (group * tokens + first_token) * sizes.k + entry, slot, in_batch)
    # Padding tokens belong to no request, so each program clears its share of them.
    padding = (real_tokens + request * mode.queries) * sizes.k + entry
    tl.store(out.slots + group * tokens * sizes.k + padding, -1, own & (padding < tokens * sizes.k))

    reads, spills, misses = tally(valid, spilled, fetched)
    tl.store(out.counts + this_list, misses)
    tl.store(scratch.spilled + this_list, spills)
    if mode.reading:
        _count_reads(hot, buffer, reads, spills, misses)


@triton.jit
def _sum_lists(
    out: Resolved, scratch: _Scratch, first_list: tl.tensor, entry: tl.tensor, sizes: _Sizes
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A request's spilled entries and its fetches, and for each entry the fetches of earlier lists."""
    spills, misses, earlier = 0, 0, tl.zeros_like(entry)
    for index in tl.static_range(sizes.lists):
        earlier = tl.where(entry >= index * sizes.width, misses, earlier)
        spills += tl.load(scratch.spilled + first_list + index)
        misses += tl.load(out.counts + first_list + index)
    return spills, misses, earlier


@triton.jit(do_not_specialize=["lines", "tokens"])
def _evict_kernel(
    selected: tl.tensor,
    segments: Segments,
    tables: PageTables,
    hot: HotState,
    out: Resolved,
    scratch: _Scratch,
    lines: int,
    tokens: int,
    table_pages: int,
    slot_of_stride: int,
    mode: ResolveMode,
    sizes: _Sizes,
    CHAINED: tl.constexpr,
) -> None:
    """Ages one of a request's banks, gives each fetch a victim's slot, and replaces the miss notes."""
    # Read what classifying does not change, while it still runs. Later, loads would queue behind the fetch's.
    request, group = tl.program_id(0), tl.program_id(1).to(tl.int64)
    line, start = load_early(segments.line + request).to(tl.int64), load_early(segments.start + request)
    first_token, buffer = _first_token(segments, request, mode.queries), group * lines + line
    entry = _lanes(sizes.entry_block)
    in_batch = entry < load_early(segments.tokens + request) * sizes.k
    row = load_early(selected + first_token * sizes.k + entry, in_batch, -1)
    valid = (row >= 0) & (row < _visible_rows(start, entry, mode, sizes))
    cell = _cells(tables.blocks + line * table_pages, hot, row, valid, group, slot_of_stride, sizes)
    clock, every_slot = load_early(hot.clock + buffer), _lanes(sizes.hot_block)
    bank, in_bank = evicting_bank(tables.borrowed, line, clock), every_slot < sizes.hot_rows
    holder = bank_line(tables.borrowed, line, bank)
    first = (group * lines + holder) * sizes.hot_stride
    positions, ages = hot.position_of + first, hot.age + first
    held_rows = load_early(positions + every_slot, in_bank)

    # Read what classifying found.
    await_previous(CHAINED)
    old_ages = tl.load(ages + every_slot, in_bank, -1)
    slots = out.slots + (group * tokens + first_token) * sizes.k + entry
    note = miss_note(tl.load(slots, in_batch, 0))
    first_list = (group * tl.num_programs(0) + request) * sizes.lists
    spills, misses, earlier = _sum_lists(out, scratch, first_list, entry, sizes)

    if spills > 0:
        # Age the bank, and list a victim for each fetch.
        victims = scratch.victims + first_list * sizes.width
        tick: tl.constexpr = _STEP_AGE if mode.reading else 0
        new_ages = list_victims(every_slot, old_ages, held_rows, victims, misses, start // mode.ratio, tick)
        tl.store(ages + every_slot, new_ages, in_bank)

        # The request's n-th fetch moves into the n-th victim's slot.
        missed, fetched, rank, credit = unpack_miss(note)
        tl.debug_barrier()
        place = tl.load(victims + earlier + rank, fetched, 0)
        tl.store(positions + place, row, fetched)
        tl.store(ages + place, _selected_age(credit), fetched)
        tl.store(cell, pack_cell(clock + credit, bank * sizes.hot_rows + place), fetched)
        tl.store(hot.clock + buffer, wrap_clock(clock + tick))

        # Tell attention and the fetch. An entry that shares another's fetch finds its slot in the cell.
        if mode.queries > 1:
            tl.debug_barrier()
            place = cell_slot(tl.load(cell, missed, 0)) - bank * sizes.hot_rows
        slot = _device_slots(tables, holder, place, missed, sizes)
        tl.store(slots, slot, missed)
        tl.store(out.hot_slots + (first_list + entry // sizes.width) * sizes.width + rank, slot, fetched)


@cache
def _launch_shape(
    mode: ResolveMode, k: int, hot_rows: int, hot_stride: int, width: int
) -> tuple[tuple[ResolveMode, _Sizes], tuple[int, int]]:
    """The kernels' constants, and their warps. Classifying has a thread for each entry if it can.

    Triton finds a kernel far sooner by constants that are the same objects as before.
    """
    entries = mode.queries * k
    blocks = (max(next_power_of_two(size), _WARP_THREADS) for size in (width, entries, hot_rows))
    sizes = _Sizes(k, hot_rows, hot_stride, mode.page_rows, ceil_div(entries, width), width, *blocks)
    evicting = max(sizes.hot_block // _HOT_ROWS_OF_A_WARP, _FEWEST_EVICTING_WARPS)
    warps = min(sizes.list_block // _WARP_THREADS, _MOST_WARPS), min(evicting, _MOST_WARPS)
    return (ResolveMode(*map(tl.constexpr, mode)), _Sizes(*map(tl.constexpr, sizes))), warps


def resolve_triton(
    selected: Tensor,
    segments: Segments,
    tables: PageTables,
    hot: HotState,
    mode: ResolveMode,
    may_miss: bool = True,
) -> Resolved:
    """Resolves contiguous int32 `selected` [tokens, k] in every group of `hot`.

    A caller that knows every page to be resident saves a launch by saying that nothing `may_miss`.
    """
    out = allocate_resolved(selected, segments, hot, mode)
    (groups, lines, hot_rows), (tokens, k) = hot.age.shape, selected.shape
    (_, lists, width), requests, chained = out.host_slots.shape, segments.line.shape[0], chaining(selected)
    constants, warps = _launch_shape(mode, k, hot_rows, hot.age.stride(1), width)
    scratch = _Scratch(torch.empty_like(out.counts), torch.empty_like(out.hot_slots))
    strides = tables.blocks.shape[1], hot.slot_of.stride(0)
    arguments = (selected, segments, tables, hot, out, scratch, lines, tokens, *strides, *constants)
    _classify_kernel[requests * lists, groups](*arguments, num_warps=warps[0], **chained)
    if may_miss:
        _evict_kernel[requests, groups](*arguments, num_warps=warps[1], **chained)
    return out
