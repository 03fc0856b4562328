"""Exact top-k of each token's scores.

A first pass folds the scores into a few thousand columns. The k-th largest of their maxima is a lower bound
on the k-th score. A second reads only the columns that reach the bound and keeps the scores that do,
usually under 2k of them. The exact choice is made among those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.paging import load_slots, translate
from hisparse.layout.layout import PAGE_ROWS
from hisparse.units import next_power_of_two

_PASS_SCORES = 4096  # Scores that a program reads at once.
_GATHERED_SCORES = 8192  # The same in the second pass, which then seldom waits for memory twice.
_WARPS = 8
_NEAR = tl.constexpr(1 << 24)  # Keys so far apart are those of a score and a quarter of it.
_LOWEST = tl.constexpr(-(1 << 31))
_PAGE = tl.constexpr(PAGE_ROWS)


@triton.jit
def _keys(score: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Scores as int32 of the same order. Both zeros are equal, and NaN counts as minus infinity."""
    bits = tl.where(score == score, score, float("-inf")).to(tl.int32, bitcast=True)
    return tl.where(mask, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _LOWEST)


@triton.jit
def _load_candidates(
    scores: tl.tensor, candidates: tl.tensor, place: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    index = tl.load(candidates + place, place < count, 0)
    return index, _keys(tl.load(scores + index, place < count, 0.0), place < count)


@triton.jit
def _count_from(
    bound: tl.tensor, keys: tl.tensor, scores: tl.tensor, candidates: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """How many candidates reach `bound`. The first of them are at hand in `keys`."""
    reached = (keys >= bound).to(tl.int32)
    for first in range(keys.shape[0], count, keys.shape[0]):
        _, more = _load_candidates(scores, candidates, first + tl.arange(0, keys.shape[0]), count)
        reached += (more >= bound).to(tl.int32)
    return tl.sum(reached)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounded up, and with no overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _bisect(
    keys: tl.tensor,
    scores: tl.tensor,
    candidates: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    K: tl.constexpr,
    slack: tl.constexpr,
) -> tl.tensor:
    """A bound that K to K + `slack` candidates reach or, if ties allow none, the K-th largest.

    At least K reach `low`, and none exceeds `high`. The bound is usually near that, so it is tried first.
    """
    trial = tl.maximum(_middle(low, high), tl.maximum(high, _LOWEST + _NEAR) - _NEAR)
    while low < high:
        reached = _count_from(trial, keys, scores, candidates, count)
        low = tl.where(reached >= K, trial, low)
        high = tl.where(reached < K, trial - 1, tl.where(reached <= K + slack, trial, high))
        trial = _middle(low, high)
    return low


@triton.jit
def _emit(out: tl.tensor, index: tl.tensor, mask: tl.tensor, pages: tl.tensor, present: tl.tensor) -> None:
    if pages is not None:
        index = load_slots(pages, index, mask & present, _PAGE)
    tl.store(out, tl.where(present, index, -1), mask)


@triton.jit
def _top_k_kernel(
    all_scores: tl.tensor,
    tokens: Tokens,
    table: tl.tensor,
    scratch: tl.tensor,
    all_out: tl.tensor,
    width: int,
    table_pages: int,
    RATIO: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    FOLD: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    scores, columns, out = (
        all_scores + token * width,
        scratch + token * (FOLD * BLOCK + width),
        all_out + token * K,
    )
    candidates = columns + FOLD * BLOCK
    length = tl.minimum((tl.load(tokens.position + token) + 1) // RATIO, width)
    pages = None
    if table is not None:
        pages = table + tl.load(tokens.line + token).to(tl.int64) * table_pages
    lane = tl.max_contiguous(tl.arange(0, BLOCK), 1)
    if length <= K:
        _emit(out + lane, lane, lane < K, pages, lane < length)
    else:
        # Loads are masked by the width, which the compiler knows to be a whole number of vectors.
        wide = tl.arange(0, FOLD * BLOCK)
        maxima = tl.full((FOLD * BLOCK,), _LOWEST, tl.int32)
        for first in tl.range(0, length, FOLD * BLOCK, loop_unroll_factor=4):
            loaded = tl.load(scores + first + wide, first + wide < width, 0.0)
            maxima = tl.maximum(maxima, _keys(loaded, first + wide < length))
        best = tl.max(maxima)
        bound = _bisect(maxima, scores, candidates, 0, tl.full((), _LOWEST, tl.int32), best, K, K // 4)
        reaches = (maxima >= bound).to(tl.int32)
        tl.store(columns + tl.cumsum(reaches, 0) - 1, wide, reaches > 0)
        count, column_count = 0, tl.sum(reaches)
        tl.debug_barrier()
        for first in range(0, tl.cdiv(length, FOLD * BLOCK) * column_count, GATHER):
            place = first + tl.arange(0, GATHER)
            index = place // column_count * (FOLD * BLOCK) + tl.load(columns + place % column_count)
            exists = index < length
            kept = exists & (_keys(tl.load(scores + index, exists, 0.0), exists) >= bound)
            tl.store(candidates + count + tl.cumsum(kept.to(tl.int32), 0) - 1, index, kept)
            count += tl.sum(kept.to(tl.int32))
        tl.debug_barrier()
        _, keys = _load_candidates(scores, candidates, lane, count)
        threshold = _bisect(keys, scores, candidates, count, bound, best, K, 0)
        ties = K - _count_from(threshold + 1, keys, scores, candidates, count)
        written = 0
        for first in range(0, count, BLOCK):
            index, more = _load_candidates(scores, candidates, first + lane, count)
            tied = more == threshold
            chosen = (more > threshold) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties))
            _emit(out + written + tl.cumsum(chosen.to(tl.int32), 0) - 1, index, chosen, pages, chosen)
            written += tl.sum(chosen.to(tl.int32))
            ties = tl.maximum(ties - tl.sum(tied.to(tl.int32)), 0)


def top_k_triton(scores: Tensor, tokens: Tokens, ratio: int, k: int, table: Tensor | None = None) -> Tensor:
    """The k best visible rows of contiguous float32 `scores` [tokens, width], as int32 [tokens, k].

    Rows come in ascending order, then -1; ties go to the lowest row. With a page `table` [lines, pages]
    the result holds the rows' slots.
    """
    out = scores.new_empty((len(scores), k), dtype=torch.int32)
    block = max(next_power_of_two(2 * k), 128)
    fold = max(_PASS_SCORES // block, 1)
    _top_k_kernel[(len(scores),)](
        scores,
        tokens,
        table,
        out.new_empty((len(scores), fold * block + scores.shape[1])),
        out,
        scores.shape[1],
        0 if table is None else table.shape[1],
        RATIO=ratio,
        K=k,
        BLOCK=block,
        FOLD=fold,
        GATHER=_GATHERED_SCORES,
        num_warps=_WARPS,
    )
    return out


def top_k_torch(scores: Tensor, tokens: Tokens, ratio: int, k: int, table: Tensor | None = None) -> Tensor:
    scores = scores[:, : (int(tokens.position.max()) + 1) // ratio]
    width = scores.shape[1]
    row = torch.arange(width, device=scores.device)
    visible = row < ((tokens.position + 1) // ratio)[:, None]
    bits = torch.where(visible & (scores == scores), scores, -torch.inf).view(torch.int32).long()
    # With the row in its low half, no two keys tie.
    keys = (torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits) << 32) - row
    best = keys.topk(min(k, width), sorted=False).indices.sort().values
    rows = torch.where(visible.gather(1, best), best, -1).int()
    rows = torch.nn.functional.pad(rows, (0, k - rows.shape[1]), value=-1)
    return rows if table is None else translate(table, tokens.line, rows)
