"""The residual of several streams: how a sub-block reads them, and how its output joins them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rope import Norm, normalise
from hisparse.units import ceil_div, next_power_of_two

_WRITE_BLOCK = 1024


class Mixer(NamedTuple):
    """With S streams, `projection` gives S read weights, then S write weights and an S x S matrix.

    The model's head only reads, and has just the first S. All tensors are float32.
    """

    projection: Tensor
    base: Tensor
    scale: Tensor  # One for each of the three parts.
    eps: float
    rounds: int  # Of Sinkhorn normalisation.
    norm: Norm  # Of the sub-block's input. Its eps also serves to normalise the streams.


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
    STREAM_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    stream, element = tl.arange(0, STREAM_BLOCK), tl.arange(0, BLOCK)[None, :]
    real = stream < STREAMS
    source = streams + (token * STREAMS + stream[:, None]) * HIDDEN + element
    values = tl.load(source, real[:, None] & (element < HIDDEN), 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values) / (STREAMS * HIDDEN) + norm.eps)
    own = projected + token * (STREAMS if mixing is None else STREAMS * (STREAMS + 2))
    read = tl.load(own + stream, real, 0.0) * inverse_rms * tl.load(scale) + tl.load(base + stream, real, 0.0)
    summed = tl.sum(values * (tl.sigmoid(read) + eps)[:, None], 0, keep_dims=True)
    tl.store(
        out + token * HIDDEN + element, normalise(summed, norm.eps, norm.weight, HIDDEN), element < HIDDEN
    )
    if mixing is not None:
        target = mixing + token * (STREAMS * (STREAMS + 1))
        write = tl.load(own + STREAMS + stream, real, 0.0) * inverse_rms * tl.load(scale + 1)
        tl.store(target + stream, 2 * tl.sigmoid(write + tl.load(base + STREAMS + stream, real, 0.0)), real)
        cell, inside = (stream[:, None] + 1) * STREAMS + stream[None, :], real[:, None] & real[None, :]
        logits = tl.load(own + STREAMS + cell, inside, 0.0) * inverse_rms * tl.load(scale + 2)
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
) -> None:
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


def read_streams_triton(streams: Tensor, mixer: Mixer) -> tuple[Tensor, Tensor | None]:
    """From contiguous [tokens, S, hidden] to the normalised input [tokens, hidden], and the mixing.

    The mixing is float32 [tokens, 1 + S, S]: what each new stream takes of the output, then of each old one.
    """
    tokens, count, hidden = streams.shape
    projected = F.linear(streams.flatten(1).float(), mixer.projection)
    out = streams.new_empty((tokens, hidden))
    mixing = projected.new_empty((tokens, count + 1, count)) if len(mixer.base) > count else None
    _read_streams_kernel[(tokens,)](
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
        STREAM_BLOCK=next_power_of_two(count),
        BLOCK=next_power_of_two(hidden),
        num_warps=8,
    )
    return out, mixing


def read_streams_torch(streams: Tensor, mixer: Mixer) -> tuple[Tensor, Tensor | None]:
    _, count, hidden = streams.shape
    values, eps = streams.float(), mixer.eps
    projected = F.linear(
        F.rms_norm(values.flatten(1), (count * hidden,), eps=mixer.norm.eps), mixer.projection
    )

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
        streams, output.contiguous(), mixing, out, count, hidden, next_power_of_two(count), _WRITE_BLOCK
    )
    return out


def write_streams_torch(streams: Tensor, output: Tensor, mixing: Tensor) -> Tensor:
    return (mixing.mT @ torch.cat([output[:, None].float(), streams.float()], 1)).to(streams.dtype)
