"""Sparse attention: one softmax over a token's window, its history rows and a sink for each head.

A row is both key and value for all heads. Rows are summed in the order in which they are listed,
never by address, so the result does not depend on where they lie.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels import gpu
from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.chain import await_previous, chaining
from hisparse.kernels.rows.codec import gather, load_columns, prefetch_rows
from hisparse.kernels.rows.paging import ListedRows, PagedRows, load_slots, translate
from hisparse.kernels.rows.store import RowStore, StoreArgument, locate
from hisparse.layout.formats import RowFormat
from hisparse.units import ceil_div, next_power_of_two

_TWIN_ELEMENTS = 1 << 22  # Bounds the twin's [tokens, rows, elements] gather.
_FLOOR = tl.constexpr(-1e30)  # A finite start for the running maximum, so that empty blocks give no NaN.


class Window(NamedTuple):
    """A token at position p sees positions p - `tokens` + 1 to p, at slots base + position mod `ring`."""

    store: RowStore
    base: Tensor  # int32 [tokens]
    ring: int
    tokens: int


History = ListedRows | PagedRows


class _Tiling(NamedTuple):
    heads: int
    rows: int
    splits: int  # A small batch cannot fill the GPU, so a token's rows are split among programs and merged.
    warps: int


class _Shape(NamedTuple):
    heads: int
    window_tokens: int
    ratio: int  # 0 for listed rows
    # A row is taken in *strips* of `width` elements: first the e4m3 ones, then the plain ones.
    width: int
    strips: int
    starts: tuple[int, ...]  # Of each strip, then the row's end.


@triton.jit
def _elements(STRIP: tl.constexpr, shape: _Shape) -> tuple[tl.tensor, tl.tensor]:
    """A strip's elements [1, width], and which of them exist."""
    element = shape.starts[STRIP] + tl.arange(0, shape.width)[None, :]
    return element, element < shape.starts[STRIP + 1]


@triton.jit
def _accumulate(
    query: tl.tuple,
    store: StoreArgument,
    places: tl.tuple,
    following: tl.tuple,
    scale: float,
    state: tl.tuple,
    shape: _Shape,
    tile: _Tiling,
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    maximum, total, output = state
    logits = tl.zeros((tile.heads, tile.rows), tl.float32)
    rows: tl.tuple = ()
    for strip in tl.static_range(shape.strips):
        rows += (load_columns(store, places, shape.starts[strip], shape.width, query[0].dtype),)
    prefetch_rows(store, following)
    for strip in tl.static_range(shape.strips):
        # One round. If Triton sees a product feed another, it has every group of four warps compute all of
        # the first; inside a loop of unknown length, they share it.
        for _ in tl.range(tl.num_programs(2) if tile.heads == 64 else 1, disable_licm=True):
            logits = tl.dot(query[strip], tl.trans(rows[strip]), logits, input_precision="ieee")
    logits = tl.where(places[2][None, :], logits * scale, float("-inf"))
    raised = tl.maximum(maximum, tl.max(logits, 1))
    weights, decay = tl.exp(logits - raised[:, None]), tl.exp(maximum - raised)
    total = total * decay + tl.sum(weights, 1)
    weights = weights.to(query[0].dtype)
    summed: tl.tuple = ()
    for strip in tl.static_range(shape.strips):
        summed += (tl.dot(weights, rows[strip], output[strip] * decay[:, None], input_precision="ieee"),)
    return raised, total, summed


@triton.jit
def _places(
    row: tl.tensor,
    window: StoreArgument,
    history: StoreArgument,
    lists: tl.tensor,
    own: tl.tuple,
    shape: _Shape,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The bodies and tails of a token's rows, and which exist. Those below 0 are the window's."""
    base, ring, position, count = own
    seen = position + 1 + row
    present = (row < 0) & (row >= -shape.window_tokens) & (seen >= 0)
    body, tail = locate(window, base + seen % ring, 0)
    if lists is not None:
        listed = (row >= 0) & (row < count)
        if shape.ratio > 0:
            slots = load_slots(lists, row, listed, history.page_rows)
        else:
            slots = tl.load(lists + row, listed, -1)
        old_body, old_tail = locate(history, slots, 0)
        body, tail = tl.where(row < 0, body, old_body), tl.where(row < 0, tail, old_tail)
        present |= slots >= 0
    return body, tail, present


@triton.jit
def _normaliser(maximum: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tl.tensor:
    raised = tl.maximum(maximum, sink)
    decay = tl.exp(maximum - raised)
    return (decay / tl.maximum(total * decay + tl.exp(sink - raised), 1e-30))[:, None]


@triton.jit(do_not_specialize=["ring", "list_width"])
def _attention_kernel(
    queries: tl.tensor,
    sinks: tl.tensor,
    tokens: Tokens,
    window: StoreArgument,
    window_base: tl.tensor,
    ring: int,
    history: StoreArgument,
    lists: tl.tensor,
    list_width: int,
    out: tl.tensor,
    statistics: tl.tensor,
    scale: float,
    shape: _Shape,
    tile: _Tiling,
) -> None:
    head_blocks: tl.constexpr = (shape.heads + tile.heads - 1) // tile.heads
    token = (tl.program_id(0) // head_blocks).to(tl.int64)
    head = tl.program_id(0) % head_blocks * tile.heads + tl.arange(0, tile.heads)
    split, lane, real = tl.program_id(1), tl.arange(0, tile.rows), head < shape.heads
    elements: tl.constexpr = window.format.elements
    query: tl.tuple = ()
    output: tl.tuple = ()
    for strip in tl.static_range(shape.strips):
        element, exists = _elements(strip, shape)
        source = queries + (token * shape.heads + head)[:, None] * elements + element
        query += (tl.load(source, real[:, None] & exists, 0.0),)
        output += (tl.zeros((tile.heads, shape.width), tl.float32),)
    state = (tl.full((tile.heads,), _FLOOR, tl.float32), tl.zeros((tile.heads,), tl.float32), output)
    position, count = tl.load(tokens.position + token), 0
    if shape.ratio > 0:
        count = (position + 1) // shape.ratio
        lists += tl.load(tokens.line + token).to(tl.int64) * list_width
    elif lists is not None:
        count = tl.where(position >= 0, list_width, 0)
        lists += token * list_width
    own, stride = (tl.load(window_base + token), ring, position, count), tile.splits * tile.rows
    window_rows: tl.constexpr = (shape.window_tokens + tile.rows - 1) // tile.rows * tile.rows
    # What would be hoisted out of this loop would spill registers.
    for first in tl.range(split * tile.rows - window_rows, count, stride, disable_licm=True):
        places = _places(lane + first, window, history, lists, own, shape)
        following = _places(lane + first + stride, window, history, lists, own, shape)
        state = _accumulate(query, window, places, following, scale, state, shape, tile)
    maximum, total, output = state
    place = (token * shape.heads + head) * tile.splits + split
    if tile.splits > 1:
        tl.store(statistics + place * 2, maximum, real)
        tl.store(statistics + place * 2 + 1, total, real)
        factor = 1.0
    else:
        factor = _normaliser(maximum, total, tl.load(sinks + head, real, 0.0))
    for strip in tl.static_range(shape.strips):
        element, exists = _elements(strip, shape)
        tl.store(out + place[:, None] * elements + element, output[strip] * factor, real[:, None] & exists)


@triton.jit
def _merge_kernel(
    partial: tl.tensor,
    statistics: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    head = tl.program_id(0).to(tl.int64)
    place, element = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK)[None, :]
    maxima = tl.load(statistics + place * 2)
    maximum = tl.max(maxima, 0, keep_dims=True)
    decay = tl.exp(maxima - maximum)
    total = tl.sum(tl.load(statistics + place * 2 + 1) * decay, 0, keep_dims=True)
    outputs = tl.load(partial + place[:, None] * ELEMENTS + element, element < ELEMENTS, 0.0)
    output = tl.sum(outputs * decay[:, None], 0, keep_dims=True)
    result = output * _normaliser(maximum, total, tl.load(sinks + head % HEADS))
    tl.store(out + head * ELEMENTS + element, result, element < ELEMENTS)


def _tiling(queries: Tensor, format: RowFormat) -> _Tiling:
    (count, heads, elements), target = queries.shape, gpu.describe(queries)
    if queries.dtype == torch.float32 or elements > 512:  # Wider blocks would not fit shared memory.
        head_block, row_block, warps = 16, 16, 8
    elif count <= 2 or heads <= 16:
        head_block, row_block, warps = 16, 32, 4
    elif not target.is_hopper:
        # The sums of 64 heads fill all of a B200's tensor memory, and elsewhere spill registers.
        head_block, row_block, warps = 32, 32, 8
    else:
        # 128 rows just fit registers and shared memory, if they are eight strips of which one is plain.
        compact = format.fp8_elements % 64 == 0 and elements - format.fp8_elements <= 64
        # Where a token's rows are split among programs, smaller blocks divide them more evenly.
        is_split = 2 * count * ceil_div(heads, 64) <= target.multiprocessors
        head_block, row_block, warps = 64, (64 if is_split else 128) if compact else 32, 8
    spare = target.multiprocessors // (count * ceil_div(heads, head_block))
    splits = min(next_power_of_two(spare + 1) // 2, 16, 1024 // row_block)
    return _Tiling(head_block, row_block, max(splits, 1), warps)


def _shape(heads: int, window: Window, history: History | None) -> _Shape:
    format = window.store.format
    width = max(min(next_power_of_two(format.elements), 64), 16)
    starts = (*range(0, format.fp8_elements, width), *range(format.fp8_elements, format.elements, width))
    ratio = history.ratio if isinstance(history, PagedRows) else 0
    return _Shape(heads, window.tokens, ratio, width, len(starts), (*starts, format.elements))


def attention_triton(
    queries: Tensor,
    sinks: Tensor,
    tokens: Tokens,
    window: Window,
    history: History | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Attends with `queries` [tokens, heads, elements]; `sinks` is float32 [heads]. Padding gives zeros.

    The products are in the type of the queries, and the sums in float32. `out` is contiguous.
    """
    queries = queries.contiguous()
    out, count = torch.empty_like(queries) if out is None else out, len(queries)
    head_blocks = ceil_div(queries.shape[1], _tiling(queries, window.store.format).heads)
    wave = max(gpu.describe(queries).multiprocessors // head_blocks, 1)
    # A last wave of programs that leaves half of the GPU idle is launched apart, so that it is split.
    cut = count - count % wave if wave < count < 8 * wave and count % wave <= wave // 2 else count
    for part in [slice(0, cut), slice(cut, count)][: 1 + (cut < count)]:
        rows = ListedRows(history.store, history.slots[part]) if isinstance(history, ListedRows) else history
        _launch(
            queries[part], sinks, tokens.cut(part), window._replace(base=window.base[part]), rows, out[part]
        )
    return out


def _launch(
    queries: Tensor, sinks: Tensor, tokens: Tokens, window: Window, history: History | None, out: Tensor
) -> None:
    (count, heads, elements), tile = queries.shape, _tiling(queries, window.store.format)
    splits = tile.splits
    partial, statistics = out, None
    if splits > 1:
        partial = queries.new_empty((count, heads, splits, elements), dtype=torch.float32)
        statistics = partial.new_empty((count, heads, splits, 2))
    _attention_kernel[count * ceil_div(heads, tile.heads), splits](
        queries,
        sinks,
        tokens,
        window.store.argument,
        window.base,
        window.ring,
        history.store.argument if history else None,
        history[1] if history else None,
        history[1].shape[1] if history else 0,
        partial,
        statistics,
        elements**-0.5,
        _Shape(*map(tl.constexpr, _shape(heads, window, history))),
        _Tiling(*map(tl.constexpr, tile)),
        num_warps=tile.warps,
        num_stages=1,
    )
    if splits > 1:
        block = next_power_of_two(elements)
        _merge_kernel[(count * heads,)](
            partial, statistics, sinks, out, heads, elements, block, splits, **chaining(out)
        )


def attention_torch(
    queries: Tensor,
    sinks: Tensor,
    tokens: Tokens,
    window: Window,
    history: History | None = None,
    out: Tensor | None = None,
) -> Tensor:
    position = tokens.position[:, None]
    seen = position - torch.arange(window.tokens - 1, -1, -1, device=queries.device)
    sources = [
        ListedRows(window.store, torch.where(seen >= 0, window.base[:, None] + seen % window.ring, -1))
    ]
    if isinstance(history, PagedRows):
        visible = (position + 1) // history.ratio
        row = torch.arange(int(visible.max()), device=queries.device)
        slots = translate(
            history.table, tokens.line, torch.where(row < visible, row, -1), history.store.page_rows
        )
        sources.append(ListedRows(history.store, slots))
    elif history:
        sources.append(ListedRows(history.store, torch.where(position >= 0, history.slots, -1)))
    absent = torch.cat([source.slots for source in sources], 1)[:, None] < 0
    out = torch.empty_like(queries) if out is None else out
    elements = queries.shape[2]
    step = max(_TWIN_ELEMENTS // (absent.shape[2] * elements), 1)
    for first in range(0, len(queries), step):
        part = slice(first, first + step)
        rows = torch.cat([_gather_once(store, slots[part]) for store, slots in sources], 1)
        rows = rows.to(queries.dtype).float()
        logits = (queries[part].float() @ rows.mT * elements**-0.5).masked_fill_(absent[part], -torch.inf)
        logits = torch.cat([logits, sinks.clamp_min(-1e30)[:, None].expand(len(logits), -1, 1)], 2)
        out[part] = logits.softmax(2)[..., :-1] @ rows
    return out


def _gather_once(store: RowStore, slots: Tensor) -> Tensor:
    """Neighbouring tokens share most rows, so each distinct row is decoded once."""
    distinct, inverse = slots.unique(return_inverse=True)
    return torch.nn.functional.embedding(inverse, gather(store, distinct))
