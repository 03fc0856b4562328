"""Products with weights that stay quantised in memory: for one matrix, or grouped by expert.

Weights are widened tile by tile to the type of the activations, which are not quantised.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels import gpu
from hisparse.kernels.body.experts import Dispatch
from hisparse.kernels.body.matrices import MXFP4_SHRINK, MXFP4_SPAN, Matrices, widen_mxfp4, widen_nvfp4
from hisparse.kernels.rows.chain import await_previous, chaining
from hisparse.units import ceil_div

_SHRINK = tl.constexpr(MXFP4_SHRINK)
_SUM_BLOCK = 1024
_TOKEN_BLOCKS = (16, 32, 64, 96, 128, 192, 256)


class _Tiling(NamedTuple):
    rows: int
    columns: int
    tokens: int  # A power of two, or three times one: then the tile has two parts, which share the weights.
    splits: int  # Of the columns among programs, when there are too few tiles to fill the GPU.
    warps: int
    stages: int


class _Problem(NamedTuple):
    encoding: str
    rows: int
    columns: int
    groups: int
    choices: int
    scale_rows: int
    scale_columns: int


@triton.jit
def _load_cells(
    cells: tl.tensor, row: tl.tensor, first: tl.tensor, SPAN: tl.constexpr, problem: _Problem, tile: _Tiling
) -> tl.tensor:
    """A tile's part of a matrix that has one cell for each SPAN columns."""
    across: tl.constexpr = problem.columns // SPAN
    cell = first // tile.columns * (tile.columns // SPAN) + tl.arange(0, tile.columns // SPAN)[None, :]
    pointers = cells + row.to(tl.int64) * across + cell
    return tl.load(pointers) if problem.columns % tile.columns == 0 else tl.load(pointers, cell < across, 0.0)


@triton.jit
def _load_weights(
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    PART: tl.constexpr,
    problem: _Problem,
    tile: _Tiling,
) -> tl.tensor:
    """The tile of `row` [rows, 1] from column `first` on. MXFP4 comes in four parts, a block each."""
    if problem.encoding == "mxfp4":
        place = first // tile.columns * problem.rows + row
        words = tl.load(values + place * 32 + tl.arange(0, 32)[None, :])
        weights = widen_mxfp4(words, tl.load(scales + place), PART)
    elif problem.encoding == "nvfp4":
        pairs = _load_cells(values, row, first, 2, problem, tile)
        weights = widen_nvfp4(pairs, _load_cells(scales, row, first, problem.scale_columns, problem, tile))
    else:
        column = first + tl.arange(0, tile.columns)[None, :]
        whole: tl.constexpr = problem.columns % tile.columns == 0
        pointers = values + row.to(tl.int64) * problem.columns + column
        weights = tl.load(pointers) if whole else tl.load(pointers, column < problem.columns, 0.0)
        if scales is not None:
            across: tl.constexpr = (problem.columns + problem.scale_columns - 1) // problem.scale_columns
            scale = tl.load(scales + row // problem.scale_rows * across + first // problem.scale_columns)
            weights = weights.to(tl.float32) * scale
    return weights


@triton.jit
def _pairs(
    dispatch: Dispatch, first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The lines of the result for COUNT places from `first` on, and which of them exist."""
    place = first + tl.arange(0, COUNT)
    pairs = place if dispatch is None else tl.load(dispatch.pairs + place, place < end, 0)
    return pairs.to(tl.int64), place < end


@triton.jit
def _multiply(
    weights: tl.tensor,
    x: tl.tensor,
    column: tl.tensor,
    pairs: tl.tensor,
    inside: tl.tensor,
    total: tl.tensor,
    problem: _Problem,
    tile: _Tiling,
) -> tl.tensor:
    mask = inside[:, None]
    if problem.columns % tile.columns != 0:
        mask &= column < problem.columns
    lines = pairs.to(tl.int32) // problem.choices
    activations = tl.load(
        x + lines.to(tl.int64)[:, None] * (problem.groups * problem.columns) + column, mask, 0.0
    )
    # Weights are the left operand, which the matrix unit can take from registers.
    return tl.dot(weights, tl.trans(activations), total, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens"])
def _matmul_kernel(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    dispatch: Dispatch,
    out: tl.tensor,
    tokens: int,
    value_stride: int,
    scale_stride: int,
    problem: _Problem,
    tile: _Tiling,
) -> None:
    # Programs that share weights are neighbours, so all but the first read them from the cache.
    group_rows: tl.constexpr = problem.rows // problem.groups
    split, group = tl.program_id(2) % tile.splits, tl.program_id(2) // tile.splits
    begin, end = 0, tokens
    if dispatch is not None:
        begin, end = tl.load(dispatch.starts + group), tl.load(dispatch.starts + group + 1)
        values += group.to(tl.int64) * value_stride
        if scales is not None:
            scales += group.to(tl.int64) * scale_stride
        if factors is not None:
            factors += group
        group = 0
    row = tl.program_id(1) * tile.rows + tl.arange(0, tile.rows)[:, None]
    present = row < group_rows
    if group_rows % tile.rows != 0:
        row = tl.minimum(row, group_rows - 1)
    row += group * group_rows
    steps: tl.constexpr = (problem.columns + tile.columns - 1) // tile.columns // tile.splits
    width: tl.constexpr = 32 if problem.encoding == "mxfp4" else tile.columns
    most: tl.constexpr = tile.tokens if tile.tokens % 3 else tile.tokens // 3 * 2
    x += group * problem.columns
    out += split.to(tl.int64) * tokens * problem.rows
    begin += tl.program_id(0) * tile.tokens
    # This loop seldom repeats, and what would be hoisted out of it costs a third of the registers.
    for first_token in tl.range(begin, end, tl.num_programs(0) * tile.tokens, disable_licm=True):
        pairs, inside = _pairs(dispatch, first_token, end, most)
        total = tl.zeros((tile.rows, most), tl.float32)
        if most < tile.tokens:
            more_pairs, more_inside = _pairs(dispatch, first_token + most, end, most // 2)
            more = tl.zeros((tile.rows, most // 2), tl.float32)
        for step in range(steps):
            first = (split * steps + step) * tile.columns
            for part in tl.static_range(tile.columns // width):
                weights = _load_weights(values, scales, row, first, part, problem, tile).to(
                    x.dtype.element_ty
                )
                column = first + part * width + tl.arange(0, width)[None, :]
                total = _multiply(weights, x, column, pairs, inside, total, problem, tile)
                if most < tile.tokens:
                    more = _multiply(weights, x, column, more_pairs, more_inside, more, problem, tile)
        if factors is not None:
            total *= tl.load(factors)
            if most < tile.tokens:
                more *= tl.load(factors)
        factor: tl.constexpr = _SHRINK if problem.encoding == "mxfp4" else 1.0
        tl.store(out + pairs[None, :] * problem.rows + row, total * factor, present & inside[None, :])
        if most < tile.tokens:
            tl.store(
                out + more_pairs[None, :] * problem.rows + row, more * factor, present & more_inside[None, :]
            )


@triton.jit
def _sum_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    size: int,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + part * size + place, place < size, 0.0)
    tl.store(out + place, total, place < size)


def _tiling(problem: _Problem, dtype: torch.dtype, tokens: int, matrices: int, target: gpu.Gpu) -> _Tiling:
    """`tokens` is the mean for each of the `matrices`."""
    # Every block of tokens widens the weights again, so one should hold all that an expert is likely to get.
    # One matrix's tokens are divided evenly, or 257 would cost as much as 512.
    evenly = ceil_div(tokens, ceil_div(tokens, _TOKEN_BLOCKS[-1]))
    likely = tokens + 2 * math.isqrt(tokens) + 1 if matrices > 1 else evenly
    block = next((size for size in _TOKEN_BLOCKS if size >= likely), _TOKEN_BLOCKS[-1])
    if dtype == torch.float32:
        rows, columns, block, warps, stages = 32, 32, 16, 4, 2
    elif problem.encoding == "mxfp4":
        block = min(block, 64 if target.has_tensor_memory else 128)  # Each part takes its own columns there.
        rows, warps = (256, 8) if block > 64 else (128 if matrices > 1 else 64, 4)
        columns, stages = MXFP4_SPAN, 4 if block == 32 else 3
    elif block == 192:
        rows, columns, warps, stages = 64, 64, 4, 3
    elif block <= 32:
        rows, columns, warps, stages = 64, 128, 4, 4
    else:
        rows, columns, warps, stages = 128, 128 if block <= 64 else 64, 8, 3
    if problem.encoding in ("fp8", "mxfp4"):
        columns = MXFP4_SPAN if problem.encoding == "mxfp4" else min(columns, problem.scale_columns)
    tiles, steps = ceil_div(problem.rows, rows) * ceil_div(tokens, block), ceil_div(problem.columns, columns)
    splits = 1
    while (
        matrices == 1 and tiles * splits * warps < 1024 and steps % (2 * splits) == 0 and steps >= 8 * splits
    ):
        splits *= 2
    return _Tiling(rows, columns, block, splits, warps, stages)


def _launch(x: Tensor, weights: Matrices, dispatch: Dispatch | None, groups: int) -> Tensor:
    count, rows, columns = weights.shape
    results = len(x) if dispatch is None else len(dispatch.pairs)
    problem = _Problem(weights.encoding, rows, columns, groups, results // len(x), *weights.block)
    tokens = ceil_div(results, count)
    tile = _tiling(problem, x.dtype, tokens, count, gpu.describe(x))
    parts = out = x.new_empty((results, rows))
    if tile.splits > 1:
        parts = x.new_empty((tile.splits, results, rows), dtype=torch.float32)
    grid = (ceil_div(tokens, tile.tokens), ceil_div(rows // groups, tile.rows), count * groups * tile.splits)
    _matmul_kernel[grid](
        x.contiguous(),
        weights.values,
        weights.scales,
        weights.factors,
        dispatch,
        parts,
        results,
        weights.values[0].numel(),
        0 if weights.scales is None else weights.scales[0].numel(),
        _Problem(*map(tl.constexpr, problem)),
        _Tiling(*map(tl.constexpr, tile)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if tile.splits > 1:
        _sum_kernel[(ceil_div(out.numel(), _SUM_BLOCK),)](
            parts, out, out.numel(), tile.splits, _SUM_BLOCK, **chaining(out)
        )
    return out


def linear_triton(x: Tensor, weight: Matrices, groups: int = 1) -> Tensor:
    """x [tokens, groups x columns] times one transposed weight, whose g-th rows see the g-th inputs."""
    if weight.encoding == "dense":  # cuBLAS is faster.
        return linear_torch(x, weight, groups)
    return _launch(x, weight, None, groups)


def linear_torch(x: Tensor, weight: Matrices, groups: int = 1) -> Tensor:
    dense = weight.dense(0, x.dtype)
    if groups == 1:
        return x @ dense.T
    by_group = x.unflatten(1, (groups, -1)).transpose(0, 1)
    return (by_group @ dense.unflatten(0, (groups, -1)).mT).transpose(0, 1).flatten(1)


def grouped_triton(x: Tensor, weights: Matrices, dispatch: Dispatch) -> Tensor:
    """Each pair's input times its expert's weight, [pairs, rows]. `x` has a line per token or per pair."""
    return _launch(x, weights, dispatch, 1)


def grouped_torch(x: Tensor, weights: Matrices, dispatch: Dispatch) -> Tensor:
    """Widens one expert at a time. It reads the counts on the CPU, so a graph cannot capture it."""
    out = x.new_empty((len(dispatch.pairs), weights.shape[1]))
    for expert, pairs in enumerate(dispatch.pairs.split(dispatch.starts.diff().tolist())):
        if len(pairs):
            out[pairs] = x[pairs // (len(out) // len(x))] @ weights.dense(expert, x.dtype).T
    return out
