"""Indexer scores over paged keys: score(t, j) = sum over heads of weight x max(0, query . key j)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.body.matrices import MXFP4_SHRINK, widen_mxfp4
from hisparse.kernels.rows import fp4
from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.codec import gather, load_rows, power_of_two, quantise, quantise_tiles
from hisparse.kernels.rows.paging import PagedRows, load_slots, translate
from hisparse.kernels.rows.store import StoreArgument, locate, scale_pointers
from hisparse.layout.formats import RowFormat
from hisparse.units import ceil_div, next_power_of_two

_TWIN_ELEMENTS = 1 << 23  # Bounds the twin's [tokens, heads, rows] product.
_SHRINK = tl.constexpr(MXFP4_SHRINK)


@triton.jit(do_not_specialize=["width", "span"])
def _scores_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: StoreArgument,
    table: tl.tensor,
    tokens: Tokens,
    out: tl.tensor,
    table_pages: int,
    width: int,
    span: int,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * span
    end = tl.minimum(tl.minimum((tl.load(tokens.position + token) + 1) // RATIO, width), first + span)
    if first < end:
        format: tl.constexpr = keys.format
        pages = table + tl.load(tokens.line + token).to(tl.int64) * table_pages
        head, element = (
            tl.arange(0, HEAD_BLOCK),
            tl.arange(0, max(keys.block, 32) if format.fp8_elements else keys.block),
        )
        in_row = element[None, :] < format.elements
        source = queries + (token * HEADS + head[:, None]) * format.elements + element[None, :]
        query = tl.load(source, (head[:, None] < HEADS) & in_row, 0.0).to(tl.float32)
        weight = tl.load(weights + token * HEADS + head, head < HEADS, 0.0).to(tl.float32)
        if format.fp8_elements > 0:
            query, exponents = quantise_tiles(query)
            weight *= power_of_two(exponents)
        elif format.plain_bytes == 2:
            query = query.to(tl.bfloat16)
        for start in range(first, end, ROWS):
            row = start + tl.arange(0, ROWS)
            seen = row < end
            slot = load_slots(pages, row, seen, keys.page_rows)
            if format.fp8_elements > 0:
                body, tail = locate(keys, slot, 0)
                codes = body.to(tl.pointer_type(tl.float8e4nv))[:, None] + element[None, :]
                products = tl.dot(tl.load(codes, seen[:, None] & in_row, 0.0), tl.trans(query))
                scale = tl.load(scale_pointers(keys, body, tail), seen, 0.0)
            else:
                products = tl.dot(load_rows(keys, slot, query.dtype), tl.trans(query), input_precision="ieee")
                scale = 1.0
            scores = tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1) * scale
            tl.store(out + token * width + row, scores, seen)


@triton.jit(do_not_specialize=["width", "span"])
def _fp4_scores_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: StoreArgument,
    table: tl.tensor,
    tokens: Tokens,
    out: tl.tensor,
    table_pages: int,
    width: int,
    span: int,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Hopper multiplies no FP4, so each block of a key is widened to bfloat16 in registers.

    That takes scales from about 2^-60 to 2^64, far more than normalised keys span.
    """
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * span
    end = tl.minimum(tl.minimum((tl.load(tokens.position + token) + 1) // RATIO, width), first + span)
    if first < end:
        pages = table + tl.load(tokens.line + token).to(tl.int64) * table_pages
        head, word = tl.arange(0, HEAD_BLOCK), tl.arange(0, fp4.BLOCK)[None, :]
        source = queries + (token * HEADS + head[:, None]) * fp4.ELEMENTS + word
        weight = tl.load(weights + token * HEADS + head, head < HEADS, 0.0).to(tl.float32) * _SHRINK
        blocks = ()
        for block in tl.static_range(fp4.BLOCKS):
            blocks += (tl.load(source + block * fp4.BLOCK, head[:, None] < HEADS, 0.0),)  # type: ignore[assignment]
        for start in range(first, end, ROWS):
            row = start + tl.arange(0, ROWS)
            seen = row < end
            body, tail = locate(keys, load_slots(pages, row, seen, keys.page_rows), 0)
            words = tl.load(body.to(tl.pointer_type(tl.int16))[:, None] + word, seen[:, None], 0)
            scales = tl.load(tail.to(tl.pointer_type(tl.int32))[:, None], seen[:, None], 0)
            products = tl.zeros((ROWS, HEAD_BLOCK), tl.float32)
            for block in tl.static_range(fp4.BLOCKS):
                key = widen_mxfp4(words, scales, block).to(tl.bfloat16)
                products = tl.dot(key, tl.trans(blocks[block]), products)
            scores = tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1)
            tl.store(out + token * width + row, scores, seen)


def _tiling(scores: int, format: RowFormat) -> tuple[int, int, int, int]:
    """Keys in a block and in a program, warps and stages."""
    # Programs long enough to pay for loading their query, and short enough to share the GPU with a fetch.
    span = min(max(next_power_of_two(scores // 512), 256), 2048)
    if format.is_rotated_fp4:  # The page table takes half the stages: five keep two blocks in flight.
        return 128, span, 4, 5
    return 128 if format.fp8_elements else 64, span, 4, 3


def scores_triton(queries: Tensor, weights: Tensor, keys: PagedRows, tokens: Tokens, width: int) -> Tensor:
    """float32 [tokens, width], from `queries` [tokens, heads, elements] and `weights` [tokens, heads].

    Queries are rounded as the keys are: to e4m3 with a scale per head, to FP4 or to bfloat16. Columns past a
    token's last visible row hold anything.
    """
    count, heads, _ = queries.shape
    out = queries.new_empty((count, width), dtype=torch.float32)
    format = keys.store.format
    rows, span, warps, stages = _tiling(count * width, format)
    (_fp4_scores_kernel if format.is_rotated_fp4 else _scores_kernel)[count, ceil_div(width, span)](
        fp4.round_triton(queries) if format.is_rotated_fp4 else queries.contiguous(),
        weights.contiguous(),
        keys.store.argument,
        keys.table,
        tokens,
        out,
        keys.table.shape[1],
        width,
        span,
        RATIO=keys.ratio,
        HEADS=heads,
        HEAD_BLOCK=max(next_power_of_two(heads), 16),
        ROWS=rows,
        num_warps=warps,
        num_stages=stages,
    )
    return out


def scores_torch(queries: Tensor, weights: Tensor, keys: PagedRows, tokens: Tokens, width: int) -> Tensor:
    format = keys.store.format
    queries = queries.float()
    if format.is_rotated_fp4:
        queries = fp4.decode(fp4.encode(queries))
    elif format.fp8_elements:
        codes, scales = quantise(queries)
        queries = codes.float() * scales
    elif format.plain_bytes == 2:
        queries = queries.bfloat16().float()
    out = queries.new_zeros((len(queries), width))
    visible = ((tokens.position + 1) // keys.ratio).clamp_max(width)
    # A request's keys are decoded once for all its tokens.
    for line in tokens.line[visible > 0].unique().tolist():
        own = ((tokens.line == line) & (visible > 0)).nonzero()[:, 0]
        rows = torch.arange(int(visible[own].max()), device=own.device)
        slots = translate(keys.table, tokens.line[own[:1]], rows[None], keys.store.page_rows)[0]
        values = (
            fp4.decode(keys.store.read(slots)[:, 0]) if format.is_rotated_fp4 else gather(keys.store, slots)
        )
        for part in own.split(max(_TWIN_ELEMENTS // (len(rows) * queries.shape[1]), 1)):
            products = (queries[part] @ values.T).relu_()
            out[part, : len(rows)] = (weights[part, None].float() @ products)[:, 0]
    return out
