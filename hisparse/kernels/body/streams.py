"""The residual of several streams: how a sub-block reads them, and how its output joins them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.attention.rope import Norm, normalise
from hisparse.kernels.rows.chain import await_previous, chaining
from hisparse.units import ceil_div, next_power_of_two, round_up

_WRITE_BLOCK = 1024
_TERMS = tl.constexpr(3)  # So many bfloat16 numbers hold all the bits of a float32 one.


class Mixer(NamedTuple):
    """With S streams, `projection` gives S read weights, then S write weights and an S x S matrix.

    The model's head only reads, and has just the first S. The other tensors are float32.
    """

    projection: Tensor  # From `as_terms`.
    base: Tensor
    scale: Tensor  # One for each of the three parts.
    eps: float
    rounds: int  # Of Sinkhorn normalisation.
    norm: Norm  # Of the sub-block's input. Its eps also serves to normalise the streams.


class _Tiling(NamedTuple):
    """Of the projection."""

    tokens: int
    columns: int
    spans: int  # A few tokens cannot fill the GPU, so their streams are cut into spans.
    stages: int


def as_terms(weights: Tensor) -> Tensor:
    """float32 weights as a stack of bfloat16 ones whose sum they are, which the matrix unit can take."""
    terms = []
    for _ in range(_TERMS.value):
        terms.append(weights.bfloat16())
        weights = weights - terms[-1]
    return torch.stack(terms)


@triton.jit(do_not_specialize=["tokens"])
def _project_kernel(
    streams: tl.tensor,
    projection: tl.tensor,
    out: tl.tensor,
    tokens: int,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One span's share of the projections, and in the place after them, of the sum of squares."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    output = tl.arange(0, BLOCK)[None, :]
    total, squares = tl.zeros((TOKENS, BLOCK), tl.float32), tl.zeros((TOKENS, COLUMNS), tl.float32)
    for first in range(0, SPAN, COLUMNS):
        column = tl.program_id(1) * SPAN + first + tl.arange(0, COLUMNS)
        values = tl.load(streams + token * WIDTH + column[None, :], (token < tokens) & (column < WIDTH), 0.0)
        inside = (output < OUTPUTS) & (column < WIDTH)[:, None]
        for term in tl.static_range(_TERMS):
            weights = tl.load(projection + (term * OUTPUTS + output) * WIDTH + column[:, None], inside, 0.0)
            total = tl.dot(values, weights.to(values.dtype), total, input_precision="ieee")
        squares += values.to(tl.float32) * values.to(tl.float32)
    total = tl.where(output == OUTPUTS, tl.sum(squares, 1, keep_dims=True), total)
    tl.store(out + (token * tl.num_programs(1) + tl.program_id(1)) * BLOCK + output, total, token < tokens)


@triton.jit
def _sum_spans(first: tl.tensor, mask: tl.tensor, SPANS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    spans = tl.arange(0, SPANS)[None, None, :] * BLOCK
    return tl.sum(tl.load(first[:, :, None] + spans, mask[:, :, None], 0.0), 2)


@triton.jit
def _read_streams_kernel(
    streams: tl.tensor,
    projected: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    eps: float,
    norm: Norm,
    out: tl.tensor,
    mixing: tl.tensor,
    ROUNDS: tl.constexpr,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPANS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    STREAM_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    own, stream = projected + token * (SPANS * OUTPUT_BLOCK), tl.arange(0, STREAM_BLOCK)[:, None]
    real = stream < STREAMS
    squares = tl.sum(tl.load(own + OUTPUTS + tl.arange(0, SPANS) * OUTPUT_BLOCK))
    inverse_rms = tl.rsqrt(squares / (STREAMS * HIDDEN) + norm.eps)
    if tl.program_id(1) == 0:
        element = tl.arange(0, BLOCK)[None, :]
        values = tl.load(
            streams + (token * STREAMS + stream) * HIDDEN + element, real & (element < HIDDEN), 0.0
        )
        read = _sum_spans(own + stream, real, SPANS, OUTPUT_BLOCK) * inverse_rms * tl.load(scale)
        read = tl.sigmoid(read + tl.load(base + stream, real, 0.0)) + eps
        summed = normalise(tl.sum(values * read, 0, keep_dims=True), norm.eps, norm.weight, HIDDEN)
        tl.store(out + token * HIDDEN + element, summed, element < HIDDEN)
    elif mixing is not None:  # The rounds are a long chain, so they get a program of their own.
        target = mixing + token * (STREAMS * (STREAMS + 1))
        write = (
            _sum_spans(own + STREAMS + stream, real, SPANS, OUTPUT_BLOCK) * inverse_rms * tl.load(scale + 1)
        )
        tl.store(target + stream, 2 * tl.sigmoid(write + tl.load(base + STREAMS + stream, real, 0.0)), real)
        cell, inside = (stream + 1) * STREAMS + tl.trans(stream), real & tl.trans(real)
        logits = (
            _sum_spans(own + STREAMS + cell, inside, SPANS, OUTPUT_BLOCK) * inverse_rms * tl.load(scale + 2)
        )
        logits += tl.load(base + STREAMS + cell, inside, -1e30)
        matrix = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        matrix = tl.where(inside, matrix / tl.sum(matrix, 1, keep_dims=True) + eps, 0.0)
        matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
        for _ in range(ROUNDS - 1):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
            matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
        tl.store(target + cell, matrix, inside)


@triton.jit
def _write_streams_kernel(
    streams: tl.tensor,
    output: tl.tensor,
    mixing: tl.tensor,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    STREAM_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    stream = tl.arange(0, STREAM_BLOCK)[:, None]
    element = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = mixing + token * (STREAMS * (STREAMS + 1)) + stream
    added = tl.load(output + token * HIDDEN + element, element < HIDDEN, 0.0)
    total = tl.load(weights, stream < STREAMS, 0.0) * added.to(tl.float32)
    for source in tl.static_range(STREAMS):
        values = tl.load(streams + (token * STREAMS + source) * HIDDEN + element, element < HIDDEN, 0.0)
        total += tl.load(weights + (source + 1) * STREAMS, stream < STREAMS, 0.0) * values.to(tl.float32)
    tl.store(
        out + (token * STREAMS + stream) * HIDDEN + element, total, (stream < STREAMS) & (element < HIDDEN)
    )


def _tiling(tokens: int, outputs: int, dtype: torch.dtype) -> _Tiling:
    # With as many streams x spans as it has threads, the reading kernel takes minutes to compile.
    spans = 32 if tokens <= 512 and outputs < 32 else 8
    if dtype == torch.float32 or outputs >= 32:  # Deeper pipelines would not fit shared memory.
        return _Tiling(16, 32, spans, 2)
    return _Tiling(64, 64, spans, 5)


def read_streams_triton(streams: Tensor, mixer: Mixer) -> tuple[Tensor, Tensor | None]:
    """From contiguous [tokens, S, hidden] to the normalised input [tokens, hidden], and the mixing.

    The mixing is float32 [tokens, 1 + S, S]: what each new stream takes of the output, then of each old one.
    """
    (tokens, count, hidden), outputs = streams.shape, len(mixer.base)
    width, block = count * hidden, max(next_power_of_two(outputs + 1), 16)
    tile = _tiling(tokens, outputs, streams.dtype)
    spans = min(next_power_of_two(ceil_div(width, 4 * tile.columns)), tile.spans)
    projected = streams.new_empty((tokens, spans, block), dtype=torch.float32)
    span = round_up(ceil_div(width, spans), tile.columns)
    _project_kernel[ceil_div(tokens, tile.tokens), spans](
        streams,
        mixer.projection,
        projected,
        tokens,
        outputs,
        width,
        span,
        block,
        tile.tokens,
        tile.columns,
        num_stages=tile.stages,
    )
    out = streams.new_empty((tokens, hidden))
    mixing = projected.new_empty((tokens, count + 1, count)) if outputs > count else None
    _read_streams_kernel[tokens, 1 if mixing is None else 2](
        streams,
        projected,
        mixer.base,
        mixer.scale,
        mixer.eps,
        mixer.norm,
        out,
        mixing,
        ROUNDS=mixer.rounds,
        STREAMS=count,
        HIDDEN=hidden,
        SPANS=spans,
        OUTPUTS=outputs,
        OUTPUT_BLOCK=block,
        STREAM_BLOCK=next_power_of_two(count),
        BLOCK=next_power_of_two(hidden),
        num_warps=8,
        **chaining(streams),
    )
    return out, mixing


def read_streams_torch(streams: Tensor, mixer: Mixer) -> tuple[Tensor, Tensor | None]:
    _, count, hidden = streams.shape
    values, eps = streams.float(), mixer.eps
    normalised = F.rms_norm(values.flatten(1), (count * hidden,), eps=mixer.norm.eps)
    projected = F.linear(normalised, mixer.projection.sum(0, dtype=torch.float32))

    def part(index: int, size: int) -> Tensor:
        columns = slice(index * count, index * count + size)
        return projected[:, columns] * mixer.scale[index] + mixer.base[columns]

    summed = ((part(0, count).sigmoid() + eps)[..., None] * values).sum(1)
    out = F.rms_norm(summed, (hidden,), mixer.norm.weight, mixer.norm.eps).to(streams.dtype)
    if len(mixer.base) == count:
        return out, None
    matrix = part(2, count * count).unflatten(1, (count, count)).softmax(2) + eps
    for axis in [1] + [2, 1] * (mixer.rounds - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return out, torch.cat([2 * part(1, count).sigmoid()[:, None], matrix], 1)


def write_streams_triton(streams: Tensor, output: Tensor, mixing: Tensor) -> Tensor:
    """The new streams, from the old ones and a sub-block's `output` [tokens, hidden]."""
    tokens, count, hidden = streams.shape
    out = torch.empty_like(streams)
    _write_streams_kernel[tokens, ceil_div(hidden, _WRITE_BLOCK)](
        streams,
        output.contiguous(),
        mixing,
        out,
        count,
        hidden,
        next_power_of_two(count),
        _WRITE_BLOCK,
        **chaining(streams),
    )
    return out


def write_streams_torch(streams: Tensor, output: Tensor, mixing: Tensor) -> Tensor:
    return (mixing.mT @ torch.cat([output[:, None].float(), streams.float()], 1)).to(streams.dtype)
