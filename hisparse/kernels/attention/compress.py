"""Pools tokens into rows: a softmax of gates over the tokens, for each channel, weights their values.

A token's projection is its values, then its gates. With overlap each has twice a row's width, and a
row takes the first halves from the previous group and the second halves from its own. Tokens of
earlier steps wait in a ring for each request, at position mod ring length.

A ring that is shorter than a group is *folded*. The place of every `FOLD_TOKENS`-th token then holds its
group so far as one entry: the pooled values, and the logarithm of the weights' sum for gates.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.attention.rope import Norm, normalise, rope_torch, rotate
from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.chain import await_previous, chaining
from hisparse.layout.layout import FOLD_TOKENS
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
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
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
def _fold_kernel(
    projected: tl.tensor,
    token_stride: int,
    rings: tl.tensor,
    tokens: Tokens,
    pooling: Pooling,
    out: tl.tensor,
    entries: tl.tensor,
    RING: tl.constexpr,
    RATIO: tl.constexpr,
    FOLD: tl.constexpr,
    ELEMENTS: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`_pool_kernel` for a folded ring. It also gives the entry that each token leaves there."""
    await_previous(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(tokens.position + token)
    element = tl.arange(0, BLOCK)[None, :]
    inside, own = element < ELEMENTS, projected + token * token_stride + element
    row, gate = tl.load(own, inside, 0.0), tl.load(own + ELEMENTS, inside, 0.0)
    if (position >= 0) & (position % FOLD == FOLD - 1):
        start = tl.load(tokens.start + token)
        ring = rings + tl.load(tokens.line + token).to(tl.int64) * (RING * 2 * ELEMENTS)
        # Every fold of this step is made again, as it would be alone, so chunks change no bit.
        begin = tl.maximum(position // RATIO * RATIO, start // FOLD * FOLD)
        folded = ring + (begin + RING - 1) % RING * (2 * ELEMENTS)
        continues = element < tl.where(begin % RATIO != 0, ELEMENTS, 0)
        row = tl.load(folded + element, continues, 0.0)
        gate = tl.load(folded + ELEMENTS + element, continues, float("-inf"))
        for first in range(begin, position, FOLD):
            seen = first + tl.arange(0, FOLD)[:, None]
            earlier = ring + seen % RING * (2 * ELEMENTS)
            source = tl.where(seen >= start, projected + (token - position + seen) * token_stride, earlier)
            gates = tl.load(source + ELEMENTS + element, inside, 0.0)
            gates += tl.load(pooling.bias + seen % RATIO * ELEMENTS + element, inside, 0.0)
            raised = tl.maximum(gate, tl.max(gates, 0, keep_dims=True))
            weights, carried = tl.exp(gates - raised), tl.exp(gate - raised)
            total = carried + tl.sum(weights, 0, keep_dims=True)
            row = row * carried + tl.sum(weights * tl.load(source + element, inside, 0.0), 0, keep_dims=True)
            row, gate = row / total, raised + tl.log(total)
        if position % RATIO == RATIO - 1:
            closed = normalise(row, pooling.norm.eps, pooling.norm.weight, ELEMENTS)
            angles = pooling.rope_table + (position + 1 - RATIO).to(tl.int64) * (2 * PAIRS)
            tl.store(out + token * ELEMENTS + element, rotate(closed, angles, ELEMENTS, PAIRS, 1), inside)
    tl.store(entries + token * (2 * ELEMENTS) + element, row, inside)
    tl.store(entries + token * (2 * ELEMENTS) + ELEMENTS + element, gate, inside)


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
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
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
    shared = (projected, projected.stride(0), rings, tokens, pooling, out)
    sizes = {"RING": ring, "RATIO": ratio, "ELEMENTS": elements, "PAIRS": pooling.rope_table.shape[1]}
    block, entries = next_power_of_two(elements), projected
    if ring < ratio:
        entries = projected.new_empty(projected.shape)
        _fold_kernel[(count,)](*shared, entries, **sizes, FOLD=FOLD_TOKENS, BLOCK=block, **chaining(out))
    else:
        _pool_kernel[(count,)](
            *shared,
            **sizes,
            GROUPS=groups,
            ENTRIES=min(groups * ratio, 16),
            BLOCK=block,
            **chaining(out),
        )
    grid = count, ceil_div(width, _SAVE_BLOCK)
    _save_kernel[grid](
        entries, entries.stride(0), rings, tokens, count, ring, width, _SAVE_BLOCK, **chaining(out)
    )
    return out


def compress_torch(projected: Tensor, rings: Tensor, tokens: Tokens, pooling: Pooling) -> Tensor:
    ratio, _, elements = _dimensions(pooling)
    (line, position, _), ring = tokens, rings.shape[1]
    entries = _fold(projected, rings, tokens, pooling.bias) if ring < ratio else projected
    out = projected.new_zeros((len(projected), elements))
    if len(closing := ((position >= 0) & (position % ratio == ratio - 1)).nonzero()[:, 0]):
        rows = (
            entries[closing, :elements] if ring < ratio else _pool(entries, rings, tokens, closing, pooling)
        )
        first = position[closing] + 1 - ratio
        out[closing] = rope_torch(rows[:, None], first, pooling.rope_table, pooling.norm)[:, 0]
    last = position.new_zeros(len(rings)).scatter_reduce_(0, line.long(), position, "amax")
    saved = (position >= 0) & (position > last[line] - ring)
    rings[line[saved], position[saved] % ring] = entries[saved]
    return out


def _pool(entries: Tensor, rings: Tensor, tokens: Tokens, closing: Tensor, pooling: Pooling) -> Tensor:
    ratio, groups, elements = _dimensions(pooling)
    seen, spans = _spans(entries, rings, tokens, closing, groups * ratio)
    values, gates = spans.masked_fill((seen < 0)[..., None], 0).chunk(2, -1)
    gates = (gates + pooling.bias.repeat(groups, 1)).masked_fill((seen < 0)[..., None], -torch.inf)
    # Group g gives the g-th slice of the channels.
    values, gates = (
        part.unflatten(2, (groups, elements)).unflatten(1, (groups, ratio)).diagonal(dim1=1, dim2=3)
        for part in (values, gates)
    )
    values, gates = (part.transpose(1, 2).flatten(2) for part in (values, gates))
    return (values * gates.softmax(2)).sum(2)


def _fold(projected: Tensor, rings: Tensor, tokens: Tokens, bias: Tensor) -> Tensor:
    """The entry that each token leaves in a folded ring."""
    entries, place = projected.clone(), tokens.position.clamp_min(0) % len(bias)
    for last in place[place % FOLD_TOKENS == FOLD_TOKENS - 1].unique().tolist():
        own, count = (place == last).nonzero()[:, 0], min(last, FOLD_TOKENS) + 1
        values, gates = _spans(entries, rings, tokens, own, count)[1].chunk(2, -1)
        gates[:, -FOLD_TOKENS:] += bias[last + 1 - FOLD_TOKENS : last + 1]
        entries[own] = torch.cat([(values * gates.softmax(1)).sum(1), gates.logsumexp(1)], -1)
    return entries


def _spans(entries: Tensor, rings: Tensor, tokens: Tokens, own: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The positions and entries of the `count` tokens that end with each of `own`."""
    line, position, start = (field[own, None] for field in tokens)
    back = torch.arange(count - 1, -1, -1, device=entries.device)
    seen, fresh = position - back, entries[(own[:, None] - back).clamp_min(0)]
    return seen, torch.where((seen >= start)[..., None], fresh, rings[line, seen % rings.shape[1]])


def _dimensions(pooling: Pooling) -> tuple[int, int, int]:
    """Tokens in a group, groups in a row's span, and elements in a row."""
    assert pooling.norm.weight is not None
    ratio, width = pooling.bias.shape
    return ratio, width // len(pooling.norm.weight), len(pooling.norm.weight)
