"""Pools tokens into rows: a softmax of gates over the tokens, for each channel, weights their values.

A token's projection is its values, then its gates. With overlap each has twice a row's width, and a
row takes the first halves from the previous group and the second halves from its own. Tokens of
earlier steps wait in a ring for each request, at position mod ring length.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.attention.rope import Norm, normalise, rope_torch, rotate
from hisparse.kernels.rows.batch import Tokens
from hisparse.units import ceil_div, next_power_of_two

_SAVE_BLOCK = 1024


class Pooling(NamedTuple):
    bias: Tensor  # float32 [ratio, elements or 2 x elements], added to the gates
    norm: Norm  # With a weight, which gives the row's width.
    rope_table: Tensor


@triton.jit
def _pool_kernel(
    projected: tl.tensor,
    token_stride: int,
    rings: tl.tensor,
    tokens: Tokens,
    pooling: Pooling,
    out: tl.tensor,
    RING: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    PAIRS: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(tokens.position + token)
    if (position >= 0) & (position % RATIO == RATIO - 1):
        width: tl.constexpr = GROUPS * ELEMENTS
        start = tl.load(tokens.start + token)
        ring = rings + tl.load(tokens.line + token).to(tl.int64) * (RING * 2 * width)
        element = tl.arange(0, BLOCK)[None, :]
        maximum = tl.full((1, BLOCK), float("-inf"), tl.float32)
        total, row = tl.zeros((1, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
        for first in range(0, GROUPS * RATIO, ENTRIES):
            entry = first + tl.arange(0, ENTRIES)[:, None]
            seen = position - (GROUPS * RATIO - 1) + entry
            channel = entry // RATIO * ELEMENTS + element
            earlier = ring + tl.maximum(seen, 0) % RING * (2 * width)
            source = tl.where(seen >= start, projected + (token - position + seen) * token_stride, earlier)
            inside = (seen >= 0) & (element < ELEMENTS)
            gates = tl.load(source + width + channel, inside, 0.0)
            gates += tl.load(pooling.bias + entry % RATIO * width + channel, inside, 0.0)
            gates = tl.where(seen >= 0, gates, float("-inf"))
            raised = tl.maximum(maximum, tl.max(gates, 0, keep_dims=True))
            weights, decay = tl.exp(gates - raised), tl.exp(maximum - raised)
            row = row * decay + tl.sum(weights * tl.load(source + channel, inside, 0.0), 0, keep_dims=True)
            total = total * decay + tl.sum(weights, 0, keep_dims=True)
            maximum = raised
        row = normalise(row / total, pooling.norm.eps, pooling.norm.weight, ELEMENTS)
        angles = pooling.rope_table + (position + 1 - RATIO).to(tl.int64) * (2 * PAIRS)
        tl.store(
            out + token * ELEMENTS + element, rotate(row, angles, ELEMENTS, PAIRS, 1), element < ELEMENTS
        )


@triton.jit
def _save_kernel(
    projected: tl.tensor,
    token_stride: int,
    rings: tl.tensor,
    tokens: Tokens,
    count: int,
    RING: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position, line = tl.load(tokens.position + token), tl.load(tokens.line + token)
    # Only the last RING tokens of a request stay, so no two programs write the same place.
    later = token + RING
    replaced = tl.load(tokens.position + later, later < count, -1) == position + RING
    replaced &= tl.load(tokens.line + later, later < count, -1) == line
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    saved = channel < tl.where((position >= 0) & ~replaced, WIDTH, 0)
    place = rings + (line.to(tl.int64) * RING + position % RING) * WIDTH
    tl.store(place + channel, tl.load(projected + token * token_stride + channel, saved), saved)


def compress_triton(projected: Tensor, rings: Tensor, tokens: Tokens, pooling: Pooling) -> Tensor:
    """Pools, normalises and rotates a row for each token that closes a group, then updates the rings.

    `projected` is float32 [tokens, width], and `rings` contiguous float32 [lines, ring, width]. The
    result is float32 [tokens, elements], and holds anything for the other tokens.
    """
    ratio, groups, elements = _dimensions(pooling)
    count, (_, ring, width) = len(projected), rings.shape
    out = projected.new_empty((count, elements))
    shared = (projected, projected.stride(0), rings, tokens)
    _pool_kernel[(count,)](
        *shared,
        pooling,
        out,
        RING=ring,
        RATIO=ratio,
        GROUPS=groups,
        ELEMENTS=elements,
        PAIRS=pooling.rope_table.shape[1],
        ENTRIES=min(groups * ratio, 16),
        BLOCK=next_power_of_two(elements),
    )
    _save_kernel[count, ceil_div(width, _SAVE_BLOCK)](*shared, count, ring, width, _SAVE_BLOCK)
    return out


def compress_torch(projected: Tensor, rings: Tensor, tokens: Tokens, pooling: Pooling) -> Tensor:
    ratio, groups, elements = _dimensions(pooling)
    line, position, start = tokens
    ring = rings.shape[1]
    out = projected.new_zeros((len(projected), elements))
    if len(closing := ((position >= 0) & (position % ratio == ratio - 1)).nonzero()[:, 0]):
        back = torch.arange(groups * ratio - 1, -1, -1, device=out.device)
        seen = position[closing, None] - back
        fresh = projected[(closing[:, None] - back).clamp_min(0)]
        entries = torch.where(
            (seen >= start[closing, None])[..., None], fresh, rings[line[closing, None], seen % ring]
        )
        values, gates = entries.masked_fill((seen < 0)[..., None], 0).chunk(2, -1)
        gates = (gates + pooling.bias.repeat(groups, 1)).masked_fill((seen < 0)[..., None], -torch.inf)
        # Group g gives the g-th slice of the channels.
        values, gates = (
            part.unflatten(2, (groups, elements)).unflatten(1, (groups, ratio)).diagonal(dim1=1, dim2=3)
            for part in (values, gates)
        )
        values, gates = (part.transpose(1, 2).flatten(2) for part in (values, gates))
        rows = (values * gates.softmax(2)).sum(2)[:, None]
        out[closing] = rope_torch(rows, position[closing] + 1 - ratio, pooling.rope_table, pooling.norm)[:, 0]
    last = position.new_zeros(len(rings)).scatter_reduce_(0, line.long(), position, "amax")
    saved = (position >= 0) & (position > last[line] - ring)
    rings[line[saved], position[saved] % ring] = projected[saved]
    return out


def _dimensions(pooling: Pooling) -> tuple[int, int, int]:
    """Tokens in a group, groups in a row's span, and elements in a row."""
    assert pooling.norm.weight is not None
    ratio, width = pooling.bias.shape
    return ratio, width // len(pooling.norm.weight), len(pooling.norm.weight)
