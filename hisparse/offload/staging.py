"""How prompts read spilled rows: in chunks, through one buffer of fixed size."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hisparse.kernels.rows.paging import translate
from hisparse.kernels.rows.resolve import PageTables, ResolveMode
from hisparse.layout.layout import PAGE_ROWS
from hisparse.memory.device import upload
from hisparse.offload.batch import Batch, Chunk, Staging
from hisparse.offload.geometry import Geometry
from hisparse.units import round_up


class Reader(NamedTuple):
    """A request in a step."""

    tokens: int
    rows: int  # Of its history, this step's included.
    decodes: bool
    spilled: bool


class Sources(NamedTuple):
    """For each slot of the staging buffer, where its row comes from. At most one is not -1."""

    resident: Tensor
    host: Tensor
    token: Tensor  # The token of this step that closes it.


def plan_chunks(
    geometry: Geometry, readers: Iterable[Reader], device: torch.device, paged: bool
) -> tuple[list[Chunk], Staging]:
    """If `paged`, each history lies in the buffer as whole pages, which must fit."""
    capacity, k = geometry.staging_rows, geometry.layout.top_k
    chunks: list[Chunk] = []
    bases, by_position = [], []

    def add(request: int, tokens: int, queries: int, spilled: bool, rows: int) -> int:
        """Puts tokens into the last chunk or a new one, and returns their first staging slot."""
        last = chunks[-1] if chunks else None
        if last is None or bool(last.queries) != bool(queries) or last.rows + rows > capacity:
            first = last.tokens.stop if last else 0
            chunks.append(last := Chunk(slice(request, request), slice(first, first), 0, False))
        chunks[-1] = Chunk(
            slice(last.requests.start, request + 1),
            slice(last.tokens.start, last.tokens.stop + tokens),
            max(last.queries, queries),
            last.spilled or spilled,
            last.rows + rows,
        )
        return last.rows

    for request, (tokens, rows, decodes, spilled) in enumerate(readers):
        # Tokens share one copy of a history that fits. Otherwise each gets k rows of its own.
        shared = decodes or paged or rows <= min(capacity, tokens * k)
        by_position += [shared] * tokens
        if shared:
            size = 0 if decodes else round_up(rows, PAGE_ROWS) if paged else rows
            bases += [add(request, tokens, tokens * decodes, spilled, size)] * tokens
            continue
        for done in range(0, tokens, capacity // k):
            piece = min(capacity // k, tokens - done)
            base = add(request, piece, 0, spilled, piece * k)
            bases += range(base, base + piece * k, k)
    return chunks, Staging(upload(np.array(bases, np.int32), device), upload(np.array(by_position), device))


def staging_slots(staging: Staging, chunk: Chunk, rows: Tensor) -> Tensor:
    """The slots in the buffer of a chunk's selected `rows` [tokens, k]."""
    column = torch.arange(rows.shape[1], dtype=torch.int32, device=rows.device)
    offsets = torch.where(staging.by_position[chunk.tokens, None], rows, column)
    return torch.where(rows >= 0, staging.base[chunk.tokens, None] + offsets, -1)


def find_sources(
    batch: Batch,
    chunk: Chunk,
    rows: Tensor,
    slots: Tensor,
    tables: PageTables,
    mode: ResolveMode,
    from_step: bool,
) -> Sources:
    """A row that many tokens select is listed once. With `from_step`, a new row is not read from the host."""
    # For each slot, any one of the entries that name it. -1 names the spare place at the end.
    entry = torch.full((chunk.rows + 1,), -1, dtype=torch.int32, device=rows.device)
    entry[slots.flatten()] = torch.arange(slots.numel(), dtype=torch.int32, device=rows.device)
    used, entry = entry[:-1] >= 0, entry[:-1].clamp_min(0)
    token = entry // rows.shape[1] + chunk.tokens.start
    row = torch.where(used, rows.flatten()[entry], -1)
    line, position, start = (column[token] for column in batch.tokens)
    resident, host = (
        translate(table, line, row[:, None], mode.page_rows)[:, 0] for table in (tables.resident, tables.host)
    )
    new = (resident < 0) & (row >= start // mode.ratio) & from_step
    closing = token + (row + 1) * mode.ratio - 1 - position
    return Sources(resident, host.masked_fill_((resident >= 0) | new, -1), torch.where(new, closing, -1))
