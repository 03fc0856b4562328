"""Copies rows between stores. With a pinned host store as the source, this is the fetch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.errors import LayoutError
from hisparse.kernels.rows.chain import await_previous, chaining
from hisparse.kernels.rows.store import RowStore, StoreArgument, locate
from hisparse.units import ceil_div, next_power_of_two, round_up


@triton.jit
def _words(pointers: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    return pointers.to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, WORDS)[None, :]


class _Shape(NamedTuple):
    layers: int
    row_vectors: int  # A body's 16-byte vectors, and one more that stands for the tail.
    entry_lanes: int
    tail_block: int
    vectors: int  # That a program has in flight.


@triton.jit
def _entries(index: tl.tensor, lane: tl.tensor, width: int, shape: _Shape) -> tl.tensor:
    """A row is seldom a power of two long, so a list's lanes run over (entry, layer, vector), flattened."""
    return index.to(tl.int64) * width + lane // shape.entry_lanes


@triton.jit
def _look_up(
    slots: tl.tensor,
    counts: tl.tensor,
    index: tl.tensor,
    lane: tl.tensor,
    lists: int,
    width: int,
    shape: _Shape,
) -> tuple[tl.tensor, tl.tensor]:
    """The slots of some lanes of a list, and how many lanes it uses. The two loads overlap."""
    lanes = tl.where(index < lists, width * shape.entry_lanes, 0)
    slot = tl.load(slots + _entries(index, lane, width, shape), lane < lanes, -1, cache_modifier=".cg")
    if counts is not None:
        lanes = tl.load(counts + index, index < lists, 0, cache_modifier=".cg") * shape.entry_lanes
    return slot, lanes


@triton.jit
def _move(
    source: StoreArgument,
    target: StoreArgument,
    source_slot: tl.tensor,
    target_slots: tl.tensor,
    place: tl.tensor,
    shape: _Shape,
    EARLY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Copies a vector for each lane: the one at `place` in its entry."""
    body_vectors: tl.constexpr = source.format.body_bytes // 16
    tail_words: tl.constexpr = source.format.tail_bytes // 4
    # A packed row's tail fills the vector after its body, so one read across the link takes both.
    packed: tl.constexpr = source.page_rows == 1 and tail_words <= 2
    moved = source_slot >= 0
    if shape.entry_lanes > shape.layers * shape.row_vectors:  # Eight lanes to a 128-byte line.
        place -= (locate(source, source_slot, 0)[0].to(tl.int64) >> 4 & 7).to(tl.int32)
        moved &= (place >= 0) & (place < shape.layers * shape.row_vectors)
    if not EARLY:
        target_slot = tl.load(target_slots, moved, -1)
        moved &= target_slot >= 0
    layer = tl.zeros_like(place)  # A division would become the 16-bit code that Triton 3.6 miscompiles.
    for later in tl.static_range(1, shape.layers):
        layer += (place >= later * shape.row_vectors).to(tl.int32)
    vector = place - layer * shape.row_vectors
    in_body, in_tail = moved & (vector < body_vectors), moved & (vector == body_vectors)
    source_body, source_tail = locate(source, source_slot, layer)
    words = tl.load(_words(source_body + vector * 16, 4), (moved if packed else in_body)[:, None])
    if EARLY:
        await_previous(CHAINED)
        target_slot = tl.load(target_slots, moved, 0, cache_modifier=".cg")
    target_body, target_tail = locate(target, target_slot, layer)
    tl.store(_words(target_body + vector * 16, 4), words, in_body[:, None])
    if packed and tail_words > 0:  # Word by word, so that each stays in the thread that read it.
        even, odd = tl.split(tl.reshape(words, (shape.vectors, 2, 2)))
        target_words = target_tail.to(tl.pointer_type(tl.int32))
        tl.store(target_words, tl.split(even)[0], in_tail)
        if tail_words > 1:
            tl.store(target_words + 1, tl.split(odd)[0], in_tail)
    elif tail_words > 0:
        used = in_tail[:, None] & (tl.arange(0, shape.tail_block)[None, :] < tail_words)
        tail = tl.load(_words(source_tail, shape.tail_block), used)
        tl.store(_words(target_tail, shape.tail_block), tail, used)


@triton.jit(do_not_specialize=["lists", "width"])
def _copy_rows_kernel(
    source: StoreArgument,
    target: StoreArgument,
    source_slots: tl.tensor,
    target_slots: tl.tensor,
    counts: tl.tensor,
    lists: int,
    width: int,
    shape: _Shape,
    EARLY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each turn looks up the next one's slots before it reads its own rows, so the link never idles."""
    if not EARLY:
        await_previous(CHAINED)
    start, offset = tl.program_id(0) * shape.vectors, tl.arange(0, shape.vectors)
    index, first = tl.program_id(1), start
    slot, lanes = _look_up(source_slots, counts, index, first + offset, lists, width, shape)
    while index < lists:
        next_index, next_first = index, first + tl.num_programs(0) * shape.vectors
        if next_first >= lanes:
            next_index, next_first = index + tl.num_programs(1), start
        coming = _look_up(source_slots, counts, next_index, next_first + offset, lists, width, shape)
        if first < lanes:
            lane = first + offset
            own, targets = (
                tl.where(lane < lanes, slot, -1),
                target_slots + _entries(index, lane, width, shape),
            )
            _move(source, target, own, targets, lane % shape.entry_lanes, shape, EARLY, CHAINED)
        index, first = next_index, next_first
        slot, lanes = coming
    if EARLY:  # With nothing to copy, too: the next launch waits for this one alone.
        await_previous(CHAINED)


FEW_PROGRAMS = 8  # Of a fetch for many requests.


def _launch_shape(on_device: bool, owners: int, few: int) -> tuple[int, int, int]:
    """Programs, lists in progress at once, and the vectors that a program has in flight.

    Across the link, a copy for a few requests is bound by latency, so it wants many programs. One for many
    is bound by how scattered its reads are, and stalls what shares its multiprocessors, so it wants `few`.
    """
    if on_device:
        return 256, 256, 1024
    if owners <= 16:
        return (64, 16, 1024) if owners < 4 else (128, 16, 2048)
    return few, few, 4096


def copy_rows_triton(
    source: RowStore,
    target: RowStore,
    source_slots: Tensor,
    target_slots: Tensor,
    counts: Tensor | None = None,
    follows_resolve: bool = False,
    few: int = FEW_PROGRAMS,
) -> None:
    """Copies every layer of the listed rows, and skips a pair with -1 on either side.

    The slots are contiguous int32 [requests, lists, width], [lists, width] or [width]. `counts` says how
    many entries of each list are in use. It is read on the device, so a graph can replay the copy. If the
    lists come from a `resolve` that was the last launch, `follows_resolve` lets the reads begin while that
    still evicts.
    """
    _check(source, target)
    width = source_slots.shape[-1]
    if not source_slots.numel():
        return
    lists, owners = source_slots.numel() // width, len(source_slots) if source_slots.dim() > 1 else 1
    row_vectors = source.format.body_bytes // 16 + bool(source.format.tail_bytes)
    entry_lanes = source.layers * row_vectors
    if source.page_rows == 1 and follows_resolve:
        entry_lanes = round_up(entry_lanes + 7, 8)
    if width * entry_lanes >= 1 << 30:
        raise LayoutError(f"a list of {width:,} rows is too long for one copy")
    programs, at_once, vectors = _launch_shape(source.pages.is_cuda and target.pages.is_cuda, owners, few)
    at_once, tail_block = min(lists, at_once), next_power_of_two(source.format.tail_bytes // 4)
    _copy_rows_kernel[min(programs // at_once, ceil_div(width * entry_lanes, vectors)), at_once](
        source.argument,
        target.argument,
        source_slots,
        target_slots,
        counts,
        lists,
        width,
        _Shape(*map(tl.constexpr, (source.layers, row_vectors, entry_lanes, tail_block, vectors))),
        EARLY=follows_resolve,
        num_warps=min(vectors // 64, 16),
        **chaining(source_slots),
    )


def copy_rows_torch(
    source: RowStore,
    target: RowStore,
    source_slots: Tensor,
    target_slots: Tensor,
    counts: Tensor | None = None,
    follows_resolve: bool = False,
    few: int = FEW_PROGRAMS,
) -> None:
    _check(source, target)
    moved = (source_slots >= 0) & (target_slots >= 0)
    if counts is not None:
        moved &= torch.arange(moved.shape[-1], device=moved.device) < counts.view(*moved.shape[:-1], 1)
    target.write(target_slots.masked_select(moved), source.read(source_slots.masked_select(moved)))


def _check(source: RowStore, target: RowStore) -> None:
    if source.format != target.format or source.layers != target.layers:
        raise LayoutError("rows can be copied only between stores of the same format and layer count")
