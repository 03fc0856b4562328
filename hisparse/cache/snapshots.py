"""Saves a request's caches to host memory, and restores them into another request.

Offloaded rows are on the host already, so a snapshot only shares their pages. It copies the blocks
that no earlier snapshot of the request holds, the windows, and the tokens of the open groups.

A block's hot-slot table is left out. So a snapshot's bytes depend on the layout alone, and another
worker can use them whatever its settings.
"""

import numpy as np
import torch
from torch import Tensor

from hisparse.cache.pools import Pools
from hisparse.cache.request import BlockRun, Request, Snapshot
from hisparse.cache.residency import write_back
from hisparse.errors import CapacityError
from hisparse.layout.layout import CompressorLayout
from hisparse.transport.extents import Extents
from hisparse.transport.mover import copy
from hisparse.units import ceil_div, format_bytes

_SHORTEST_SHARED_RUN = 8  # A shorter run wastes much of its last host page, so the next snapshot redoes it.


def save(pools: Pools, request: Request) -> Snapshot:
    layout, host = pools.geometry.layout, pools.host
    pages = layout.pages(request.tokens)
    request.snapshots = [s for s in request.snapshots if s.owner and s.tokens % layout.page_tokens == 0]
    base = request.snapshots[-1] if request.snapshots else None
    runs = list(base.runs) if base else []
    if runs and runs[-1].blocks < _SHORTEST_SHARED_RUN:
        runs.pop()
    first_block = sum(run.blocks for run in runs)
    blocks = _block_rows(pools, request, first_block, pages)
    if request.offloaded:
        rows = request.host_pages[:pages]
    else:
        rows = base.rows if base else np.empty(0, dtype=np.int64)
    new_rows = pages - len(rows) if layout.groups else 0
    state = torch.cat([tensor[index].flatten().view(torch.uint8) for tensor, index in _state(pools, request)])
    needed = new_rows + sum(ceil_div(part.nbytes, layout.host_page_bytes) for part in (state, blocks))
    if needed > host.free_pages:
        missing = (needed - host.free_pages) * layout.host_page_bytes
        message = f"the host pool lacks {format_bytes(missing)} for a snapshot"
        raise CapacityError(message, "host", needed > host.pages, missing)

    if pools.write_back and request.offloaded:
        write_back(pools, request)
    copied = host.allocate(new_rows, rotated=False)
    pools.pages_to_host(pools.tables.pages("resident", request.line, pages - new_rows, pages), copied)
    runs = [BlockRun(run.blocks, host.share(run.pages)) for run in runs]
    if first_block < pages:
        runs.append(BlockRun(pages - first_block, _put(pools, blocks)))
    rows = np.concatenate([host.share(rows), copied])
    snapshot = Snapshot(request.tokens, rows, runs, _put(pools, Extents.of(state)), pools)
    request.snapshots.append(snapshot)
    # Its rows so far may now be another request's too.
    request.oldest_rollback = request.saved_tokens = request.tokens
    return snapshot


def restore(pools: Pools, request: Request, snapshot: Snapshot) -> None:
    """Fills a newly admitted request, which already shares the snapshot's whole pages if it is offloaded."""
    layout, host, tables, line = pools.geometry.layout, pools.host, pools.tables, request.line
    request.tokens = request.oldest_rollback = request.saved_tokens = snapshot.tokens
    request.snapshots.append(snapshot)
    if request.offloaded:  # A last page that is partly written will diverge, so the request gets a copy.
        whole = snapshot.tokens // layout.page_tokens
        own = request.host_pages[whole : len(snapshot.rows)]
        pools.copy_pages(host.stores, snapshot.rows[whole:], host.stores, own)
    resident = tables.pages("resident", line, 0, min(request.resident, len(snapshot.rows)))
    pools.copy_pages(host.stores, snapshot.rows[: len(resident)], pools.stores, resident)
    first = 0
    for count, pages in snapshot.runs:
        _get(pools, pages, _block_rows(pools, request, first, first := first + count))
    data = torch.empty(state_bytes(pools, snapshot.tokens), dtype=torch.uint8, device=pools.device)
    _get(pools, snapshot.state, Extents.of(data))
    for tensor, index in _state(pools, request):
        like = tensor[index]
        tensor[index] = data[: like.nbytes].view(like.dtype).view(like.shape)
        data = data[like.nbytes :]


def state_bytes(pools: Pools, tokens: int) -> int:
    """Of the windows and open groups of a request of that length."""
    size = pools.lines.windows[:, 0].nbytes
    for (ratio, compressor), rings in pools.lines.ring_stacks.items():
        size += rings[:, 0, 0].nbytes * (tokens - _first_open_token(tokens, ratio, compressor))
    return size


def _first_open_token(tokens: int, ratio: int, compressor: CompressorLayout) -> int:
    """Of the open group or, where rows overlap, of the group before it."""
    return max(tokens // ratio * ratio + ratio - compressor.span_tokens, 0)


def _block_rows(pools: Pools, request: Request, first: int, end: int) -> Extents:
    return Extents.pages(pools.block_rows, pools.tables.pages("blocks", request.line, first, end))


def _state(pools: Pools, request: Request) -> list[tuple[Tensor, tuple[slice | Tensor, ...]]]:
    """The parts of a request's line that later tokens read, as tensors and indices into them."""
    parts: list[tuple[Tensor, tuple[slice | Tensor, ...]]] = [
        (pools.lines.windows[:, request.line], (slice(None),))
    ]
    for (ratio, compressor), rings in pools.lines.ring_stacks.items():
        first = _first_open_token(request.tokens, ratio, compressor)
        places = torch.arange(first, request.tokens, device=pools.device) % rings.shape[2]
        parts.append((rings[:, request.line], (slice(None), places)))
    return parts


def _put(pools: Pools, data: Extents) -> np.ndarray:
    """Copies bytes into new host pages."""
    pages = pools.host.allocate(ceil_div(data.nbytes, pools.geometry.layout.host_page_bytes), rotated=False)
    (pools.write_back.write if pools.write_back else copy)(
        data, pools.host.extents(pages).cut(0, data.nbytes)
    )
    return pages


def _get(pools: Pools, pages: np.ndarray, target: Extents) -> None:
    copy(pools.host.extents(pages).cut(0, target.nbytes), target)
