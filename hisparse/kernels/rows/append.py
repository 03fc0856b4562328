"""Writes new rows to a store and, in the same launch, to its host mirror. Values are quantised first."""

import triton
import triton.language as tl
from torch import Tensor

from hisparse.errors import LayoutError
from hisparse.kernels.rows import fp4
from hisparse.kernels.rows.chain import await_previous, chaining
from hisparse.kernels.rows.codec import encode, power_of_two, quantise_tiles
from hisparse.kernels.rows.store import RowStore, StoreArgument, locate, plain_pointers, scale_pointers
from hisparse.units import next_power_of_two

Target = tuple[RowStore, Tensor]  # A store, and int32 [tokens]: each token's slot in it, or -1.


@triton.jit
def _write_row(store: StoreArgument, slot: tl.tensor, values: tl.tensor) -> None:
    format: tl.constexpr = store.format
    body, tail = locate(store, slot, 0)
    element = tl.arange(0, store.block)
    in_fp8 = element < format.fp8_elements
    if format.fp8_elements > 0:
        tiles: tl.constexpr = store.block // format.tile_elements
        codes, exponents = quantise_tiles(
            tl.reshape(tl.where(in_fp8, values, 0.0), (tiles, format.tile_elements))
        )
        tl.store(body + element, tl.reshape(codes, (store.block,)).to(tl.uint8, bitcast=True), in_fp8)
        tile = tl.arange(0, tiles)
        used = tile * format.tile_elements < format.fp8_elements
        scales = scale_pointers(store, body, tail) + tile
        if format.scale_bytes == 1:
            tl.store(scales, tl.where(used, exponents, 0), tile < format.tail_bytes)
        else:
            tl.store(scales, power_of_two(exponents), used)
    tl.store(plain_pointers(store, body) + element, values, ~in_fp8 & (element < format.elements))


@triton.jit
def _append_kernel(
    rows: tl.tensor,
    row_stride: int,
    store: StoreArgument,
    slots: tl.tensor,
    mirror: StoreArgument,
    mirror_slots: tl.tensor,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    token = tl.program_id(0)
    slot = tl.load(slots + token)
    mirror_slot = -1
    if mirror_slots is not None:
        mirror_slot = tl.load(mirror_slots + token)
    if tl.maximum(slot, mirror_slot) >= 0:
        element = tl.arange(0, store.block)
        source = rows + token.to(tl.int64) * row_stride + element
        values = tl.load(source, element < store.format.elements, 0.0).to(tl.float32)
        if slot >= 0:
            _write_row(store, slot, values)
        if mirror_slots is not None:  # noqa: SIM102 (this test is made at compile time, the next at run time)
            if mirror_slot >= 0:
                _write_row(mirror, mirror_slot, values)


@triton.jit
def _copy_row(
    rows: StoreArgument, token: tl.tensor, store: StoreArgument, slots: tl.tensor, WORDS: tl.constexpr
) -> None:
    slot = tl.load(slots + token)
    if slot >= 0:
        sources, targets, word = locate(rows, token, 0), locate(store, slot, 0), tl.arange(0, WORDS)
        for part in tl.static_range(1 + (rows.format.tail_bytes > 0)):
            inside = word < (rows.format.tail_bytes if part else rows.format.body_bytes) // 4
            words = tl.load(sources[part].to(tl.pointer_type(tl.int32)) + word, inside)
            tl.store(targets[part].to(tl.pointer_type(tl.int32)) + word, words, inside)


@triton.jit
def _append_packed_kernel(
    rows: StoreArgument,
    store: StoreArgument,
    slots: tl.tensor,
    mirror: StoreArgument,
    mirror_slots: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    _copy_row(rows, tl.program_id(0), store, slots, WORDS)
    if mirror_slots is not None:
        _copy_row(rows, tl.program_id(0), mirror, mirror_slots, WORDS)


def append_triton(rows: Tensor | RowStore, target: Target, mirror: Target | None = None) -> None:
    """Stores `rows`: values [tokens, elements], or a store that has each token's row at its number.

    A token without a slot is not read, so it may hold anything.
    """
    _check(rows, target)
    grid, second = target[1].shape, (mirror[0].argument, mirror[1]) if mirror else (None, None)
    if isinstance(rows, RowStore):
        words = next_power_of_two(rows.format.body_bytes // 4)
        _append_packed_kernel[grid](rows.argument, target[0].argument, target[1], *second, words, num_warps=2)
    elif target[0].format.is_rotated_fp4:
        for store, slots in (target, mirror) if mirror else (target,):
            fp4.pack_triton(rows, store, slots)
    else:
        _append_kernel[grid](
            rows, rows.stride(0), target[0].argument, target[1], *second, num_warps=2, **chaining(rows)
        )


def append_torch(rows: Tensor | RowStore, target: Target, mirror: Target | None = None) -> None:
    _check(rows, target)
    stored = (target[1].maximum(mirror[1]) if mirror else target[1]).ge(0).nonzero()[:, 0]
    if len(stored):
        if isinstance(rows, RowStore):
            packed = rows.read(stored)
        else:
            values, format = rows.index_select(0, stored)[:, None], target[0].format
            packed = fp4.encode(values) if format.is_rotated_fp4 else encode(values, format)
        for store, slots in (target, mirror) if mirror else (target,):
            slots = slots.index_select(0, stored)
            own = slots.ge(0).nonzero()[:, 0]
            store.write(slots.index_select(0, own), packed.index_select(0, own))


def _check(rows: Tensor | RowStore, target: Target) -> None:
    store, slots = target
    if isinstance(rows, RowStore):
        if rows.format != store.format or rows.rows < slots.shape[0]:
            raise LayoutError(f"packed rows must be {len(slots)} or more, in the format of their target")
        return
    shape = [len(slots), store.format.elements]
    if [*rows.shape] != shape or not rows.is_floating_point() or rows.device != slots.device:
        found = f"{rows.dtype} {[*rows.shape]} on {rows.device}"
        raise LayoutError(f"rows must be floating point {shape} on {slots.device}, not {found}")
    if rows.stride(1) != 1:
        raise LayoutError(f"a row's elements must be contiguous, but the strides are {rows.stride()}")
