"""RMS normalisation and rotary embedding of adjacent pairs in a vector's last elements, in one pass."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.chain import await_previous, chaining
from hisparse.units import ceil_div, next_power_of_two


class Norm(NamedTuple):
    eps: float
    weight: Tensor | None = None


@triton.jit
def rotate(
    values: tl.tensor, angles: tl.tensor, ELEMENTS: tl.constexpr, PAIRS: tl.constexpr, sign: tl.constexpr
) -> tl.tensor:
    """Rotates float32 [vectors, block]. `angles` points at one position's PAIRS x (cos, sin)."""
    vectors: tl.constexpr = values.shape[0]
    half: tl.constexpr = values.shape[1] // 2
    even, odd = tl.split(tl.reshape(values, (vectors, half, 2)))
    pair = tl.arange(0, half)[None, :] - (ELEMENTS // 2 - PAIRS)
    rotated = (pair >= 0) & (pair < PAIRS)
    cos = tl.load(angles + pair * 2, rotated, 1.0)
    sin = tl.load(angles + pair * 2 + 1, rotated, 0.0) * sign
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), values.shape)


@triton.jit
def normalise(values: tl.tensor, eps: float, weight: tl.tensor, ELEMENTS: tl.constexpr) -> tl.tensor:
    """RMS-normalises float32 [vectors, block] whose padding is zero."""
    values *= tl.rsqrt(tl.sum(values * values, 1) / ELEMENTS + eps)[:, None]
    if weight is not None:
        element = tl.arange(0, values.shape[1])[None, :]
        values *= tl.load(weight + element, element < ELEMENTS, 0.0).to(tl.float32)
    return values


@triton.jit
def _rope_kernel(
    vectors: tl.tensor,
    token_stride: int,
    positions: tl.tensor,
    table: tl.tensor,
    eps: tl.constexpr,
    weight: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    element = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (element < ELEMENTS)
    values = tl.load(vectors + token * token_stride + head * ELEMENTS + element, inside, 0.0).to(tl.float32)
    if eps is not None:
        values = normalise(values, eps, weight, ELEMENTS)
    angles = table + tl.maximum(tl.load(positions + token), 0).to(tl.int64) * (2 * PAIRS)
    values = rotate(values, angles, ELEMENTS, PAIRS, 1)
    tl.store(out + (token * HEADS + head) * ELEMENTS + element, values, inside)


def rope_triton(vectors: Tensor, positions: Tensor, table: Tensor, norm: Norm | None = None) -> Tensor:
    """Normalises and rotates [tokens, heads, elements]. `table` is float32 [positions, pairs, (cos, sin)]."""
    tokens, heads, elements = vectors.shape
    if not vectors[0].is_contiguous():
        vectors = vectors.contiguous()
    out = vectors.new_empty(vectors.shape)
    head_block = min(next_power_of_two(heads), 8)
    _rope_kernel[tokens, ceil_div(heads, head_block)](
        vectors,
        vectors.stride(0),
        positions,
        table,
        *(norm or (None, None)),
        out,
        HEADS=heads,
        ELEMENTS=elements,
        PAIRS=table.shape[1],
        HEAD_BLOCK=head_block,
        BLOCK=next_power_of_two(elements),
        **chaining(out),
    )
    return out


@triton.jit
def _rms_norm_kernel(
    x: tl.tensor,
    norm: Norm,
    out: tl.tensor,
    ELEMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    element = tl.arange(0, BLOCK)[None, :]
    place = tl.program_id(0).to(tl.int64) * ELEMENTS + element
    values = tl.load(x + place, element < ELEMENTS, 0.0).to(tl.float32)
    tl.store(out + place, normalise(values, norm.eps, norm.weight, ELEMENTS), element < ELEMENTS)


def rms_norm_triton(x: Tensor, norm: Norm) -> Tensor:
    """Normalises [tokens, elements], in float32."""
    out, (tokens, elements) = x.new_empty(x.shape), x.shape
    _rms_norm_kernel[(tokens,)](
        x.contiguous(), norm, out, elements, next_power_of_two(elements), **chaining(out)
    )
    return out


def rms_norm_torch(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps).to(x.dtype)


@triton.jit
def _unrotate_kernel(
    vectors: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    HEADS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    head, element = (
        tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None],
        tl.arange(0, BLOCK)[None, :],
    )
    inside = (head < HEADS) & (element < 2 * PAIRS)
    pointers = vectors + (token * HEADS + head + 1) * ELEMENTS - 2 * PAIRS + element
    angles = table + tl.maximum(tl.load(positions + token), 0).to(tl.int64) * (2 * PAIRS)
    tl.store(
        pointers, rotate(tl.load(pointers, inside, 0.0).to(tl.float32), angles, 2 * PAIRS, PAIRS, -1), inside
    )


def unrotate_triton(vectors: Tensor, positions: Tensor, table: Tensor) -> None:
    """Rotates contiguous [tokens, heads, elements] back, in place, which touches only the last elements."""
    (tokens, heads, elements), pairs = vectors.shape, table.shape[1]
    head_block = min(next_power_of_two(heads), 16)
    _unrotate_kernel[tokens, ceil_div(heads, head_block)](
        vectors,
        positions,
        table,
        heads,
        elements,
        pairs,
        head_block,
        next_power_of_two(2 * pairs),
        **chaining(vectors),
    )


def unrotate_torch(vectors: Tensor, positions: Tensor, table: Tensor) -> None:
    rotated = vectors[..., -2 * table.shape[1] :]
    angles = table[positions.clamp_min(0)]
    angles[..., 1].neg_()
    rotated.copy_(rope_torch(rotated, torch.arange(len(angles), device=angles.device), angles))


def rope_torch(vectors: Tensor, positions: Tensor, table: Tensor, norm: Norm | None = None) -> Tensor:
    values = vectors.float()
    if norm:
        values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + norm.eps)
        if norm.weight is not None:
            values = values * norm.weight
    cos, sin = table[positions.clamp_min(0), None].unbind(-1)
    start = values.shape[-1] - 2 * table.shape[1]
    even, odd = values[..., start::2], values[..., start + 1 :: 2]
    rotated = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
    return torch.cat([values[..., :start], rotated], -1).to(vectors.dtype)
