"""How prefill and mixed batches read spilled rows: in chunks, through one buffer of fixed size.

Chunks are cut by the batch's shape alone, never by where pages lie. So attention gets the same calls
whether rows are resident or not, and its output is the same to the bit.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hisparse.cache.pools import Pools
from hisparse.cache.request import Request
from hisparse.cache.step import Chunk, StagingPlan, Step
from hisparse.kernels.rows.paging import translate
from hisparse.kernels.rows.store import RowStore
from hisparse.memory.device import upload


class Part(NamedTuple):
    """The selected rows of some of a step's tokens: int32 `slots` [tokens, k] in `store`, -1 for none."""

    tokens: slice
    store: RowStore
    slots: Tensor


def plan_staging(pools: Pools, requests: list[Request], counts: list[int]) -> StagingPlan:
    layout, capacity = pools.geometry.layout, pools.geometry.staging_rows
    base, by_position = np.empty(sum(counts), dtype=np.int32), np.empty(sum(counts), dtype=bool)
    chunks, first = [Chunk(slice(0, 0), 0, False)], 0
    for request, count in zip(requests, counts, strict=True):
        history = (request.tokens + count) // layout.ratio
        spilled = request.has_hot_buffer and request.resident < layout.pages(request.tokens + count)
        # Tokens share one copy of a history that fits. Otherwise each gets k rows of its own.
        whole = history <= min(capacity, count * layout.top_k)
        piece = count if whole else capacity // layout.top_k
        for done in range(0, count, piece):
            tokens = min(piece, count - done)
            rows = history if whole else tokens * layout.top_k
            if chunks[-1].rows + rows > capacity:
                chunks.append(Chunk(slice(first, first), 0, False))
            chunk, end = chunks[-1], first + tokens
            base[first:end] = chunk.rows + (0 if whole else np.arange(tokens) * layout.top_k)
            by_position[first:end] = whole
            chunks[-1] = Chunk(slice(chunk.tokens.start, end), chunk.rows + rows, chunk.spilled or spilled)
            first = end
    return StagingPlan(chunks, upload(base, pools.device), upload(by_position, pools.device))


def stage(pools: Pools, step: Step, rows: Tensor, device: RowStore, host: RowStore | None) -> Iterator[Part]:
    """Yields each chunk's selected `rows` of one layer. The next chunk overwrites the buffer."""
    plan, tables = step.staging, pools.tables.on_device
    assert plan is not None
    for tokens, size, spilled in plan.chunks:
        step.check(pools)
        line, wanted = step.tokens.line[tokens], rows[tokens]
        resident = translate(tables.resident, line, wanted)
        if not spilled or host is None:
            yield Part(tokens, device, resident)
            continue
        column = torch.arange(wanted.shape[1], dtype=torch.int32, device=rows.device)
        slots = plan.base[tokens, None] + torch.where(plan.by_position[tokens, None], wanted, column)
        slots = torch.where(wanted >= 0, slots, -1)
        targets = torch.arange(size + 1, dtype=torch.int32, device=rows.device)
        on_host = torch.where(resident < 0, translate(tables.host, line, wanted), -1)
        for store, found in ((device, resident), (host, on_host)):
            # By staging slot, so a row that many tokens select is listed once. -1 hits the spare entry.
            sources = torch.full_like(targets, -1)
            sources[slots] = found
            pools.kernels.copy_rows(store, pools.staging, sources[:size], targets[:size])
            if store is host:
                pools.meter.count_staged(sources[:size])
        yield Part(tokens, pools.staging, slots)
