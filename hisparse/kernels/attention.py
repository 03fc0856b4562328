"""Sparse attention: one softmax over a token's window, its history rows and a sink for each head.

A row is both key and value for all heads. Rows are summed in the order in which they are listed,
never by address, so the result does not depend on where they lie.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.batch import Tokens
from hisparse.kernels.codec import gather, load_rows
from hisparse.kernels.paging import PagedRows, load_slots, translate
from hisparse.kernels.store import RowStore, StoreArgument
from hisparse.units import ceil_div, next_power_of_two

_TWIN_ELEMENTS = 1 << 22  # Bounds the twin's [tokens, rows, elements] gather.
_PROGRAMS = 128  # About one for each multiprocessor of an H100.
_FLOOR = tl.constexpr(-1e30)  # A finite start for the running maximum, so that empty blocks give no NaN.


class Window(NamedTuple):
    """A token at position p sees positions p - `tokens` + 1 to p, at slots base + position mod `ring`."""

    store: RowStore
    base: Tensor  # int32 [tokens]
    ring: int
    tokens: int


class ListedRows(NamedTuple):
    store: RowStore
    slots: Tensor  # Contiguous int32 [tokens, k], -1 for none.


History = ListedRows | PagedRows


class _Shape(NamedTuple):
    heads: int
    head_block: int
    row_block: int
    window_tokens: int
    ratio: int  # 0 for listed rows
    split: bool


@triton.jit
def _accumulate(
    query: tl.tensor, rows: tl.tensor, present: tl.tensor, scale: float, state: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    maximum, total, output = state
    logits = tl.dot(query, tl.trans(rows), input_precision="ieee") * scale
    logits = tl.where(present[None, :], logits, float("-inf"))
    raised = tl.maximum(maximum, tl.max(logits, 1))
    weights, decay = tl.exp(logits - raised[:, None]), tl.exp(maximum - raised)
    output = tl.dot(weights.to(rows.dtype), rows, output * decay[:, None], input_precision="ieee")
    return raised, total * decay + tl.sum(weights, 1), output


@triton.jit
def _normalise(state: tl.tuple, sink: tl.tensor) -> tl.tensor:
    maximum, total, output = state
    raised = tl.maximum(maximum, sink)
    decay = tl.exp(maximum - raised)
    return output * (decay / tl.maximum(total * decay + tl.exp(sink - raised), 1e-30))[:, None]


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
) -> None:
    head_blocks: tl.constexpr = (shape.heads + shape.head_block - 1) // shape.head_block
    token = (tl.program_id(0) // head_blocks).to(tl.int64)
    head = tl.program_id(0) % head_blocks * shape.head_block + tl.arange(0, shape.head_block)
    split, splits = tl.program_id(1), tl.num_programs(1)
    element, lane = tl.arange(0, window.block), tl.arange(0, shape.row_block)
    elements: tl.constexpr = window.format.elements
    inside = (head < shape.heads)[:, None] & (element < elements)[None, :]
    query = tl.load(
        queries + (token * shape.heads + head)[:, None] * elements + element[None, :], inside, 0.0
    )
    position = tl.load(tokens.position + token)
    state = (
        tl.full((shape.head_block,), _FLOOR, tl.float32),
        tl.zeros((shape.head_block,), tl.float32),
        tl.zeros((shape.head_block, window.block), tl.float32),
    )
    base = tl.load(window_base + token)
    oldest = tl.maximum(position - shape.window_tokens + 1, 0)
    for first in range(oldest + split * shape.row_block, position + 1, splits * shape.row_block):
        slots = tl.where(first + lane <= position, base + (first + lane) % ring, -1)
        state = _accumulate(query, load_rows(window, slots, query.dtype), slots >= 0, scale, state)
    if lists is not None:
        if shape.ratio > 0:
            count = (position + 1) // shape.ratio
            own = lists + tl.load(tokens.line + token).to(tl.int64) * list_width
        else:
            count = tl.where(position >= 0, list_width, 0)
            own = lists + token * list_width
        # Blocks are dealt to the splits in turn, and the deal goes on where the window's ended.
        turn = (split + splits - tl.cdiv(shape.window_tokens, shape.row_block) % splits) % splits
        for first in range(turn * shape.row_block, count, splits * shape.row_block):
            row = first + lane
            if shape.ratio > 0:
                slots = load_slots(own, row, row < count, history.page_rows)
            else:
                slots = tl.load(own + row, row < count, -1)
            state = _accumulate(query, load_rows(history, slots, query.dtype), slots >= 0, scale, state)
    place = (token * shape.heads + head) * splits + split
    if shape.split:
        tl.store(statistics + place * 2, state[0], head < shape.heads)
        tl.store(statistics + place * 2 + 1, state[1], head < shape.heads)
        result = state[2]
    else:
        result = _normalise(state, tl.load(sinks + head, head < shape.heads, 0.0))
    tl.store(out + place[:, None] * elements + element[None, :], result, inside)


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
) -> None:
    head = tl.program_id(0).to(tl.int64)
    place, element = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK)[None, :]
    maxima = tl.load(statistics + place * 2)
    maximum = tl.max(maxima, 0, keep_dims=True)
    decay = tl.exp(maxima - maximum)
    total = tl.sum(tl.load(statistics + place * 2 + 1) * decay, 0, keep_dims=True)
    outputs = tl.load(partial + place[:, None] * ELEMENTS + element, element < ELEMENTS, 0.0)
    output = tl.sum(outputs * decay[:, None], 0, keep_dims=True)
    result = _normalise((maximum, total, output), tl.load(sinks + head % HEADS))
    tl.store(out + head * ELEMENTS + element, result, element < ELEMENTS)


def _tiling(queries: Tensor) -> tuple[int, int, int, int]:
    """Heads and rows in a block, splits of a token's rows, and warps."""
    count, heads, elements = queries.shape
    if queries.dtype == torch.float32 or elements > 512:  # Wider blocks would not fit shared memory.
        head_block, row_block, warps = 16, 16, 8
    elif count <= 2 or heads <= 16:
        head_block, row_block, warps = 16, 32, 4
    else:
        head_block, row_block, warps = 64, 32, 8
    # A small batch cannot fill the GPU, so its rows are split among programs and merged.
    splits = min(max(_PROGRAMS // next_power_of_two(count * ceil_div(heads, head_block)), 1), 16)
    return head_block, row_block, splits, warps


def attention_triton(
    queries: Tensor, sinks: Tensor, tokens: Tokens, window: Window, history: History | None = None
) -> Tensor:
    """Attends with `queries` [tokens, heads, elements]; `sinks` is float32 [heads]. Padding gives zeros.

    The products are in the type of the queries, and the sums in float32.
    """
    count, heads, elements = queries.shape
    head_block, row_block, splits, warps = _tiling(queries)
    out = torch.empty_like(queries, memory_format=torch.contiguous_format)
    partial, statistics = out, None
    if splits > 1:
        partial = queries.new_empty((count, heads, splits, elements), dtype=torch.float32)
        statistics = partial.new_empty((count, heads, splits, 2))
    ratio = history.ratio if isinstance(history, PagedRows) else 0
    shape = _Shape(heads, head_block, row_block, window.tokens, ratio, splits > 1)
    _attention_kernel[count * ceil_div(heads, head_block), splits](
        queries.contiguous(),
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
        _Shape(*map(tl.constexpr, shape)),
        num_warps=warps,
        num_stages=1,
    )
    if splits > 1:
        block = next_power_of_two(elements)
        _merge_kernel[(count * heads,)](partial, statistics, sinks, out, heads, elements, block, splits)
    return out


def attention_torch(
    queries: Tensor, sinks: Tensor, tokens: Tokens, window: Window, history: History | None = None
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
    out = torch.empty_like(queries)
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
