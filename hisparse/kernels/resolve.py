"""Resolves selected rows to device slots, and evicts hot rows to make room for the misses.

There is no hash table. A row is hot if `position_of[slot_of[row]] == row`, so an eviction invalidates
nothing and `slot_of` may hold garbage. Eviction is least recently used, and among the rows of one
step a hit outlives a fetch. Equally old slots go lowest first.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.batch import Segments
from hisparse.kernels.paging import load_slots, translate
from hisparse.layout.layout import PAGE_ROWS
from hisparse.units import next_power_of_two

COUNTERS = ("resident", "hits", "misses")
# Ages: 0 after a hit, 1 after a fetch, and 2 more with every step. A free slot is older than any row.
_FREE = 1023
_FREE_AGE = tl.constexpr(_FREE)
_PAGE = tl.constexpr(PAGE_ROWS)


class PageTables(NamedTuple):
    """Contiguous int32 [lines, pages] each: where a request's pages lie, -1 for nowhere."""

    blocks: Tensor
    resident: Tensor
    host: Tensor
    hot: Tensor  # [lines, hot pages]: the device pages that make up the hot buffer.


class HotState(NamedTuple):
    """The hot buffers of one or more selection groups. All but `slot_of` are contiguous."""

    slot_of: Tensor  # int16 [blocks, groups, PAGE_ROWS]
    position_of: Tensor  # int32 [groups, lines, hot rows]; -1 for a free slot
    age: Tensor  # int32 [groups, lines, hot rows]. Triton 3.6's assembler miscompiles paired 16-bit sums.
    counters: Tensor  # int64 [groups, lines, COUNTERS]

    def group(self, index: int) -> "HotState":
        part = slice(index, index + 1)
        return HotState(self.slot_of[:, part], self.position_of[part], self.age[part], self.counters[part])


class Resolved(NamedTuple):
    """Device slots [groups, tokens, k], and the fetch that makes them valid, as `copy_rows` takes it."""

    slots: Tensor
    host_slots: Tensor  # [groups x requests, queries x k]
    hot_slots: Tensor
    counts: Tensor  # [groups x requests]


class ResolveMode(NamedTuple):
    ratio: int  # Tokens per row. A selected row that its query cannot see yet counts as -1.
    queries: int  # The most tokens of any request. The hot buffer must hold `queries` x k rows.
    reading: bool  # False finds slots for rows about to be written: nothing ages or is counted.


@triton.jit
def _eviction_threshold(age: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The age of the `wanted`-th oldest slot, and how many slots of just that age must go.

    Ages have 10 bits, so two 32-bin histograms find it. A negative age takes no part.
    """
    bins = tl.arange(0, 32)
    coarse = tl.histogram(age >> 5, 32, mask=age >= 0)
    high = tl.max(tl.where(tl.cumsum(coarse, 0, reverse=True) >= wanted, bins, 0))
    wanted -= tl.sum(tl.where(bins > high, coarse, 0))
    fine = tl.histogram(age & 31, 32, mask=age >> 5 == high)
    low = tl.max(tl.where(tl.cumsum(fine, 0, reverse=True) >= wanted, bins, 0))
    return high * 32 + low, wanted - tl.sum(tl.where(bins > low, fine, 0))


@triton.jit
def _evict(
    ages: tl.tensor,
    positions: tl.tensor,
    victims: tl.tensor,
    wanted: tl.tensor,
    first_new_row: tl.tensor,
    hot_rows: tl.constexpr,
    mode: ResolveMode,
    BLOCK: tl.constexpr,
) -> None:
    """Lists `wanted` slots in `victims` and ages the rest. This step's hits carry the age -1."""
    slot = tl.arange(0, BLOCK)
    stored = tl.load(ages + slot, slot < hot_rows, -1)
    position = tl.load(positions + slot, slot < hot_rows, 0)
    older = tl.minimum(stored + 2, _FREE_AGE - 1)
    # A row of this step goes last: the later layers of its group have yet to write it.
    age = tl.where(position < 0, _FREE_AGE, tl.where(position >= first_new_row, 0, older))
    age = tl.where(stored < 0, -1, age)
    threshold, ties = _eviction_threshold(age, wanted)
    # One scan serves both counts, which are below 2^16.
    ranks = tl.cumsum((age > threshold).to(tl.int32) * 65536 + (age == threshold).to(tl.int32), 0)
    evicted = (age > threshold) | ((age == threshold) & (ranks % 65536 <= ties))
    tl.store(victims + ranks // 65536 + tl.minimum(ranks % 65536, ties) - 1, slot, evicted)
    kept = older if mode.reading else stored
    tl.store(ages + slot, tl.where(evicted, 1, tl.where(stored < 0, 0, kept)), slot < hot_rows)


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
    slot = load_slots(tables.resident + line * table_pages, row, valid, _PAGE)
    spilled = valid & (slot < 0)
    totals = tl.sum(valid.to(tl.int32) * 65536 + spilled.to(tl.int32))
    state = group * lines + line
    fetch = group * tl.num_programs(0) + request
    misses = 0
    if totals % 65536 > 0:
        positions, ages = hot.position_of + state * HOT_ROWS, hot.age + state * HOT_ROWS
        block = tl.load(tables.blocks + line * table_pages + row // _PAGE, spilled, 0).to(tl.int64)
        cell = hot.slot_of + block * slot_of_stride + group * _PAGE + row % _PAGE
        hot_slot = tl.load(cell, spilled, -1).to(tl.int32)
        hit = tl.load(positions + hot_slot, (hot_slot >= 0) & (hot_slot < HOT_ROWS), -1) == row
        hit &= spilled
        tl.store(ages + hot_slot, -1, hit)
        fetched = spilled & ~hit
        tl.debug_barrier()
        if mode.queries > 1:
            # Of the entries that miss the same row, the last query's fetches it.
            for query in tl.static_range(mode.queries):
                tl.store(cell, -1 - entry, fetched & (entry // K == query))
                tl.debug_barrier()
            fetched &= tl.load(cell, fetched, 0) == -1 - entry
        rank = tl.cumsum(fetched.to(tl.int32), 0) - 1
        misses = tl.sum(fetched.to(tl.int32))
        host_slots = out.host_slots + fetch * (mode.queries * K)
        # The victims wait in the list of host slots, and each entry replaces the one that it has read.
        _evict(ages, positions, host_slots, misses, start // mode.ratio, HOT_ROWS, mode, HOT_BLOCK)
        tl.debug_barrier()
        hot_slot = tl.where(fetched, tl.load(host_slots + rank, fetched, 0), hot_slot)
        tl.store(positions + hot_slot, row, fetched)
        tl.store(cell, hot_slot, fetched)
        tl.debug_barrier()
        if mode.queries > 1:
            hot_slot = tl.load(cell, spilled, 0).to(tl.int32)
        hot_pages = tables.hot + line * ((HOT_ROWS + _PAGE - 1) // _PAGE)
        slot = tl.where(spilled, load_slots(hot_pages, hot_slot, spilled, _PAGE), slot)
        tl.store(
            host_slots + rank, load_slots(tables.host + line * table_pages, row, fetched, _PAGE), fetched
        )
        tl.store(out.hot_slots + fetch * (mode.queries * K) + rank, slot, fetched)
    tl.store(out.slots + (group * tokens + first_token) * K + entry, slot, in_batch)
    tl.store(out.counts + fetch, misses)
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
    # Padding tokens belong to no request, so no program writes their slots.
    return Resolved(
        selected.new_full((groups, *selected.shape), -1), host_slots, hot_slots, selected.new_empty(lists)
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
        num_warps=min(max(hot_block // 128, 4), 16),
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
    out.slots[:, token[in_batch]] = slot.unflatten(2, (mode.queries, -1))[:, in_batch]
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
    positions, stored = hot.position_of.index_select(1, line), hot.age.index_select(1, line)
    groups, _, hot_rows = positions.shape
    cell = translate(tables.blocks, line, row).clamp_min_(0).long()
    group = torch.arange(groups, device=row.device)[:, None, None]
    cell = cell // PAGE_ROWS * hot.slot_of.stride(0) + cell % PAGE_ROWS + group * PAGE_ROWS
    span = (len(hot.slot_of) - 1) * hot.slot_of.stride(0) + groups * PAGE_ROWS
    slot_of = hot.slot_of.as_strided((span,), (1,))
    claimed = slot_of.take(cell).long()
    hot_slot = claimed.clamp(0, hot_rows - 1)
    hit = spilled & (hot_slot == claimed) & (positions.gather(2, hot_slot) == row)
    fetched = spilled & ~hit
    if mode.queries > 1:
        ordered, order = torch.where(fetched, row, -1).sort(stable=True)
        last = ordered != torch.nn.functional.pad(ordered[..., 1:], (0, 1), value=-1)
        fetched &= torch.empty_like(last).scatter_(2, order, last)
    was_hit = torch.zeros_like(stored).scatter_add_(2, hot_slot, hit.int()) > 0
    older = (stored + 2).clamp_max_(_FREE - 1)
    age = older.masked_fill(positions >= (segments.start // mode.ratio)[:, None], 0)
    oldest = (
        age.masked_fill_(positions < 0, _FREE).masked_fill_(was_hit, -1).argsort(descending=True, stable=True)
    )
    slots = torch.arange(hot_rows, dtype=torch.int16, device=row.device)
    goes = slots < fetched.sum(2, keepdim=True)
    evicted = torch.empty_like(goes).scatter_(2, oldest, goes)
    # Both masks hold as many entries for each request, so the n-th fetch takes the n-th evicted slot.
    slot_of[cell.masked_select(fetched)] = slots.masked_select(evicted)
    positions.masked_scatter_(evicted, row.masked_select(fetched))
    age = (older if mode.reading else stored).masked_fill_(was_hit, 0).masked_fill_(evicted, 1)
    busy = spilled.any(1).nonzero()[:, 0]
    for state, updated in ((hot.position_of, positions), (hot.age, age)):
        state.index_copy_(1, line[busy].long(), updated.index_select(1, busy))
    return slot_of.take(cell).int().masked_fill_(~spilled, -1), fetched
