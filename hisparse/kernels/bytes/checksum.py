"""Hashes bytes at the speed of memory, to one 64-bit number for each tile of 256 KiB.

A tile is a grid of 64-bit words. Its row sums and column sums are scrambled with their places and added, so
damage can hide only where it cancels in both directions, or by chance. It is no defence against forgery.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = 128, 256
TILE_WORDS = _ROWS * _COLUMNS
_ODD = 0x2545F4914F6CDD1D


@triton.jit
def _scrambled_sum(sums: tl.tensor, places: tl.tensor, ODD: tl.constexpr) -> tl.tensor:
    mixed = (sums ^ (sums >> 33 & 0x7FFFFFFF)) * (2 * places.to(tl.int64) + 1) * ODD
    return tl.sum(mixed ^ (mixed >> 33 & 0x7FFFFFFF))


@triton.jit(do_not_specialize=["count"])
def _hash_tiles_kernel(
    words: tl.tensor, out: tl.tensor, count: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ODD: tl.constexpr
) -> None:
    column = tl.arange(0, COLUMNS)
    columns, total = tl.zeros((COLUMNS,), tl.int64), tl.zeros((), tl.int64)
    for first in range(0, ROWS, 16):
        row = first + tl.arange(0, 16)
        word = (tl.program_id(0) * ROWS + row[:, None]) * COLUMNS + column[None, :]
        values = tl.load(words + word, word < count, 0)
        columns += tl.sum(values, 0)
        total += _scrambled_sum(tl.sum(values, 1), COLUMNS + row, ODD)
    tl.store(out + tl.program_id(0), total + _scrambled_sum(columns, column, ODD))


def hash_tiles_triton(words: Tensor, out: Tensor) -> None:
    """From fewer than 2^31 int64 `words` to int64 `out` [tiles], which may be pinned host memory."""
    _hash_tiles_kernel[(len(out),)](words, out, len(words), _ROWS, _COLUMNS, _ODD, num_warps=8)


def hash_tiles_torch(words: Tensor, out: Tensor) -> None:
    whole = len(words) - len(words) % TILE_WORDS
    parts = words[:whole], F.pad(words[whole:], (0, -len(words) % TILE_WORDS))
    grids = [part.view(-1, _ROWS, _COLUMNS) for part in parts]
    sums = torch.cat([torch.cat([grid.sum(1), grid.sum(2)], 1) for grid in grids])
    places = torch.arange(_COLUMNS + _ROWS, device=words.device)
    mixed = (sums ^ (sums >> 33 & 0x7FFFFFFF)) * (2 * places + 1) * _ODD
    out.copy_((mixed ^ (mixed >> 33 & 0x7FFFFFFF)).sum(1))
