"""Products with weights that stay quantised in memory: for one matrix, or grouped by expert.

Weights are widened tile by tile to the type of the activations, which are not quantised.
"""

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.codec import e4m3_to_float
from hisparse.units import ceil_div

MXFP4_BLOCK = 32
Encoding = Literal["dense", "fp8", "mxfp4"]


class Matrices(NamedTuple):
    """One or more [rows, columns] weights of the same encoding, stacked and contiguous.

    dense: floating-point `values`, and no scales.
    fp8: e4m3 `values`, with a float32 scale for each `block`. The last blocks may be short.
    mxfp4: uint8 `values` of two e2m1 each, the even column in the low half, with a ue8m0 byte for each
        block of 1 x 32.
    """

    values: Tensor
    scales: Tensor | None = None
    block: tuple[int, int] = (1, 1)  # Its columns are a power of two.

    @property
    def encoding(self) -> Encoding:
        return "dense" if self.scales is None else "mxfp4" if self.values.dtype == torch.uint8 else "fp8"

    def dense(self, index: int, dtype: torch.dtype) -> Tensor:
        values = self.values[index]
        if self.scales is None:
            return values.to(dtype)
        scales = self.scales[index]
        if self.encoding == "mxfp4":
            nibbles = torch.stack([values & 15, values >> 4], -1).flatten(1)
            # With its bits moved into place, an e2m1 number is an e4m3 number 64 times smaller.
            widened = e4m3_to_float((nibbles & 7) << 2 | (nibbles & 8) << 4) * 64
            scales = (scales.int() << 23).view(torch.float32)
        else:
            widened = e4m3_to_float(values)
        rows, columns = widened.shape
        scales = scales.repeat_interleave(self.block[0], 0)[:rows].repeat_interleave(self.block[1], 1)
        return (widened * scales[:, :columns]).to(dtype)


class Dispatch(NamedTuple):
    """(Token, choice) pairs sorted by expert: expert e has `pairs[starts[e]:starts[e + 1]]`."""

    pairs: Tensor
    starts: Tensor

    @classmethod
    def of(cls, experts: Tensor, count: int) -> "Dispatch":
        ordered, pairs = experts.flatten().sort(stable=True)
        bounds = torch.arange(count + 1, dtype=ordered.dtype, device=ordered.device)
        return cls(pairs, torch.searchsorted(ordered, bounds, out_int32=True))


class _Tile(NamedTuple):
    encoding: str
    scale_rows: int
    scale_columns: int
    rows: int
    columns: int
    tokens: int


@triton.jit
def _widen_e2m1(nibbles: tl.tensor) -> tl.tensor:
    """With its bits moved into place, an e2m1 number is a float32 number 2^126 times smaller."""
    return ((nibbles & 7) << 22 | (nibbles & 8) << 28).to(tl.float32, bitcast=True) * 8.507059173023462e37


@triton.jit
def _load_weights(
    values: tl.tensor,
    scales: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    tile: _Tile,
) -> tl.tensor:
    """A tile from column `first` on. `values` and `scales` point at the start of each of its rows."""
    if tile.encoding == "mxfp4":
        byte = first // 2 + tl.arange(0, tile.columns // 2)[None, :]
        packed = tl.load(values + byte, present & (byte < COLUMNS // 2), 0).to(tl.int32)
        weights = tl.interleave(_widen_e2m1(packed), _widen_e2m1(packed >> 4))
    else:
        column = first + tl.arange(0, tile.columns)[None, :]
        weights = tl.load(values + column, present & (column < COLUMNS), 0.0)
    if scales is not None:
        span: tl.constexpr = min(tile.scale_columns, tile.columns)
        column = first + span * tl.arange(0, tile.columns // span)[None, :]
        scale = tl.load(scales + column // tile.scale_columns, present & (column < COLUMNS), 0)
        if tile.encoding == "mxfp4":
            scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        spread = tl.broadcast_to(scale[:, :, None], (tile.rows, tile.columns // span, span))
        weights = weights.to(tl.float32) * tl.reshape(spread, (tile.rows, tile.columns))
    return weights


@triton.jit(do_not_specialize=["tokens"])
def _matmul_kernel(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    dispatch: Dispatch,
    out: tl.tensor,
    tokens: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOICES: tl.constexpr,
    tile: _Tile,
) -> None:
    row = tl.program_id(0) * tile.rows + tl.arange(0, tile.rows)
    present = row < ROWS // GROUPS
    if dispatch is None:
        matrix, group, begin, end = 0, tl.program_id(2), 0, tokens
    else:
        matrix, group = tl.program_id(2).to(tl.int64), 0
        begin, end = tl.load(dispatch.starts + matrix), tl.load(dispatch.starts + matrix + 1)
    row += group * (ROWS // GROUPS)
    row_values = values + (matrix * ROWS + row.to(tl.int64))[:, None] * (
        COLUMNS // 2 if tile.encoding == "mxfp4" else COLUMNS
    )
    row_scales = None
    if scales is not None:
        scale_row = matrix * ((ROWS + tile.scale_rows - 1) // tile.scale_rows) + row // tile.scale_rows
        row_scales = scales + scale_row[:, None] * ((COLUMNS + tile.scale_columns - 1) // tile.scale_columns)
    for first_token in range(begin + tl.program_id(1) * tile.tokens, end, tl.num_programs(1) * tile.tokens):
        place = first_token + tl.arange(0, tile.tokens)
        pair = place.to(tl.int64) if dispatch is None else tl.load(dispatch.pairs + place, place < end, 0)
        inputs = x + (pair // CHOICES * GROUPS + group)[:, None] * COLUMNS
        # Weights are the left operand, which the matrix unit can take from registers.
        total = tl.zeros((tile.rows, tile.tokens), tl.float32)
        for first in range(0, COLUMNS, tile.columns):
            column = first + tl.arange(0, tile.columns)[None, :]
            activations = tl.load(inputs + column, (place < end)[:, None] & (column < COLUMNS), 0.0)
            weights = _load_weights(row_values, row_scales, present[:, None], first, COLUMNS, tile)
            total = tl.dot(
                weights.to(activations.dtype), tl.trans(activations), total, input_precision="ieee"
            )
        tl.store(out + pair[None, :] * ROWS + row[:, None], total, present[:, None] & (place < end)[None, :])


def _launch(x: Tensor, weights: Matrices, dispatch: Dispatch | None, groups: int) -> Tensor:
    count, rows, _ = weights.values.shape
    results = len(x) if dispatch is None else len(dispatch.pairs)
    per_matrix = ceil_div(results, count)
    if x.dtype == torch.float32:
        shape, warps = (32, 32, 16), 4
    elif per_matrix <= 256:
        shape, warps = (64, 128, 16 if per_matrix <= 16 else 64), 4
    else:
        shape, warps = (128, 64, 128), 8
    tile = _Tile(weights.encoding, *weights.block, *shape)
    out = x.new_empty((results, rows))
    grid = (ceil_div(rows // groups, tile.rows), min(ceil_div(per_matrix, tile.tokens), 1024), count * groups)
    _matmul_kernel[grid](
        x.contiguous(),
        weights.values,
        weights.scales,
        dispatch,
        out,
        results,
        ROWS=rows,
        COLUMNS=x.shape[1] // groups,
        GROUPS=groups,
        CHOICES=results // len(x),
        tile=_Tile(*map(tl.constexpr, tile)),
        num_warps=warps,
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
    out = x.new_empty((len(dispatch.pairs), weights.values.shape[1]))
    for expert, pairs in enumerate(dispatch.pairs.split(dispatch.starts.diff().tolist())):
        if len(pairs):
            out[pairs] = x[pairs // (len(out) // len(x))] @ weights.dense(expert, x.dtype).T
    return out
