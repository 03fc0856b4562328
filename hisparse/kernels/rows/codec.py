"""Converts between values and row bytes, in torch and inside kernels. FP4 keys are left to fp4.py."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.store import RowStore, StoreArgument, locate, plain_pointers, scale_pointers
from hisparse.layout.formats import AMAX_FLOOR, RowFormat
from hisparse.units import round_up

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # The interpreter runs no assembly.
_AMAX_FLOOR = tl.constexpr(AMAX_FLOOR)


def ue8m0_to_float(exponents: Tensor) -> Tensor:
    """Biased exponents as float32 powers of two."""
    return (exponents.int() << 23).view(torch.float32)


@triton.jit
def power_of_two(exponents: tl.tensor) -> tl.tensor:
    """`ue8m0_to_float` in a kernel."""
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


def quantise(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """float32 [..., tile] as e4m3 values and one power-of-two float32 scale [..., 1]."""
    amax = tiles.abs().amax(-1, keepdim=True).clamp_min(AMAX_FLOOR)
    # ceil(log2(amax / 448)) without rounding: 448 is 1.75 x 2^8, and the addend carries above 1.75.
    exponent = ((amax.view(torch.int32) + 0x1FFFFF) >> 23) - 8
    scale = ue8m0_to_float(exponent)
    return (tiles / scale).to(torch.float8_e4m3fn), scale


@triton.jit
def quantise_tiles(tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`quantise` for float32 [tiles, tile] in a kernel, with biased exponents [tiles] for scales."""
    amax = tl.maximum(tl.max(tl.abs(tiles), 1), _AMAX_FLOOR)
    exponent = ((amax.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    return (tiles * power_of_two(254 - exponent)[:, None]).to(tl.float8e4nv), exponent


def encode(values: Tensor, format: RowFormat) -> Tensor:
    """[..., elements] as packed rows, uint8 [..., row bytes]. Padding bytes are zero."""
    packed = values.new_zeros((*values.shape[:-1], format.row_bytes), dtype=torch.uint8)
    fp8 = format.fp8_elements
    if fp8:
        tiles = F.pad(values[..., :fp8].float(), (0, -fp8 % format.tile_elements))
        codes, scales = quantise(tiles.unflatten(-1, (format.tiles, format.tile_elements)))
        packed[..., :fp8] = codes.view(torch.uint8).flatten(-2)[..., :fp8]
        exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
        stored = exponents if format.scale_bytes == 1 else scales.view(torch.uint8)
        _scale_bytes(packed, format).copy_(stored.flatten(-2))
    _plain_values(packed, format).copy_(values[..., fp8:])
    return packed


def decode(packed: Tensor, format: RowFormat) -> Tensor:
    """Packed rows as float32 [..., elements]."""
    plain, fp8 = _plain_values(packed, format).float(), format.fp8_elements
    if not fp8:
        return plain
    stored = _scale_bytes(packed, format)
    scales = ue8m0_to_float(stored) if format.scale_bytes == 1 else stored.view(torch.float32)
    codes = F.pad(e4m3_to_float(packed[..., :fp8]), (0, -fp8 % format.tile_elements))
    values = codes.unflatten(-1, (format.tiles, format.tile_elements)) * scales[..., None]
    return torch.cat([values.flatten(-2)[..., :fp8], plain], -1)


def e4m3_to_float(codes: Tensor) -> Tensor:
    """Finite e4m3 bytes as float32, by way of float16, which a CPU converts several times faster."""
    half = (codes.view(torch.int8).to(torch.int16) << 7) & ~0x4000
    return half.view(torch.float16).float() * 256


def e2m1_to_float(nibbles: Tensor) -> Tensor:
    """With its bits moved into place, an e2m1 number is an e4m3 number 64 times smaller."""
    return e4m3_to_float((nibbles & 7) << 2 | (nibbles & 8) << 4) * 64


def gather(store: RowStore, slots: Tensor) -> Tensor:
    """The rows of a store's first layer as float32 [*slots.shape, elements], with zeros for -1."""
    values = decode(store.read(slots)[..., 0, :], store.format)
    return values.masked_fill_((slots < 0)[..., None], 0)


@triton.jit
def load_rows(store: StoreArgument, slots: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`gather` in a kernel: [slots, store.block], with zeros past the row's end."""
    format: tl.constexpr = store.format
    body, tail = locate(store, slots, 0)
    present = (slots >= 0)[:, None]
    element = tl.arange(0, store.block)[None, :]
    in_plain = present & (element >= format.fp8_elements) & (element < format.elements)
    values = tl.load(plain_pointers(store, body)[:, None] + element, in_plain, 0.0).to(dtype)
    if format.fp8_elements > 0:
        tiles: tl.constexpr = store.block // format.tile_elements
        tile = tl.arange(0, tiles)[None, :]
        in_fp8 = present & (tile * format.tile_elements < format.fp8_elements)
        scales = tl.load(scale_pointers(store, body, tail)[:, None] + tile, in_fp8, 0)
        if format.scale_bytes == 1:
            scales = power_of_two(scales)
        spread = tl.broadcast_to(scales[:, :, None], (slots.shape[0], tiles, format.tile_elements))
        codes = tl.load(body[:, None] + element, present & (element < format.fp8_elements), 0)
        scaled = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32) * tl.reshape(spread, values.shape)
        values = tl.where(element < format.fp8_elements, scaled.to(dtype), values)
    return values


@triton.jit
def load_columns(
    store: StoreArgument, rows: tl.tuple, FIRST: tl.constexpr, WIDTH: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """WIDTH elements from FIRST on: plain ones, or e4m3 ones of one tile. Past their kind's last are zeros.

    `rows` is bodies, tails, and which rows exist. They may lie in any store of this one's format.
    """
    format: tl.constexpr = store.format
    body, tail, present = rows[0], rows[1], rows[2][:, None]
    element = FIRST + tl.arange(0, WIDTH)[None, :]
    end: tl.constexpr = format.fp8_elements if format.fp8_elements > FIRST else format.elements
    inside = present & (element < end) if end < FIRST + WIDTH else present
    if format.fp8_elements <= FIRST:
        values = tl.load(plain_pointers(store, body)[:, None] + element, inside, 0.0)
    else:
        tile: tl.constexpr = FIRST // format.tile_elements
        if format.scale_bytes == 1:  # By whole words, which can be loaded ahead of their use.
            word = tl.load(tail.to(tl.pointer_type(tl.int32))[:, None] + tile // 4, present, 0)
            scale = power_of_two(word >> tile % 4 * 8 & 0xFF)
        else:
            scale = tl.load(scale_pointers(store, body, tail)[:, None] + tile, present, 0.0)
        codes = tl.load(body.to(tl.pointer_type(tl.float8e4nv))[:, None] + element, inside, 0.0)
        values = codes.to(tl.float32) * scale
    return values.to(dtype)


@triton.jit
def prefetch_rows(store: StoreArgument, rows: tl.tuple) -> None:
    """Starts `rows`, as `load_columns` takes them, on their way into the cache."""
    if not INTERPRETED:
        line, last = tl.arange(0, 8)[None, :], store.format.body_bytes - 1
        pointers = tl.where(line < 7, rows[0][:, None] + tl.minimum(line * 128, last), rows[1][:, None])
        wanted = rows[2][:, None] & tl.where(line < 7, line * 128 <= last + 128, store.format.tail_bytes > 0)
        tl.inline_asm_elementwise(
            "{.reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0;}",
            "=r,l,r",
            [pointers, wanted.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


def _scale_bytes(packed: Tensor, format: RowFormat) -> Tensor:
    start = format.body_bytes if format.tail_bytes else round_up(format.fp8_elements, 4)
    return packed[..., start : start + format.tiles * format.scale_bytes]


def _plain_values(packed: Tensor, format: RowFormat) -> Tensor:
    end = format.plain_offset + (format.elements - format.fp8_elements) * format.plain_bytes
    dtype = torch.bfloat16 if format.plain_bytes == 2 else torch.float32
    return packed[..., format.plain_offset : end].view(dtype)
