"""Drops the hot rows of rejected drafts, which will be written again."""

import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.banks import bank_line, bank_lines
from hisparse.layout.layout import BORROWED_BANKS

_BLOCK = 2048


@triton.jit(
    do_not_specialize=["group_stride", "line_stride", "hot_rows", "ratio"],
    do_not_specialize_on_alignment=["position_of", "lines", "kept_tokens"],
)
def _forget_kernel(
    position_of: tl.tensor,
    borrowed: tl.tensor,
    lines: tl.tensor,
    kept_tokens: tl.tensor,
    group_stride: int,
    line_stride: int,
    hot_rows: int,
    ratio: int,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each request, group and bank."""
    request, group = tl.program_id(0), tl.program_id(1).to(tl.int64)
    holder = bank_line(borrowed, tl.load(lines + request), tl.program_id(2))
    kept_rows = tl.load(kept_tokens + request) // ratio
    if holder >= 0:
        positions = position_of + group * group_stride + holder * line_stride
        for first in range(0, hot_rows, BLOCK):
            place = first + tl.arange(0, BLOCK)
            tl.store(positions + place, -1, tl.load(positions + place, place < hot_rows, -1) >= kept_rows)


def forget_triton(
    position_of: Tensor, borrowed: Tensor, lines: Tensor, kept_tokens: Tensor, ratio: int
) -> None:
    """Frees the slots of rows after each request's `kept_tokens`, in all banks of its one of `lines`."""
    groups, _, hot_rows = position_of.shape
    _forget_kernel[len(lines), groups, 1 + BORROWED_BANKS](
        position_of, borrowed, lines, kept_tokens, *position_of.stride()[:2], hot_rows, ratio, _BLOCK
    )


def forget_torch(
    position_of: Tensor, borrowed: Tensor, lines: Tensor, kept_tokens: Tensor, ratio: int
) -> None:
    banks = bank_lines(borrowed, lines)
    request, bank = (banks >= 0).nonzero(as_tuple=True)
    positions = position_of[:, holder := banks[request, bank]]
    position_of[:, holder] = positions.masked_fill(positions >= kept_tokens[request, None] // ratio, -1)
