"""A forward pass, as the rows see it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from hisparse.kernels.rows.batch import Segments, Tokens
from hisparse.kernels.rows.slots import NewRows
from hisparse.kernels.rows.sources import Staging
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import Layout


class Chunk(NamedTuple):
    """Adjacent tokens that read together: decodes through their hot buffers, or others through staging."""

    requests: slice
    tokens: slice
    queries: int  # The most tokens of one of its requests if they are decodes, and otherwise 0.
    spilled: bool  # Some of their rows are only on the host.
    rows: int = 0  # Of the staging buffer.


class Part(NamedTuple):
    """The selected rows of some of a step's tokens: int32 `slots` [tokens, k] in `store`, -1 for none."""

    tokens: slice
    store: RowStore
    slots: Tensor


@dataclass(eq=False)
class Batch:
    """Chunks are cut by the batch's shape alone, never by where pages lie.

    So attention gets the same calls whether rows are resident or not, and its output is the same to the bit.
    """

    segments: Segments
    tokens: Tokens
    new_rows: list[NewRows]  # For each of the layout's `ratio_runs`. `RowCache.place` fills them.
    chunks: list[Chunk]
    staging: Staging | None  # None if all are decodes.

    def may_miss(self, chunk: Chunk) -> bool:
        """A graph may capture a batch of decodes, but no other, and replay it once pages are spilled."""
        return chunk.spilled or self.staging is None


def new_row_fields(layout: Layout) -> int:
    """The int32 words of a token that its new rows take."""
    return 2 * max(len(layout.ratio_runs), 1) + len(layout.groups)


def new_rows_in(fields: Tensor, runs: list[tuple[int, slice]]) -> list[NewRows]:
    """Views `fields` [new_row_fields, tokens]."""
    slots = fields[2 * len(runs) :]
    return [NewRows(fields[2 * n], fields[2 * n + 1], slots[groups]) for n, (_, groups) in enumerate(runs)]
