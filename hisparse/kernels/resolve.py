"""Resolves selected rows to device slots, and evicts hot rows to make room for the misses.

There is no hash table. A row is hot if `position_of[slot_of[row]] == row`, so an eviction invalidates
nothing and `slot_of` may hold garbage.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.batch import Segments
from hisparse.kernels.eviction import (
    FREE_AGE,
    SELECTED_AGE,
    choose_victims,
    decayed_credit,
    list_victims,
    load_credit,
)
from hisparse.kernels.paging import load_slots, translate
from hisparse.layout.layout import PAGE_ROWS
from hisparse.units import next_power_of_two

COUNTERS = ("resident", "hits", "misses")
_SELECTED_AGE = tl.constexpr(SELECTED_AGE)
_SLOTS_PER_WARP, _MOST_WARPS = 128, 16
_PAGE = tl.constexpr(PAGE_ROWS)


class PageTables(NamedTuple):
    """Contiguous int32 [lines, pages] each: where a request's pages lie, -1 for nowhere."""

    blocks: Tensor
    resident: Tensor
    host: Tensor
    hot: Tensor  # [lines, hot pages]: the device pages that make up the hot buffer.


class HotState(NamedTuple):
    """The hot buffers of one or more selection groups. All but `slot_of` are contiguous."""

    slot_of: Tensor  # int32 [blocks, groups, PAGE_ROWS]: a row's slot in the low half, its stamp in the high
    position_of: Tensor  # int32 [groups, lines, hot rows]; -1 for a free slot
    age: Tensor  # int32 [groups, lines, hot rows]. Triton 3.6's assembler miscompiles paired 16-bit sums.
    clock: Tensor  # int32 [groups, lines]
    counters: Tensor  # int64 [groups, lines, COUNTERS]

    def group(self, index: int) -> "HotState":
        part = slice(index, index + 1)
        return HotState(self.slot_of[:, part], *(tensor[part] for tensor in self[1:]))


class Resolved(NamedTuple):
    """Device slots [groups, tokens, k], and the fetch that makes them valid, as `copy_rows` takes it."""

    slots: Tensor
    host_slots: Tensor  # [groups x requests, queries x k]
    hot_slots: Tensor
    counts: Tensor  # [groups x requests]


class ResolveMode(NamedTuple):
    ratio: int  # Tokens per row. A selected row that its query cannot see yet counts as -1.
    queries: int  # The most tokens of any request. The hot buffer must hold `queries` x k rows.
    decayed: bool  # Evict by decayed count, not LRU.
    reading: bool  # False finds slots for rows about to be written: nothing ages or is counted.


@triton.jit(do_not_specialize=["lines", "tokens"])
def _resolve_kernel(
    selected: tl.tensor,
    segments: Segments,
    tables: PageTables,
    hot: HotState,
    out: Resolved,
    lines: int,
    tokens: int,
    table_pages: int,
    slot_of_stride: int,
    mode: ResolveMode,
    K: tl.constexpr,
    HOT_ROWS: tl.constexpr,
    ENTRY_BLOCK: tl.constexpr,
    HOT_BLOCK: tl.constexpr,
) -> None:
    request, group = tl.program_id(0), tl.program_id(1).to(tl.int64)
    line = tl.load(segments.line + request).to(tl.int64)
    start = tl.load(segments.start + request)
    first_token = tl.load(segments.first_token + request).to(tl.int64)
    entry = tl.arange(0, ENTRY_BLOCK)
    in_batch = entry < tl.load(segments.tokens + request) * K
    row = tl.load(selected + first_token * K + entry, in_batch, -1)
    valid = (row >= 0) & (row < (start + entry // K + 1) // mode.ratio)
    # These loads do not depend on each other, so their latencies overlap.
    slot = load_slots(tables.resident + line * table_pages, row, valid, _PAGE)
    host_slot = load_slots(tables.host + line * table_pages, row, valid, _PAGE)
    block = tl.load(tables.blocks + line * table_pages + row // _PAGE, valid, 0).to(tl.int64)
    state = group * lines + line
    clock = tl.load(hot.clock + state)
    spilled = valid & (slot < 0)
    cell = hot.slot_of + block * slot_of_stride + group * _PAGE + row % _PAGE
    noted = tl.load(cell, spilled, 0)
    totals = tl.sum(valid.to(tl.int32) * 65536 + spilled.to(tl.int32))
    fetch = group * tl.num_programs(0) + request
    misses = 0
    if totals % 65536 > 0:
        positions, ages = hot.position_of + state * HOT_ROWS, hot.age + state * HOT_ROWS
        hot_slot = noted & 0xFFFF
        hit = spilled & (tl.load(positions + hot_slot, spilled & (hot_slot < HOT_ROWS), -1) == row)
        tl.store(ages + hot_slot, -1, hit)
        fetched = spilled & ~hit
        credit = load_credit(noted >> 16, clock) if mode.decayed else hit.to(tl.int32)
        tl.debug_barrier()
        if mode.queries > 1:
            # Of the entries that miss the same row, the last query's fetches it.
            for query in tl.static_range(mode.queries):
                tl.store(cell, entry, fetched & (entry // K == query))
                tl.debug_barrier()
            fetched &= tl.load(cell, fetched, -1) == entry
        rank = tl.cumsum(fetched.to(tl.int32), 0) - 1
        misses = tl.sum(fetched.to(tl.int32))
        # The victims wait in the list of host slots, until the entries that read them replace them.
        host_slots = out.host_slots + fetch * (mode.queries * K)
        tick: tl.constexpr = 2 if mode.reading else 0
        list_victims(ages, positions, host_slots, misses, start // mode.ratio, tick, HOT_ROWS, HOT_BLOCK)
        tl.debug_barrier()
        hot_slot = tl.where(fetched, tl.load(host_slots + rank, fetched, 0), hot_slot)
        tl.store(positions + hot_slot, row, fetched)
        tl.store(ages + hot_slot, -credit + _SELECTED_AGE, hit | fetched)
        tl.store(cell, (clock + credit) << 16 | hot_slot, hit | fetched)
        tl.store(hot.clock + state, clock + tick & 0xFFFF)
        tl.debug_barrier()
        if mode.queries > 1:
            hot_slot = tl.load(cell, spilled, 0) & 0xFFFF
        hot_pages = tables.hot + line * ((HOT_ROWS + _PAGE - 1) // _PAGE)
        slot = tl.where(spilled, load_slots(hot_pages, hot_slot, spilled, _PAGE), slot)
        tl.store(host_slots + rank, host_slot, fetched)
        tl.store(out.hot_slots + fetch * (mode.queries * K) + rank, slot, fetched)
    tl.store(out.slots + (group * tokens + first_token) * K + entry, slot, in_batch)
    tl.store(out.counts + fetch, misses)
    # Padding tokens belong to no request, so each program clears its share of them.
    last = tl.num_programs(0) - 1
    padding = request * (mode.queries * K) + entry
    padding += (tl.load(segments.first_token + last) + tl.load(segments.tokens + last)) * K
    tl.store(
        out.slots + group * tokens * K + padding, -1, (entry < mode.queries * K) & (padding < tokens * K)
    )
    if mode.reading:
        kind = tl.arange(0, 4)
        resident, hits = totals // 65536 - totals % 65536, totals % 65536 - misses
        counts = tl.where(kind == 0, resident, tl.where(kind == 1, hits, misses)).to(tl.int64)
        tl.atomic_add(
            hot.counters + state * 3 + kind, counts, kind < tl.where(totals > 0, 3, 0), sem="relaxed"
        )


def _allocate(selected: Tensor, segments: Segments, hot: HotState, mode: ResolveMode) -> Resolved:
    groups, k = len(hot.age), selected.shape[1]
    lists = groups * len(segments.line)
    host_slots, hot_slots = (selected.new_empty((lists, mode.queries * k)) for _ in range(2))
    return Resolved(
        selected.new_empty((groups, *selected.shape)), host_slots, hot_slots, selected.new_empty(lists)
    )


def resolve_triton(
    selected: Tensor, segments: Segments, tables: PageTables, hot: HotState, mode: ResolveMode
) -> Resolved:
    """Resolves contiguous int32 `selected` [tokens, k] in every group of `hot`, one program a request."""
    out = _allocate(selected, segments, hot, mode)
    groups, lines, hot_rows = hot.age.shape
    tokens, k = selected.shape
    hot_block = max(next_power_of_two(hot_rows), 32)
    _resolve_kernel[len(segments.line), groups](
        selected,
        segments,
        tables,
        hot,
        out,
        lines,
        tokens,
        tables.blocks.shape[1],
        hot.slot_of.stride(0),
        ResolveMode(*map(tl.constexpr, mode)),
        K=k,
        HOT_ROWS=hot_rows,
        ENTRY_BLOCK=max(next_power_of_two(mode.queries * k), 32),
        HOT_BLOCK=hot_block,
        num_warps=min(max(hot_block // _SLOTS_PER_WARP, 4), _MOST_WARPS),
    )
    return out


def resolve_torch(
    selected: Tensor, segments: Segments, tables: PageTables, hot: HotState, mode: ResolveMode
) -> Resolved:
    out = _allocate(selected, segments, hot, mode)
    _, first_token, tokens, start = (column[:, None] for column in segments)
    query = torch.arange(mode.queries, device=selected.device)
    in_batch = query < tokens
    token = (first_token + query) * in_batch
    visible = (start + query + 1) // mode.ratio * in_batch
    row = selected[token]
    row = row.masked_fill(row >= visible[..., None], -1).flatten(1)
    slot = translate(tables.resident, segments.line, row)
    resident = slot >= 0
    spilled = row.masked_fill(resident, -1)
    # From here on, tensors are [groups, requests, entries or hot rows].
    hot_slot, fetched = _place_torch(spilled, segments, tables, hot, mode)
    slot = torch.where(resident, slot, translate(tables.hot, segments.line, hot_slot))
    out.slots.fill_(-1)[:, token[in_batch]] = slot.unflatten(2, (mode.queries, -1))[:, in_batch]
    misses = fetched.sum(2)
    out.counts.copy_(misses.flatten())
    listed = torch.arange(row.shape[1], device=row.device) < out.counts[:, None]
    out.hot_slots.masked_scatter_(listed, slot.masked_select(fetched))
    out.host_slots.masked_scatter_(listed, translate(tables.host, segments.line, row).masked_select(fetched))
    if mode.reading:
        counts = torch.stack([resident.sum(1).expand_as(misses), (spilled >= 0).sum(1) - misses, misses], 2)
        hot.counters.index_add_(1, segments.line, counts)
    return out


def _place_torch(
    row: Tensor, segments: Segments, tables: PageTables, hot: HotState, mode: ResolveMode
) -> tuple[Tensor, Tensor]:
    """The hot slot of each spilled `row`, and whether that entry is the one that fetches it."""
    line, spilled = segments.line, row >= 0
    positions, ages = hot.position_of.index_select(1, line), hot.age.index_select(1, line)
    groups, _, hot_rows = positions.shape
    cell = translate(tables.blocks, line, row).clamp_min_(0).long()
    group = torch.arange(groups, device=row.device)[:, None, None]
    cell = cell // PAGE_ROWS * hot.slot_of.stride(0) + cell % PAGE_ROWS + group * PAGE_ROWS
    span = (len(hot.slot_of) - 1) * hot.slot_of.stride(0) + groups * PAGE_ROWS
    slot_of = hot.slot_of.as_strided((span,), (1,))
    noted, clock = slot_of.take(cell), hot.clock.index_select(1, line)[..., None]
    claimed = (noted & 0xFFFF).long()
    hot_slot = claimed.clamp_max(hot_rows - 1)
    hit = spilled & (hot_slot == claimed) & (positions.gather(2, hot_slot) == row)
    fetched = spilled & ~hit
    credit = decayed_credit(noted >> 16, clock) if mode.decayed else hit.int()
    if mode.queries > 1:
        ordered, order = torch.where(fetched, row, -1).sort(stable=True)
        last = ordered != torch.nn.functional.pad(ordered[..., 1:], (0, 1), value=-1)
        fetched &= torch.empty_like(last).scatter_(2, order, last)
    ages.scatter_reduce_(2, hot_slot, torch.where(hit, -1, FREE_AGE).int(), "amin")
    first_new_row, tick = (segments.start // mode.ratio)[:, None], 2 * mode.reading
    evicted, ages = choose_victims(ages, positions, fetched.sum(2, keepdim=True), first_new_row, tick)
    # Both masks hold as many entries for each request, so the n-th fetch takes the n-th evicted slot.
    hot_slot.masked_scatter_(fetched, evicted.nonzero()[:, 2])
    positions.masked_scatter_(evicted, row.masked_select(fetched))
    placed = (hit | fetched).nonzero(as_tuple=True)
    slot_of[cell[placed]] = ((clock + credit) << 16 | hot_slot.int())[placed]
    ages[placed[0], placed[1], hot_slot[placed]] = SELECTED_AGE - credit[placed]
    busy = spilled.any(1).nonzero()[:, 0]
    for state, updated in (
        (hot.position_of, positions),
        (hot.age, ages),
        (hot.clock, clock[..., 0] + tick & 0xFFFF),
    ):
        state.index_copy_(1, line[busy].long(), updated.index_select(1, busy))
    return (slot_of.take(cell) & 0xFFFF).masked_fill_(~spilled, -1), fetched
