"""V4's FP4 indexer keys and queries: how they are rounded, and how keys are packed.

As in DeepSeek's program, a vector of bfloat16 gets the orthonormal Hadamard transform and is rounded to
bfloat16 again. Each block of 32 then becomes e2m1 values, ties to even, with a scale of
2^ceil(log2(amax / 6)). The transform keeps products, so long as keys and queries both get it.

A key's body is 32 int16 words. Nibble b of word j is element j of block b, which is how `widen_mxfp4` takes
them. Its tail is the four blocks' ue8m0 scales.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.chain import await_previous, chaining
from hisparse.kernels.rows.codec import e2m1_to_float, power_of_two, ue8m0_to_float
from hisparse.kernels.rows.store import RowStore, StoreArgument, locate
from hisparse.layout.formats import FP4_BLOCK, FP4_KEY_ELEMENTS
from hisparse.units import ceil_div

_BLOCKS = FP4_KEY_ELEMENTS // FP4_BLOCK
ELEMENTS, BLOCK, BLOCKS = tl.constexpr(FP4_KEY_ELEMENTS), tl.constexpr(FP4_BLOCK), tl.constexpr(_BLOCKS)
_NORM, _LEAST_AMAX = tl.constexpr(FP4_KEY_ELEMENTS**-0.5), tl.constexpr(6 * 2.0**-126)
_STAGES = tl.constexpr(FP4_KEY_ELEMENTS.bit_length() - 1)  # Of the transform, each of sums and differences.
_VECTORS = 8  # Of a program.


def _quantise(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """[..., elements] as e2m1 codes [..., blocks, block] and biased exponents [..., blocks, 1], int32."""
    values = vectors.bfloat16().float()
    for stage in range(_STAGES.value):
        low, high = values.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        values = torch.stack([low + high, low - high], -2).flatten(-3)
    rotated = (values * _NORM.value).bfloat16().float()
    blocks = rotated.unflatten(-1, (_BLOCKS, FP4_BLOCK))
    amax = blocks.abs().amax(-1, keepdim=True).clamp_min(_LEAST_AMAX.value)
    # 6 is 1.5 x 2^2, and the addend carries above 1.5.
    exponents = ((amax.view(torch.int32) + 0x3FFFFF) >> 23) - 2
    size = blocks.abs() / ue8m0_to_float(exponents)
    # The codes step by 0.5 up to 2, by 1 up to 4, and then by 2.
    codes = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4)).round().int()
    return codes + 8 * (blocks < 0), exponents


@triton.jit
def _quantise_vectors(vectors: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`_quantise` for [vectors, elements] in a kernel. The exponents are [vectors, blocks]."""
    values, is_low = vectors.to(tl.bfloat16).to(tl.float32), (tl.arange(0, 2) == 0)[None, :, None]
    for stage in tl.static_range(_STAGES):
        pairs = tl.reshape(values, (vectors.shape[0] * ELEMENTS // (2 << stage), 2, 1 << stage))
        sums = tl.sum(pairs, 1, keep_dims=True)
        differences = tl.sum(tl.where(is_low, pairs, -pairs), 1, keep_dims=True)
        values = tl.reshape(tl.where(is_low, sums, differences), vectors.shape)
    rotated = (values * _NORM).to(tl.bfloat16).to(tl.float32)
    blocks = tl.reshape(rotated, (vectors.shape[0], BLOCKS, BLOCK))
    amax = tl.maximum(tl.max(tl.abs(blocks), 2), _LEAST_AMAX)
    exponents = ((amax.to(tl.int32, bitcast=True) + 0x3FFFFF) >> 23) - 2
    size = tl.abs(blocks) * power_of_two(254 - exponents)[:, :, None]
    codes = (size > 0.25).to(tl.int32) + (size >= 0.75).to(tl.int32) + (size > 1.25).to(tl.int32)
    codes += (size >= 1.75).to(tl.int32) + (size > 2.5).to(tl.int32) + (size >= 3.5).to(tl.int32)
    return codes + (size > 5.0).to(tl.int32) + tl.where(blocks < 0, 8, 0), exponents


def encode(keys: Tensor) -> Tensor:
    """[..., elements] as packed keys, uint8 [..., row bytes]."""
    codes, exponents = _quantise(keys)
    pairs = (codes[..., 0::2, :] | codes[..., 1::2, :] << 4).mT.flatten(-2)
    return torch.cat([pairs, exponents[..., 0]], -1).to(torch.uint8)


def decode(packed: Tensor) -> Tensor:
    """Packed keys as float32 [..., elements], still transformed."""
    pairs = packed[..., :-_BLOCKS].unflatten(-1, (FP4_BLOCK, -1))
    codes = torch.stack([pairs, pairs >> 4], -1).flatten(-2).mT
    return (e2m1_to_float(codes) * ue8m0_to_float(packed[..., -_BLOCKS:, None])).flatten(-2)


@triton.jit(do_not_specialize=["count"])
def _pack_keys_kernel(
    keys: tl.tensor,
    key_stride: int,
    store: StoreArgument,
    slots: tl.tensor,
    count: int,
    VECTORS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    token = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    slot = tl.load(slots + token, token < count, -1)
    stored = (slot >= 0)[:, None]
    source = keys + token[:, None] * key_stride + tl.arange(0, ELEMENTS)[None, :]
    codes, exponents = _quantise_vectors(tl.load(source, stored, 0.0))
    block, half = tl.arange(0, BLOCKS), tl.arange(0, 2)
    words = tl.sum(codes << (4 * block)[None, :, None], 1)
    # Stored two at a time, since Triton 3.6's assembler miscompiles paired 16-bit sums.
    pairs = tl.sum(tl.reshape(words, (VECTORS, BLOCK // 2, 2)) << (16 * half)[None, None, :], 2)
    body, tail = locate(store, slot, 0)
    tl.store(body.to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, BLOCK // 2)[None, :], pairs, stored)
    tl.store(tail.to(tl.pointer_type(tl.int32)), tl.sum(exponents << (8 * block)[None, :], 1), slot >= 0)


def pack_triton(keys: Tensor, store: RowStore, slots: Tensor) -> None:
    """Stores `keys` [tokens, elements]. A token whose slot is -1 is not read."""
    grid = (ceil_div(len(keys), _VECTORS),)
    _pack_keys_kernel[grid](
        keys, keys.stride(0), store.argument, slots, len(keys), _VECTORS, **chaining(keys)
    )


@triton.jit(do_not_specialize=["count"])
def _round_queries_kernel(
    queries: tl.tensor, out: tl.tensor, count: int, VECTORS: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    await_previous(CHAINED)
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    place = vector * ELEMENTS + tl.arange(0, ELEMENTS)[None, :]
    codes, exponents = _quantise_vectors(tl.load(queries + place, vector < count, 0.0))
    step = (codes & 7).to(tl.float32)
    size = tl.where(step < 5, step * 0.5, tl.where(step < 7, step - 2, 6.0))
    values = tl.where(codes < 8, size, -size) * power_of_two(exponents)[:, :, None]
    tl.store(out + place, tl.reshape(values, (VECTORS, ELEMENTS)).to(tl.bfloat16), vector < count)


def round_triton(queries: Tensor) -> Tensor:
    """`decode(encode(queries))` as bfloat16, which holds it exactly."""
    out, count = queries.new_empty(queries.shape, dtype=torch.bfloat16), queries.shape[:-1].numel()
    _round_queries_kernel[(ceil_div(count, _VECTORS),)](
        queries.contiguous(), out, count, _VECTORS, **chaining(out)
    )
    return out
