"""A hot buffer is made of equal *banks*: that of its own line, and those that it borrows from free lines.

A hot slot counts through all of them. A row is found in any bank, but each resolve evicts from one, in turn.
Any one has room for a whole selection, so a larger buffer makes eviction no dearer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.chain import load_early
from hisparse.kernels.rows.eviction import STEP_AGE
from hisparse.layout.layout import BORROWED_BANKS

_BORROWED, _STEP_AGE = tl.constexpr(BORROWED_BANKS), tl.constexpr(STEP_AGE)


@triton.jit
def bank_line(borrowed: tl.tensor, line: tl.tensor, bank: tl.tensor) -> tl.tensor:
    """The line that has each `bank` of a request's buffer, or -1. No load waits for `bank`."""
    found = tl.where(bank == 0, line.to(tl.int32), -1)
    for place in tl.static_range(_BORROWED):
        found = tl.where(bank == place + 1, load_early(borrowed + line * _BORROWED + place), found)
    return found.to(tl.int64)


@triton.jit
def evicting_bank(borrowed: tl.tensor, line: tl.tensor, clock: tl.tensor) -> tl.tensor:
    banks = 1
    for place in tl.static_range(_BORROWED):
        banks += (load_early(borrowed + line * _BORROWED + place) >= 0).to(tl.int32)
    return clock // _STEP_AGE % banks


def bank_lines(borrowed: Tensor, line: Tensor) -> Tensor:
    """int64 [requests, banks] for `line` [requests]: each one's own, its lenders, and then -1."""
    return torch.cat([line[:, None], borrowed.index_select(0, line)], 1).long()


def evicting_banks(lines: Tensor, clock: Tensor) -> Tensor:
    """`evicting_bank` for `bank_lines` and `clock` [groups, requests, 1]."""
    return clock // STEP_AGE % (lines >= 0).sum(1, keepdim=True)
