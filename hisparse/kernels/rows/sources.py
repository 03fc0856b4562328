"""Lists where the rows that a prompt selects come from, by their slots in the staging buffer."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.hot import PageTables, ResolveMode
from hisparse.kernels.rows.paging import load_slots, translate
from hisparse.units import next_power_of_two, round_up


class Staging(NamedTuple):
    """Where each token's selected rows go in the staging buffer, int32 [tokens] each."""

    base: Tensor  # The first slot.
    by_position: Tensor  # 1 if a row goes to base + its position, not base + its column.


class Sources(NamedTuple):
    """For each slot of the staging buffer, where its row comes from. At most one is not -1."""

    resident: Tensor
    host: Tensor
    token: Tensor  # The token of this step that closes it.


@triton.jit(do_not_specialize=["first_token", "table_pages"])
def _sources_kernel(
    rows: tl.tensor,
    tokens: Tokens,
    staging: Staging,
    resident: tl.tensor,
    host: tl.tensor,
    slots: tl.tensor,
    out: Sources,
    first_token: int,
    table_pages: int,
    RATIO: tl.constexpr,
    PAGE: tl.constexpr,
    FROM_STEP: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Tokens that select the same row all write the same source for it."""
    column, token = tl.arange(0, BLOCK), first_token + tl.program_id(0)
    entry, position = tl.program_id(0).to(tl.int64) * K + column, tl.load(tokens.position + token)
    row = tl.load(rows + entry, column < K, -1)
    seen = (row >= 0) & (row < (position + 1) // RATIO)
    slot = tl.load(staging.base + token) + tl.where(tl.load(staging.by_position + token) != 0, row, column)
    tl.store(slots + entry, tl.where(seen, slot, -1), column < K)

    first_cell = tl.load(tokens.line + token).to(tl.int64) * table_pages
    on_device = load_slots(resident + first_cell, row, seen, PAGE)
    tl.store(out.resident + slot, on_device, on_device >= 0)
    spilled = seen & (on_device < 0)
    if FROM_STEP:
        new = spilled & (row >= tl.load(tokens.start + token) // RATIO)
        tl.store(out.token + slot, token + (row + 1) * RATIO - 1 - position, new)
        spilled &= ~new
    tl.store(out.host + slot, load_slots(host + first_cell, row, spilled, PAGE), spilled)


def find_sources_triton(
    rows: Tensor,
    first_token: int,
    tokens: Tokens,
    staging: Staging,
    size: int,
    tables: PageTables,
    mode: ResolveMode,
    from_step: bool,
) -> tuple[Tensor, Sources]:
    """Takes the selected `rows` [n, k] of a batch's tokens from `first_token` on, which fill `size` slots.

    Returns their slots, with -1 for a row that its token cannot see yet. A row that many tokens select is
    listed once. With `from_step`, a new row is not read from the host.
    """
    rows, k = rows.contiguous(), rows.shape[1]
    # Triton would compile the kernel again for each alignment.
    slots, out = (
        torch.empty_like(rows),
        Sources(*rows.new_full((3, round_up(size, 4)), -1)[:, :size].unbind()),
    )
    _sources_kernel[(rows.shape[0],)](
        *(rows, tokens, staging, tables.resident, tables.host, slots, out, first_token, tables.host.shape[1]),
        *(mode.ratio, mode.page_rows, from_step, k, next_power_of_two(k)),
    )
    return slots, out


def find_sources_torch(
    rows: Tensor,
    first_token: int,
    tokens: Tokens,
    staging: Staging,
    size: int,
    tables: PageTables,
    mode: ResolveMode,
    from_step: bool,
) -> tuple[Tensor, Sources]:
    own, k = slice(first_token, first_token + len(rows)), rows.shape[1]
    seen = (rows >= 0) & (rows < (tokens.position[own, None] + 1) // mode.ratio)
    column = torch.arange(k, dtype=torch.int32, device=rows.device)
    offsets = torch.where(staging.by_position[own, None] != 0, rows, column)
    slots = torch.where(seen, staging.base[own, None] + offsets, -1)

    # For each slot, any one of the entries that name it. -1 names the spare place at the end.
    entry = rows.new_full((size + 1,), -1)
    entry[slots.flatten()] = torch.arange(slots.numel(), dtype=torch.int32, device=rows.device)
    used, entry = entry[:-1] >= 0, entry[:-1].clamp_min(0)
    token, row = entry // k + first_token, torch.where(used, rows.flatten()[entry], -1)
    line, position, start = (column[token] for column in tokens)
    resident, host = (
        translate(table, line, row[:, None], mode.page_rows)[:, 0] for table in (tables.resident, tables.host)
    )
    new = (resident < 0) & (row >= start // mode.ratio) & from_step
    closing = torch.where(new, token + (row + 1) * mode.ratio - 1 - position, -1)
    return slots, Sources(resident, host.masked_fill_((resident >= 0) | new, -1), closing)
