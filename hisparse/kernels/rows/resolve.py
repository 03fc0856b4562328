"""Resolves selected rows to device slots, and evicts hot rows to make room for the misses.

There is no hash table. A row is hot if `position_of[slot_of[row]] == row`, so an eviction invalidates
nothing and `slot_of` may hold garbage.

One kernel finds the hits and lists the misses, with a program for each *list* of a request's entries. A
second, with a program for each request, evicts; the fetch can begin to read while it runs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.batch import Segments
from hisparse.kernels.rows.chain import await_previous, chaining
from hisparse.kernels.rows.eviction import (
    SELECTED_AGE,
    choose_victims,
    decayed_credit,
    list_victims,
    load_credit,
)
from hisparse.kernels.rows.paging import load_slots, look_up
from hisparse.layout.layout import PAGE_ROWS
from hisparse.units import ceil_div, next_power_of_two

COUNTERS = ("resident", "hits", "misses")
_SELECTED_AGE = tl.constexpr(SELECTED_AGE)
_LIST_ENTRIES, _MANY_OWNERS = 512, 64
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
    host_slots: Tensor  # [groups x requests, lists, entries in a list]
    hot_slots: Tensor
    counts: Tensor  # [groups x requests x lists]


class ResolveMode(NamedTuple):
    ratio: int  # Tokens per row. A selected row that its query cannot see yet counts as -1.
    queries: int  # The most tokens of any request. The hot buffer must hold `queries` x k rows.
    decayed: bool  # Evict by decayed count, not LRU.
    reading: bool  # False finds slots for rows about to be written: nothing ages or is counted.


class _Sizes(NamedTuple):
    k: int
    hot_rows: int
    lists: int  # Of a request.
    width: int  # Entries in a list.
    list_block: int
    entry_block: int
    hot_block: int


class _Scratch(NamedTuple):
    spilled: Tensor  # Like `counts`: the entries that are not resident.
    victims: Tensor  # Like `hot_slots`, but with each request's victims in one run.


@triton.jit
def _early(pointers: tl.tensor, mask: tl.tensor = True, other: tl.constexpr = 0) -> tl.tensor:
    """A load that may come before `await_previous`, when this multiprocessor's own cache could be stale."""
    return tl.load(pointers, mask, other, cache_modifier=".cg")


@triton.jit
def _first_token(segments: Segments, request: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """The segments may be a part of a batch, so tokens count from their first."""
    if QUERIES > 1:
        request = _early(segments.first_token + request) - _early(segments.first_token)
    return request.to(tl.int64)


@triton.jit
def _cells(
    blocks: tl.tensor, hot: HotState, row: tl.tensor, mask: tl.tensor, group: tl.tensor, slot_of_stride: int
) -> tl.tensor:
    """Pointers into `slot_of`."""
    block = _early(blocks + row // _PAGE, mask).to(tl.int64)
    return hot.slot_of + block * slot_of_stride + group * _PAGE + row % _PAGE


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
    """In place of a slot, a miss gets -2 - (512 x its rank in its list + 256 if it fetches + its credit)."""
    await_previous(CHAINED)
    request, group = tl.program_id(0) // sizes.lists, tl.program_id(1).to(tl.int64)
    line, start = tl.load(segments.line + request).to(tl.int64), tl.load(segments.start + request)
    first_token = _first_token(segments, request, mode.queries)
    last = tl.num_programs(0) // sizes.lists - 1
    real_tokens = tl.load(segments.first_token + last) + tl.load(segments.tokens + last)
    real_tokens -= tl.load(segments.first_token)
    # Most accesses are scattered. Without vectors, all share one layout and none is converted.
    lane = tl.max_contiguous(tl.arange(0, sizes.list_block), 1)
    entry = tl.program_id(0) % sizes.lists * sizes.width + lane
    own = (lane < sizes.width) & (entry < mode.queries * sizes.k)
    row = tl.load(
        selected + first_token * sizes.k + entry, own & (first_token + entry // sizes.k < tokens), -1
    )
    in_batch = own & (entry < tl.load(segments.tokens + request) * sizes.k)
    valid = in_batch & (row >= 0) & (row < (start + entry // sizes.k + 1) // mode.ratio)
    # These loads do not depend on each other, so their latencies overlap.
    slot = load_slots(tables.resident + line * table_pages, row, valid, _PAGE)
    host_slot = load_slots(tables.host + line * table_pages, row, valid, _PAGE)
    cell = _cells(tables.blocks + line * table_pages, hot, row, valid, group, slot_of_stride)
    state = group * lines + line
    clock, spilled = tl.load(hot.clock + state), valid & (slot < 0)
    noted = tl.load(cell, spilled, 0)
    hot_slot = noted & 0xFFFF
    possible = spilled & (hot_slot < sizes.hot_rows)
    hit = possible & (tl.load(hot.position_of + state * sizes.hot_rows + hot_slot, possible, -1) == row)
    if_hit = load_slots(tables.hot + line * tl.cdiv(sizes.hot_rows, _PAGE), hot_slot, possible, _PAGE)
    credit = load_credit(noted >> 16, clock) if mode.decayed else hit.to(tl.int32)
    missed = spilled & ~hit
    fetched = missed
    if mode.queries > 1:
        # Of the entries that miss the same row, the last query's fetches it.
        for query in tl.static_range(mode.queries):
            tl.debug_barrier()
            tl.store(cell, entry, missed & (entry // sizes.k == query))
        tl.debug_barrier()
        fetched = missed & (tl.load(cell, missed, -1) == entry)
    tl.store(hot.age + state * sizes.hot_rows + hot_slot, ~(-credit + _SELECTED_AGE), hit)
    tl.store(cell, (clock + credit) << 16 | hot_slot, hit)
    rank, listed = tl.cumsum(fetched.to(tl.int32), 0) - 1, group * tl.num_programs(0) + tl.program_id(0)
    tl.store(out.host_slots + listed * sizes.width + rank, host_slot, fetched)
    slot = tl.where(
        missed, -(tl.where(fetched, rank * 512 + 256 + credit, 0) + 2), tl.where(hit, if_hit, slot)
    )
    tl.store(out.slots + (group * tokens + first_token) * sizes.k + entry, slot, in_batch)
    # Padding tokens belong to no request, so each program clears its share of them.
    padding = (real_tokens + request * mode.queries) * sizes.k + entry
    tl.store(out.slots + group * tokens * sizes.k + padding, -1, own & (padding < tokens * sizes.k))
    totals = tl.sum(valid.to(tl.int64) << 32 | spilled.to(tl.int64) << 16 | fetched.to(tl.int64))
    spills, misses = totals >> 16 & 0xFFFF, totals & 0xFFFF
    tl.store(out.counts + listed, misses)
    tl.store(scratch.spilled + listed, spills)
    if mode.reading:
        kind = tl.arange(0, 4)
        counts = tl.where(kind == 0, (totals >> 32) - spills, tl.where(kind == 1, spills - misses, misses))
        tl.atomic_add(hot.counters + state * 3 + kind, counts, (kind < 3) & (counts > 0), sem="relaxed")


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
    request, group = tl.program_id(0), tl.program_id(1).to(tl.int64)
    line, start = _early(segments.line + request).to(tl.int64), _early(segments.start + request)
    first_token, state = _first_token(segments, request, mode.queries), group * lines + line
    entry = tl.max_contiguous(tl.arange(0, sizes.entry_block), 1)
    in_batch = entry < _early(segments.tokens + request) * sizes.k
    row = _early(selected + first_token * sizes.k + entry, in_batch, -1)
    valid = (row >= 0) & (row < (start + entry // sizes.k + 1) // mode.ratio)
    cell = _cells(tables.blocks + line * table_pages, hot, row, valid, group, slot_of_stride)
    positions, ages = hot.position_of + state * sizes.hot_rows, hot.age + state * sizes.hot_rows
    every = tl.max_contiguous(tl.arange(0, sizes.hot_block), 1)
    clock, held = _early(hot.clock + state), _early(positions + every, every < sizes.hot_rows)
    # Classifying changes nothing that is read above. Later loads would queue behind those of the fetch.
    await_previous(CHAINED)
    stored = tl.load(ages + every, every < sizes.hot_rows, -1)
    slots = out.slots + (group * tokens + first_token) * sizes.k + entry
    note = -tl.load(slots, in_batch, 0) - 2
    first_list = (group * tl.num_programs(0) + request) * sizes.lists
    spills, misses, earlier = 0, 0, tl.zeros_like(entry)
    for index in tl.static_range(sizes.lists):
        earlier = tl.where(entry >= index * sizes.width, misses, earlier)
        spills += tl.load(scratch.spilled + first_list + index)
        misses += tl.load(out.counts + first_list + index)
    if spills > 0:
        victims = scratch.victims + first_list * sizes.width
        tick: tl.constexpr = 2 if mode.reading else 0
        aged = list_victims(every, stored, held, victims, misses, start // mode.ratio, tick)
        tl.store(ages + every, aged, every < sizes.hot_rows)
        missed, rank, credit = note >= 0, note >> 9, note & 255
        fetched = missed & (note & 256 > 0)
        tl.debug_barrier()
        hot_slot = tl.load(victims + earlier + rank, fetched, 0)
        tl.store(positions + hot_slot, row, fetched)
        tl.store(ages + hot_slot, -credit + _SELECTED_AGE, fetched)
        tl.store(cell, (clock + credit) << 16 | hot_slot, fetched)
        tl.store(hot.clock + state, clock + tick & 0xFFFF)
        if mode.queries > 1:
            tl.debug_barrier()
            hot_slot = tl.load(cell, missed, 0) & 0xFFFF
        slot = load_slots(tables.hot + line * tl.cdiv(sizes.hot_rows, _PAGE), hot_slot, missed, _PAGE)
        tl.store(slots, slot, missed)
        tl.store(out.hot_slots + (first_list + entry // sizes.width) * sizes.width + rank, slot, fetched)


def _allocate(selected: Tensor, segments: Segments, hot: HotState, mode: ResolveMode) -> Resolved:
    """A small batch needs several lists to fill the GPU, but queries must see each other's misses in one."""
    groups, entries = len(hot.age), mode.queries * selected.shape[1]
    owners, width = groups * len(segments.line), entries
    if mode.queries == 1 and owners < _MANY_OWNERS:
        width = min(entries, 128 if owners * entries <= 2048 else _LIST_ENTRIES)
    host_slots, hot_slots = (selected.new_empty((owners, ceil_div(entries, width), width)) for _ in range(2))
    lists = host_slots.numel() // width
    return Resolved(
        selected.new_empty((groups, *selected.shape)), host_slots, hot_slots, selected.new_empty(lists)
    )


def _warps(list_block: int, hot_block: int) -> tuple[int, int]:
    return min(list_block // 32, 16), min(max(hot_block // 128, 4), 16)


def resolve_triton(
    selected: Tensor, segments: Segments, tables: PageTables, hot: HotState, mode: ResolveMode
) -> Resolved:
    """Resolves contiguous int32 `selected` [tokens, k] in every group of `hot`."""
    out = _allocate(selected, segments, hot, mode)
    (groups, lines, hot_rows), (tokens, k) = hot.age.shape, selected.shape
    entries, width, requests = mode.queries * k, out.host_slots.shape[2], len(segments.line)
    blocks = (max(next_power_of_two(size), 32) for size in (width, entries, hot_rows))
    sizes = _Sizes(k, hot_rows, ceil_div(entries, width), width, *blocks)
    scratch = _Scratch(torch.empty_like(out.counts), torch.empty_like(out.hot_slots))
    strides = tables.blocks.shape[1], hot.slot_of.stride(0)
    constants = ResolveMode(*map(tl.constexpr, mode)), _Sizes(*map(tl.constexpr, sizes))
    arguments = (selected, segments, tables, hot, out, scratch, lines, tokens, *strides, *constants)
    warps, chained = _warps(sizes.list_block, sizes.hot_block), chaining(selected)
    _classify_kernel[requests * sizes.lists, groups](*arguments, num_warps=warps[0], **chained)
    _evict_kernel[requests, groups](*arguments, num_warps=warps[1], **chained)
    return out


def resolve_torch(
    selected: Tensor, segments: Segments, tables: PageTables, hot: HotState, mode: ResolveMode
) -> Resolved:
    """It computes in int64, since on a CPU other integers take twice as long to meet a Python number."""
    out = _allocate(selected, segments, hot, mode)
    line, first_token, tokens, start = torch.stack(segments).long()[..., None]
    query = torch.arange(mode.queries, device=selected.device)
    in_batch = query < tokens
    token = (first_token - first_token[0] + query) * in_batch
    visible = (start + query + 1) // mode.ratio * in_batch
    row = selected[token].long()
    valid = ((row >= 0) & (row < visible[..., None])).flatten(1)
    row = row.flatten(1) * valid
    resident, host, cell = look_up((tables.resident, tables.host, tables.blocks), line, row)
    spilled = valid & (resident < 0)
    # From here on, tensors are [groups, requests, entries or hot rows].
    hot_slot, fetched = _place_torch(row, spilled, cell * spilled, line[:, 0], start, hot, mode)
    (slot,) = look_up((tables.hot,), line, hot_slot)
    slot = torch.where(spilled, slot, resident).masked_fill_(~valid, -1).int()
    out.slots.fill_(-1)[:, token[in_batch]] = slot.unflatten(2, (mode.queries, -1))[:, in_batch]
    width = out.hot_slots.shape[2]
    counts = torch.nn.functional.pad(fetched, (0, -row.shape[1] % width)).reshape(-1, width).sum(1)
    out.counts.copy_(counts)
    listed = (torch.arange(width, device=row.device) < counts[:, None]).view_as(out.hot_slots)
    out.hot_slots.masked_scatter_(listed, slot.masked_select(fetched))
    out.host_slots.masked_scatter_(listed, host.masked_select(fetched).clamp_min_(-1).int())
    if mode.reading:
        kinds = torch.stack([(valid ^ spilled).expand_as(fetched), spilled ^ fetched, fetched], 2)
        hot.counters.index_add_(1, line[:, 0], kinds.sum(3))
    return out


def _place_torch(
    row: Tensor, spilled: Tensor, cell: Tensor, line: Tensor, start: Tensor, hot: HotState, mode: ResolveMode
) -> tuple[Tensor, Tensor]:
    """The hot slot of each `spilled` row, and whether that entry is the one that fetches it."""
    positions, ages, clock = (state.index_select(1, line).long() for state in hot[1:4])
    (groups, _, hot_rows), stride, clock = positions.shape, hot.slot_of.stride(0), clock[..., None]
    first_cells = torch.arange(0, groups * PAGE_ROWS, PAGE_ROWS, device=row.device).view(-1, 1, 1)
    cell = cell // PAGE_ROWS * (stride - PAGE_ROWS) + cell + first_cells
    slot_of = hot.slot_of.as_strided(((len(hot.slot_of) - 1) * stride + groups * PAGE_ROWS,), (1,))
    noted = slot_of.take(cell).long()
    claimed = noted & 0xFFFF
    hot_slot = claimed.clamp_max(hot_rows - 1)
    hit = spilled & (hot_slot == claimed) & (positions.gather(2, hot_slot) == row)
    fetched = spilled ^ hit
    credit = decayed_credit(noted >> 16, clock) if mode.decayed else hit.long()
    if mode.queries > 1:
        ordered, order = torch.where(fetched, row, -1).sort(stable=True)
        last = ordered != torch.nn.functional.pad(ordered[..., 1:], (0, 1), value=-1)
        fetched &= torch.empty_like(last).scatter_(2, order, last)
    # As in the kernels, a hit's new age is stored inverted. The spare slot takes what the others write.
    ages, new_ages = torch.nn.functional.pad(ages, (0, 1)), SELECTED_AGE - credit
    ages = ages.scatter_(2, hot_slot.masked_fill(~hit, hot_rows), ~new_ages)[..., :-1]
    tick = 2 * mode.reading
    evicted, ages = choose_victims(ages, positions, fetched.sum(2, keepdim=True), start // mode.ratio, tick)
    # Both masks hold as many entries for each request, so the n-th fetch takes the n-th evicted slot.
    hot_slot.masked_scatter_(fetched, evicted.nonzero()[:, 2])
    positions.masked_scatter_(evicted, row.masked_select(fetched))
    ages.masked_scatter_(evicted, new_ages.masked_select(fetched))
    placed, notes = hit | fetched, (clock + credit) << 16 | hot_slot
    slot_of.put_(cell.masked_select(placed), notes.masked_select(placed).int())
    busy = spilled.any(1).nonzero()[:, 0]
    busy_lines = line.index_select(0, busy)
    for state, updated in zip(hot[1:4], (positions, ages, clock[..., 0] + tick & 0xFFFF), strict=True):
        state.index_copy_(1, busy_lines, updated.index_select(1, busy).int())
    if mode.queries > 1:  # Some entries share another's fetch.
        hot_slot = (slot_of.take(cell) & 0xFFFF) * spilled
    return hot_slot, fetched
