"""Finds where the rows that a step closes belong, from positions that only the device may know."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.paging import load_slots, translate
from hisparse.layout.layout import PAGE_ROWS

_BLOCK = 256


class NewRows(NamedTuple):
    """For each token, int32: the row that it closes, and that row's slots. -1 is none."""

    numbers: Tensor
    host: Tensor
    device: Tensor  # [groups, tokens]

    def cut(self, tokens: slice) -> "NewRows":
        return NewRows(self.numbers[tokens], self.host[tokens], self.device[:, tokens])


@triton.jit(do_not_specialize=["count", "table_pages", "group_stride"])
def _new_slots_kernel(
    tokens: Tokens,
    resident: tl.tensor,
    host: tl.tensor,
    out: NewRows,
    count: int,
    table_pages: int,
    group_stride: int,
    RATIO: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, group = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    position = tl.load(tokens.position + token, token < count, -1)
    first_cell = tl.load(tokens.line + token, token < count, 0).to(tl.int64) * table_pages
    is_new = position >= tl.maximum(tl.load(tokens.start + token, token < count, 0), 0)
    closes, row = is_new & (position % RATIO == RATIO - 1), position // RATIO
    on_device = load_slots(resident + first_cell, row, closes, PAGE)
    tl.store(out.device + group * group_stride + token, on_device, token < count)
    if group == 0:
        tl.store(out.numbers + token, tl.where(closes, row, -1), token < count)
        tl.store(out.host + token, load_slots(host + first_cell, row, closes, PAGE), token < count)


def new_slots_triton(
    tokens: Tokens, resident: Tensor, host: Tensor, ratio: int, out: NewRows, page_rows: int = PAGE_ROWS
) -> None:
    """Fills `out` through two page tables of one shape. Every group gets the resident slot."""
    groups, count = out.device.shape
    _new_slots_kernel[triton.cdiv(count, _BLOCK), groups](
        tokens, resident, host, out, count, host.shape[1], out.device.stride(0), ratio, page_rows, _BLOCK
    )


def new_slots_torch(
    tokens: Tokens, resident: Tensor, host: Tensor, ratio: int, out: NewRows, page_rows: int = PAGE_ROWS
) -> None:
    position, is_new = tokens.position, tokens.position >= tokens.start.clamp_min(0)
    out.numbers.copy_(torch.where(is_new & (position % ratio == ratio - 1), position // ratio, -1))
    for table, slots in ((host, out.host), (resident, out.device)):
        slots.copy_(translate(table, tokens.line, out.numbers[:, None], page_rows)[:, 0])
