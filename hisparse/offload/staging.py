"""How prompts read spilled rows: in chunks, through one buffer of fixed size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from hisparse.kernels.rows.sources import Staging
from hisparse.layout.layout import PAGE_ROWS
from hisparse.memory.device import upload
from hisparse.offload.batch import Chunk
from hisparse.offload.geometry import Geometry
from hisparse.units import round_up


class Reader(NamedTuple):
    """A request in a step."""

    tokens: int
    rows: int  # Of its history, this step's included.
    decodes: bool
    spilled: bool


def plan_chunks(
    geometry: Geometry, readers: Sequence[Reader], device: torch.device, paged: bool
) -> tuple[list[Chunk], Staging]:
    """If `paged`, each history lies in the buffer as whole pages, which must fit."""
    capacity, k = geometry.staging_rows, geometry.layout.top_k
    chunks: list[Chunk] = []
    base, by_position = places = np.zeros((2, round_up(sum(one.tokens for one in readers), 4)), np.int32)

    def add(request: int, tokens: int, queries: int, spilled: bool, rows: int) -> slice:
        """Puts tokens into the last chunk or a new one, at its next staging slot. Returns their places."""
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
        base[own := slice(last.tokens.stop, last.tokens.stop + tokens)] = last.rows
        return own

    for request, (tokens, rows, decodes, spilled) in enumerate(readers):
        # Tokens share one copy of a history that fits. Otherwise each gets k rows of its own.
        if decodes or paged or rows <= min(capacity, tokens * k):
            size = 0 if decodes else round_up(rows, PAGE_ROWS) if paged else rows
            by_position[add(request, tokens, tokens * decodes, spilled, size)] = 1
            continue
        for done in range(0, tokens, capacity // k):
            piece = min(capacity // k, tokens - done)
            base[add(request, piece, 0, spilled, piece * k)] += np.arange(piece, dtype=np.int32) * k
    return chunks, Staging(*upload(places, device).unbind())
