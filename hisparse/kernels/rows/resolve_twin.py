"""The torch twin of the kernels in resolve.py. It leaves the same state, bit for bit."""

import torch
from torch import Tensor

from hisparse.kernels.rows.banks import bank_lines, evicting_banks
from hisparse.kernels.rows.batch import Segments
from hisparse.kernels.rows.eviction import (
    CREDIT_SHIFT,
    SELECTED_AGE,
    STEP_AGE,
    choose_victims,
    decayed_credit,
)
from hisparse.kernels.rows.hot import HotState, PageTables, Resolved, ResolveMode, allocate_resolved
from hisparse.kernels.rows.notes import HALF_BITS, HALF_MASK
from hisparse.kernels.rows.paging import look_up
from hisparse.layout.layout import PAGE_ROWS


def resolve_torch(
    selected: Tensor,
    segments: Segments,
    tables: PageTables,
    hot: HotState,
    mode: ResolveMode,
    may_miss: bool = True,
) -> Resolved:
    """It computes in int64, since on a CPU other integers take twice as long to meet a Python number."""
    out = allocate_resolved(selected, segments, hot, mode)
    line, first_token, tokens, start = torch.stack(segments).long()[..., None]
    query = torch.arange(mode.queries, device=selected.device)
    in_batch = query < tokens
    token = (first_token - first_token[0] + query) * in_batch
    visible = (start + query + 1) // mode.ratio * in_batch
    row = selected[token].long()
    valid = ((row >= 0) & (row < visible[..., None])).flatten(1)
    row = row.flatten(1) * valid
    resident, host, cell = look_up((tables.resident, tables.host, tables.blocks), line, row, mode.page_rows)
    spilled = valid & (resident < 0)
    assert may_miss or not spilled.any(), "the kernels would leave these rows unresolved"
    # From here on, tensors are [groups, requests, entries or hot rows].
    lines = bank_lines(tables.borrowed, line[:, 0])
    holder, place, fetched = _place_torch(row, spilled, cell * spilled, lines, start, hot, mode)
    (slot,) = look_up((tables.hot,), holder, place, mode.page_rows)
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
    row: Tensor, spilled: Tensor, cell: Tensor, lines: Tensor, start: Tensor, hot: HotState, mode: ResolveMode
) -> tuple[Tensor, Tensor, Tensor]:
    """Each `spilled` row's line and place in that line's bank, and whether this entry fetches it."""
    (groups, _, hot_rows), stride = hot.age.shape, hot.slot_of.stride(0)
    group, clock = torch.arange(groups, device=row.device).view(-1, 1, 1), hot.clock[:, lines[:, :1]].long()
    cell = cell // mode.page_rows * (stride - mode.page_rows) + cell + group * PAGE_ROWS
    slot_of = hot.slot_of.as_strided(((len(hot.slot_of) - 1) * stride + groups * PAGE_ROWS,), (1,))
    noted = slot_of.take(cell).long()
    hot_slot = noted & HALF_MASK
    bank, place = hot_slot // hot_rows, hot_slot % hot_rows
    holders = torch.nn.functional.pad(lines, (0, 1), value=-1).expand(groups, -1, -1)
    holder = holders.gather(2, bank.clamp_max(lines.shape[1]))
    hit = spilled & (holder >= 0) & (hot.position_of[group, holder, place] == row)
    fetched = spilled ^ hit
    credit = decayed_credit(noted >> HALF_BITS, clock) if mode.decayed else hit.long() << CREDIT_SHIFT
    if mode.queries > 1:
        ordered, order = torch.where(fetched, row, -1).sort(stable=True)
        last = ordered != torch.nn.functional.pad(ordered[..., 1:], (0, 1), value=-1)
        fetched &= torch.empty_like(last).scatter_(2, order, last)
    # As in the kernels, the new age of a hit that could be evicted is stored inverted.
    turn, new_ages = evicting_banks(lines, clock), SELECTED_AGE - (credit >> CREDIT_SHIFT)
    renewed = torch.where(bank == turn, ~new_ages, new_ages).int()
    hits = hit.nonzero(as_tuple=True)
    hot.age[hits[0], holder[hits], place[hits]] = renewed[hits]
    evicting, tick = holders.gather(2, turn), STEP_AGE * mode.reading
    positions, ages = (state[group[..., 0], evicting[..., 0]].long() for state in hot[1:3])
    evicted, ages = choose_victims(ages, positions, fetched.sum(2, keepdim=True), start // mode.ratio, tick)
    # Both masks hold as many entries for each request, so the n-th fetch takes the n-th evicted slot.
    place.masked_scatter_(fetched, evicted.nonzero()[:, 2])
    positions.masked_scatter_(evicted, row.masked_select(fetched))
    ages.masked_scatter_(evicted, new_ages.masked_select(fetched))
    placed, notes = hit | fetched, (clock + credit) << HALF_BITS | bank.where(hit, turn) * hot_rows + place
    slot_of.put_(cell.masked_select(placed), notes.masked_select(placed).int())
    busy = spilled.any(1).nonzero()[:, 0]
    for state, updated in zip(hot[1:3], (positions, ages), strict=True):
        state[group[..., 0], evicting[:, busy, 0]] = updated[:, busy].int()
    hot.clock[:, lines[busy, 0]] = (clock[:, busy, 0] + tick & HALF_MASK).int()
    if mode.queries > 1:  # Some entries share another's fetch.
        place = (slot_of.take(cell) & HALF_MASK) % hot_rows
    return holder.where(hit, evicting), place, fetched
