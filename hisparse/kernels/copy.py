"""Copies rows between stores. With a pinned host store as the source, this is the fetch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.errors import LayoutError
from hisparse.kernels.store import RowStore, StoreArgument, locate
from hisparse.units import ceil_div, next_power_of_two

_VECTORS = 1024  # 16-byte vectors that a program has in flight.
# Reads of host memory are limited by how scattered they are, so few programs beat many.
_HOST_PROGRAMS, _HOST_LISTS = 16, 16
_DEVICE_PROGRAMS = 256


@triton.jit
def _words(pointers: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    return pointers.to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, WORDS)[None, :]


@triton.jit(do_not_specialize=["lists", "width"])
def _copy_rows_kernel(
    source: StoreArgument,
    target: StoreArgument,
    source_slots: tl.tensor,
    target_slots: tl.tensor,
    counts: tl.tensor,
    lists: int,
    width: int,
    LAYERS: tl.constexpr,
    TAIL_WORDS: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    # A row is seldom a power of two long, so lanes run over (row, layer, vector), flattened. The lane
    # after a body's last vector moves the tail.
    body_vectors: tl.constexpr = source.format.body_bytes // 16
    row_vectors: tl.constexpr = body_vectors + (1 if source.format.tail_bytes > 0 else 0)
    for index in range(tl.program_id(1), lists, tl.num_programs(1)):
        count = width
        if counts is not None:
            count = tl.load(counts + index)
        first_entry = tl.cast(index, tl.int64) * width
        lanes = count * (LAYERS * row_vectors)
        for first in range(tl.program_id(0) * VECTORS, lanes, tl.num_programs(0) * VECTORS):
            lane = first + tl.arange(0, VECTORS)
            vector, layer = lane % row_vectors, lane // row_vectors % LAYERS
            entry = first_entry + lane // (LAYERS * row_vectors)
            source_slot = tl.load(source_slots + entry, lane < lanes, -1)
            target_slot = tl.load(target_slots + entry, lane < lanes, -1)
            moved = (source_slot >= 0) & (target_slot >= 0)
            source_body, source_tail = locate(source, source_slot, layer)
            target_body, target_tail = locate(target, target_slot, layer)
            in_body = (moved & (vector < body_vectors))[:, None]
            in_tail = (moved & (vector == body_vectors))[:, None]
            tail_words: tl.constexpr = source.format.tail_bytes // 4
            # A packed row's tail fills the vector after its body, so one read across the link takes both.
            packed: tl.constexpr = source.page_rows == 1 and tail_words <= 4
            words = tl.load(_words(source_body + vector * 16, 4), moved[:, None] if packed else in_body)
            if tail_words > 0:
                width_words: tl.constexpr = 4 if packed else TAIL_WORDS
                in_tail &= tl.arange(0, width_words)[None, :] < tail_words
                tail = words if packed else tl.load(_words(source_tail, width_words), in_tail)
                tl.store(_words(target_tail, width_words), tail, in_tail)
            tl.store(_words(target_body + vector * 16, 4), words, in_body)


def copy_rows_triton(
    source: RowStore,
    target: RowStore,
    source_slots: Tensor,
    target_slots: Tensor,
    counts: Tensor | None = None,
) -> None:
    """Copies every layer of the listed rows, and skips a pair with -1 on either side.

    The slots are contiguous int32 [lists, width], or [width]. `counts` says how many entries of each
    list are in use. It is read on the device, so a graph can replay the copy.
    """
    _check(source, target)
    width = source_slots.shape[-1]
    if not source_slots.numel():
        return
    lists = source_slots.numel() // width
    lanes = width * source.layers * ceil_div(source.format.row_bytes, 16)
    if lanes >= 1 << 30:
        raise LayoutError(f"a list of {width:,} rows is too long for one copy")
    programs = _DEVICE_PROGRAMS if source.pages.is_cuda and target.pages.is_cuda else _HOST_PROGRAMS
    at_once = min(lists, programs if programs == _DEVICE_PROGRAMS else _HOST_LISTS)
    _copy_rows_kernel[min(programs // at_once, ceil_div(lanes, _VECTORS)), at_once](
        source.argument,
        target.argument,
        source_slots,
        target_slots,
        counts,
        lists,
        width,
        LAYERS=source.layers,
        TAIL_WORDS=next_power_of_two(source.format.tail_bytes // 4),
        VECTORS=_VECTORS,
        num_warps=_VECTORS // 64,
    )


def copy_rows_torch(
    source: RowStore,
    target: RowStore,
    source_slots: Tensor,
    target_slots: Tensor,
    counts: Tensor | None = None,
) -> None:
    _check(source, target)
    moved = (source_slots >= 0) & (target_slots >= 0)
    if counts is not None:
        moved &= torch.arange(moved.shape[-1], device=moved.device) < counts[:, None]
    target.write(target_slots[moved], source.read(source_slots[moved]))


def _check(source: RowStore, target: RowStore) -> None:
    if source.format != target.format or source.layers != target.layers:
        raise LayoutError("rows can be copied only between stores of the same format and layer count")
