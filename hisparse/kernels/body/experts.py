"""What surrounds the experts' products: sorting tokens by expert, the activation, and the weighted sum."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.chain import await_previous, chaining
from hisparse.units import ceil_div, next_power_of_two

_BLOCK = 1024


class Dispatch(NamedTuple):
    """(Token, choice) pairs sorted by expert: expert e has `pairs[starts[e]:starts[e + 1]]`. Both int32."""

    pairs: Tensor
    starts: Tensor


@triton.jit(do_not_specialize=["count"])
def _dispatch_kernel(
    experts: tl.tensor, out: Dispatch, count: int, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    await_previous(CHAINED)
    own, lane = tl.program_id(0), tl.arange(0, BLOCK)
    before = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        before += (tl.load(experts + first + lane, first + lane < count, own) < own).to(tl.int32)
    place = tl.sum(before)
    tl.store(out.starts + own, place)
    for first in range(0, count, BLOCK):
        mine = tl.load(experts + first + lane, first + lane < count, -1) == own
        tl.store(out.pairs + place + tl.cumsum(mine.to(tl.int32), 0) - 1, first + lane, mine)
        place += tl.sum(mine.to(tl.int32))


def dispatch_triton(experts: Tensor, count: int) -> Dispatch:
    """Sorts int32 `experts` [tokens, choices], each below `count`. An expert's pairs stay in order."""
    out = Dispatch(experts.new_empty(experts.numel()), experts.new_empty(count + 1))
    _dispatch_kernel[(count + 1,)](
        experts.contiguous(), out, experts.numel(), 2 * _BLOCK, num_warps=8, **chaining(experts)
    )
    return out


def dispatch_torch(experts: Tensor, count: int) -> Dispatch:
    ordered, pairs = experts.flatten().sort(stable=True)
    bounds = torch.arange(count + 1, dtype=ordered.dtype, device=ordered.device)
    return Dispatch(pairs.int(), torch.searchsorted(ordered, bounds, out_int32=True))


@triton.jit
def _swiglu_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    size: int,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + place, place < size, 0.0).to(tl.float32)
    up = tl.load(ups + place, place < size, 0.0).to(tl.float32)
    if LIMIT > 0:  # A NaN stays one.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    tl.store(out + place, gate * tl.sigmoid(gate) * up, place < size)


def swiglu_triton(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    """silu(gate) x up for contiguous tensors, with both clamped by `limit` unless that is 0."""
    out = torch.empty_like(gate)
    _swiglu_kernel[(ceil_div(out.numel(), _BLOCK),)](
        gate, up, out, out.numel(), float(limit), _BLOCK, **chaining(out)
    )
    return out


def swiglu_torch(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    if limit:
        gate, up = gate.clamp_max(limit), up.clamp(-limit, limit)
    return (F.silu(gate.float()) * up).to(gate.dtype)


@triton.jit
def _combine_kernel(
    routed: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    CHOICES: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    element = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(shared + token * HIDDEN + element, element < HIDDEN, 0.0).to(tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        values = tl.load(routed + pair * HIDDEN + element, element < HIDDEN, 0.0)
        total += tl.load(weights + pair) * values.to(tl.float32)
    tl.store(out + token * HIDDEN + element, total, element < HIDDEN)


def combine_triton(routed: Tensor, weights: Tensor, shared: Tensor) -> Tensor:
    """`shared` [tokens, hidden], plus `routed` [pairs, hidden] by float32 `weights` [tokens, choices]."""
    out, (tokens, hidden) = torch.empty_like(shared), shared.shape
    block = min(next_power_of_two(hidden), _BLOCK)
    _combine_kernel[tokens, ceil_div(hidden, block)](
        routed, weights, shared, out, weights.shape[1], hidden, block, **chaining(out)
    )
    return out


def combine_torch(routed: Tensor, weights: Tensor, shared: Tensor) -> Tensor:
    return ((routed.unflatten(0, weights.shape) * weights[..., None]).sum(1) + shared).to(shared.dtype)
