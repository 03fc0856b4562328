"""Indexer scores over paged keys: score(t, j) = sum over heads of weight x max(0, query . key j)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.body.matrices import MXFP4_SHRINK, widen_mxfp4
from hisparse.kernels.rows import fp4
from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.codec import gather, load_rows, power_of_two, quantise, quantise_tiles
from hisparse.kernels.rows.paging import PagedRows, translate
from hisparse.kernels.rows.store import StoreArgument, locate, scale_pointers
from hisparse.layout.formats import RowFormat
from hisparse.units import ceil_div, next_power_of_two

_TWIN_ELEMENTS = 1 << 23  # Bounds the twin's [tokens, heads, rows] product.
_SHRINK = tl.constexpr(MXFP4_SHRINK)


@triton.jit
def _widen_keys(body: tl.tensor, tail: tl.tensor) -> tl.tensor:
    """Hopper multiplies no FP4, so keys become bfloat16, over `MXFP4_SHRINK`, in registers.

    That takes scales from about 2^-60 to 2^64, far more than normalised keys span.
    """
    words = tl.load(body.to(tl.pointer_type(tl.int16))[:, None] + tl.arange(0, fp4.BLOCK)[None, :])
    scales = tl.load(tail.to(tl.pointer_type(tl.int32))[:, None])
    first = tl.join(widen_mxfp4(words, scales, 0), widen_mxfp4(words, scales, 1))
    second = tl.join(widen_mxfp4(words, scales, 2), widen_mxfp4(words, scales, 3))
    blocks = tl.permute(tl.join(first, second), (0, 3, 2, 1))
    return tl.reshape(blocks, (body.shape[0], fp4.ELEMENTS)).to(tl.bfloat16)


@triton.jit(do_not_specialize=["width", "span"])
def _scores_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    weight_stride: int,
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
    FP4: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Scores a `span` of one token's pages. It reads them whole, and drops the rows that it cannot see."""
    format: tl.constexpr = keys.format
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * span
    visible = tl.minimum((tl.load(tokens.position + token) + 1) // RATIO, width)
    end = tl.minimum(tl.cdiv(visible, keys.page_rows), first + span)
    if first < end:
        pages = table + tl.load(tokens.line + token).to(tl.int64) * table_pages
        head, row = tl.arange(0, HEAD_BLOCK), tl.arange(0, keys.page_rows)
        element = tl.arange(0, max(keys.block, 32) if format.fp8_elements else keys.block)[None, :]
        in_row = element < format.elements
        source = queries + (token * HEADS + head[:, None]) * format.elements + element
        query = tl.load(source, (head[:, None] < HEADS) & in_row, 0.0)
        weight = tl.load(weights + token * weight_stride + head, head < HEADS, 0.0).to(tl.float32) / 2
        if FP4:
            weight *= _SHRINK
        elif format.fp8_elements > 0:
            query, exponents = quantise_tiles(query.to(tl.float32))
            weight *= power_of_two(exponents)
        else:
            query = query.to(tl.bfloat16 if format.plain_bytes == 2 else tl.float32)
        bodies, tails = locate(keys, row, 0)
        # With stages of its own, the loop loads the scales ahead too.
        for index in tl.range(first, end, num_stages=STAGES):
            page, scale = tl.load(pages + index), 1.0
            offset = page.to(tl.int64) * keys.page_stride
            if FP4:
                values = _widen_keys(bodies + offset, tails + offset)
            elif format.fp8_elements > 0:
                values = tl.load(
                    (bodies + offset).to(tl.pointer_type(tl.float8e4nv))[:, None] + element, in_row, 0.0
                )
                scale = tl.load(scale_pointers(keys, bodies + offset, tails + offset))
            else:
                values = load_rows(keys, page * keys.page_rows + row, query.dtype)
            products = tl.dot(values, tl.trans(query), input_precision="ieee")
            # Twice max(0, product), in instructions that run at twice the rate.
            scores = tl.sum((products + tl.abs(products)) * weight[None, :], 1) * scale
            place = index * keys.page_rows + row
            tl.store(out + token * width + place, scores, place < visible)


def _tiling(pages: int, format: RowFormat) -> tuple[int, int]:
    """Pages in a program, and stages. The page table takes half of those: five keep two pages in flight."""
    # Programs long enough to pay for loading their query, and short enough to share the GPU with a fetch.
    span = min(max(next_power_of_two(pages // 1024), 4), 32)
    return span, 5 if format.fp8_elements or format.is_rotated_fp4 else 3


def scores_triton(queries: Tensor, weights: Tensor, keys: PagedRows, tokens: Tokens, width: int) -> Tensor:
    """float32 [tokens, width], from `queries` [tokens, heads, elements] and `weights` [tokens, heads].

    Queries are rounded as the keys are: to e4m3 with a scale per head, to FP4 or to bfloat16. Columns past a
    token's last visible row hold anything.
    """
    (count, heads, _), format = queries.shape, keys.store.format
    out, pages = queries.new_empty((count, width), dtype=torch.float32), ceil_div(width, keys.store.page_rows)
    weights = weights if weights.stride(1) == 1 else weights.contiguous()
    span, stages = _tiling(count * pages, format)
    _scores_kernel[count, ceil_div(pages, span)](
        fp4.round_triton(queries) if format.is_rotated_fp4 else queries.contiguous(),
        weights,
        weights.stride(0),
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
        FP4=format.is_rotated_fp4,
        STAGES=stages,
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
