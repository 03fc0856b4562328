"""Page-table translation, in torch and inside kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import PAGE_ROWS


class PagedRows(NamedTuple):
    """Each request's history in a store: a token at position p sees the first (p + 1) div `ratio` rows."""

    store: RowStore
    table: Tensor  # Contiguous int32 [lines, pages].
    ratio: int


class ListedRows(NamedTuple):
    store: RowStore
    slots: Tensor  # Contiguous int32 [tokens, k], -1 for none.


def translate(table: Tensor, line: Tensor, rows: Tensor, page_rows: int = PAGE_ROWS) -> Tensor:
    """Slots of `rows` [..., n, k], each through its `line` [n] of the table; -1 where row or page is -1."""
    (slots,) = look_up((table,), line.long()[:, None], rows.clamp_min(0), page_rows)
    return slots.masked_fill_((rows | slots) < 0, -1)


def look_up(tables: Sequence[Tensor], line: Tensor, rows: Tensor, page_rows: int = PAGE_ROWS) -> list[Tensor]:
    """`translate` through tables of one shape, for int64 `line` [n, 1] and rows that are not negative.

    A slot is negative where its page is -1.
    """
    index = rows // page_rows
    entry, offset = index.add(line, alpha=tables[0].shape[1]), rows.sub(index, alpha=page_rows)
    return [offset.add(table.take(entry), alpha=page_rows) for table in tables]


@triton.jit
def load_slots(pages: tl.tensor, rows: tl.tensor, mask: tl.tensor, page_rows: tl.constexpr) -> tl.tensor:
    """`translate` in a kernel, through one line of a table; -1 where masked."""
    rows = rows.to(tl.uint32)  # Spares the compiler a signed division.
    page = tl.load(pages + rows // page_rows, mask, -1)
    return tl.where(page >= 0, page * page_rows + (rows % page_rows).to(tl.int32), -1)
