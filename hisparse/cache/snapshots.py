"""Saves a request's caches to host memory, and restores them into another request.

Offloaded rows are on the host already, so a snapshot only shares their pages. It copies the blocks
that no earlier snapshot of the request holds, the windows, and the tokens of the open groups.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hisparse.cache.memory import upload
from hisparse.cache.pools import Pools
from hisparse.cache.request import BlockRun, Request, Snapshot
from hisparse.errors import CapacityError
from hisparse.kernels.store import RowStore
from hisparse.units import ceil_div, format_bytes

_LONGEST_RUN = 64  # Bounds the temporary of a copy.
_SHORTEST_SHARED_RUN = 8  # A shorter run wastes much of its last host page, so the next snapshot redoes it.


def save(pools: Pools, request: Request) -> Snapshot:
    layout, host, arena = pools.geometry.layout, pools.host, pools.arena
    pages = layout.pages(request.tokens)
    request.snapshots = [s for s in request.snapshots if s.owner and s.tokens % layout.page_tokens == 0]
    base = request.snapshots[-1] if request.snapshots else None
    # Only a last run can be short, since every snapshot redoes it.
    runs = [run for run in base.runs if run.blocks >= _SHORTEST_SHARED_RUN] if base else []
    first_block = sum(run.blocks for run in runs)
    blocks = pools.tables.pages("blocks", request.line, first_block, pages)
    new_runs = [blocks[first : first + _LONGEST_RUN] for first in range(0, len(blocks), _LONGEST_RUN)]
    if request.offloaded:
        rows = pools.tables.pages("host", request.line, 0, pages)
    else:
        rows = base.rows if base else np.empty(0, dtype=np.int64)
    new_rows = pages - len(rows) if layout.groups else 0
    state = torch.cat([tensor[index].flatten().view(torch.uint8) for tensor, index in _state(pools, request)])
    sizes = [len(state), *(len(run) * pools.geometry.block_bytes for run in new_runs)]
    needed = new_rows + sum(ceil_div(size, layout.host_page_bytes) for size in sizes)
    if needed > host.free_pages:
        missing = (needed - host.free_pages) * layout.host_page_bytes
        message = f"the host pool lacks {format_bytes(missing)} for a snapshot"
        raise CapacityError(message, "host", needed > host.pages, missing)

    copied = host.allocate(new_rows)
    resident = pools.tables.pages("resident", request.line, pages - new_rows, pages)
    pools.copy_pages(pools.stores, resident, host.stores, copied)
    runs = [BlockRun(run.blocks, host.share(run.pages)) for run in runs]
    for run in new_runs:
        runs.append(BlockRun(len(run), _put(pools, arena.blocks.units[upload(run, pools.device)].flatten())))
    snapshot = Snapshot(
        request.tokens, np.concatenate([host.share(rows), copied]), runs, _put(pools, state), pools
    )
    request.snapshots.append(snapshot)
    request.oldest_rollback = request.tokens  # Its rows so far may now be another request's too.
    return snapshot


def restore(pools: Pools, request: Request, snapshot: Snapshot) -> None:
    """Fills a newly admitted request, which already shares the snapshot's whole pages if it is offloaded."""
    layout, host, tables, line = pools.geometry.layout, pools.host, pools.tables, request.line
    request.tokens = request.oldest_rollback = snapshot.tokens
    request.snapshots.append(snapshot)
    if request.offloaded:  # A last page that is partly written will diverge, so the request gets a copy.
        whole = snapshot.tokens // layout.page_tokens
        own = tables.pages("host", line, whole, len(snapshot.rows))
        pools.copy_pages(host.stores, snapshot.rows[whole:], host.stores, own)
    resident = tables.pages("resident", line, 0, min(request.resident, len(snapshot.rows)))
    pools.copy_pages(host.stores, snapshot.rows[: len(resident)], pools.stores, resident)
    first = 0
    for count, pages in snapshot.runs:
        blocks = upload(tables.pages("blocks", line, first, first + count), pools.device)
        pools.arena.blocks.units[blocks] = _get(pools, pages)[: count * pools.geometry.block_bytes].view(
            count, -1
        )
        first += count
    data = _get(pools, snapshot.state)
    for tensor, index in _state(pools, request):
        like = tensor[index]
        tensor[index] = data[: like.nbytes].view(like.dtype).view(like.shape)
        data = data[like.nbytes :]


def _state(pools: Pools, request: Request) -> list[tuple[Tensor, tuple[slice | Tensor, ...]]]:
    """The parts of a request's line that later tokens read, as tensors and indices into them."""
    parts: list[tuple[Tensor, tuple[slice | Tensor, ...]]] = [
        (pools.lines.windows[:, request.line], (slice(None),))
    ]
    for (ratio, compressor), rings in pools.lines.ring_stacks.items():
        # The open group and, where rows overlap, the group before it.
        first = max(request.tokens // ratio * ratio + ratio - compressor.span_tokens, 0)
        places = torch.arange(first, request.tokens, device=pools.device) % rings.shape[2]
        parts.append((rings[:, request.line], (slice(None), places)))
    return parts


def _put(pools: Pools, data: Tensor) -> np.ndarray:
    """Copies bytes into new host pages."""
    page_bytes = pools.geometry.layout.host_page_bytes
    pages = pools.host.allocate(ceil_div(len(data), page_bytes))
    store, slots, cells = _cells(pools, F.pad(data, (0, -len(data) % page_bytes)), pages)
    pools.kernels.copy_rows(store, pools.host.cells, slots, cells)
    return pages


def _get(pools: Pools, pages: np.ndarray) -> Tensor:
    data = torch.empty(
        len(pages) * pools.geometry.layout.host_page_bytes, dtype=torch.uint8, device=pools.device
    )
    store, slots, cells = _cells(pools, data, pages)
    pools.kernels.copy_rows(pools.host.cells, store, cells, slots)
    return data


def _cells(pools: Pools, data: Tensor, pages: np.ndarray) -> tuple[RowStore, Tensor, Tensor]:
    """`data` cut into cells, their slots, and the slots of the host cells that match them."""
    cells = upload(pools.host.cells_of(pages).astype(np.int32), pools.device)
    store = RowStore.raw(data.view(len(cells), pools.host.cells.format.row_bytes))
    return store, torch.arange(len(cells), dtype=torch.int32, device=pools.device), cells
