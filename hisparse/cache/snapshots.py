"""Saves a request's caches to host memory, and restores them into another request.

Offloaded rows are on the host already, so a snapshot only shares their pages. It copies the blocks
that no earlier snapshot holds, the windows, and the tokens of the open groups.

A snapshot's bytes depend on the layout alone, so another worker can use them whatever its settings.
"""

from contextlib import nullcontext

import numpy as np

from hisparse.cache.pools import Pools
from hisparse.errors import CapacityError
from hisparse.layout.layout import CompressorLayout
from hisparse.offload.lane import BACKGROUND_BYTES
from hisparse.offload.ledger import Ledger
from hisparse.offload.request import BlockRun, Request, Snapshot
from hisparse.offload.runs import Inherited, inherit
from hisparse.transport.extents import Extents
from hisparse.transport.mover import copy
from hisparse.units import ceil_div, format_bytes


def save(
    pools: Pools, request: Request, in_background: bool, lender: Snapshot | None, known: int
) -> Snapshot:
    """`lender` holds the first `known` pages of the same text, which another request may have computed."""
    layout, host = pools.geometry.layout, pools.host
    pools.background.wait_for([request])
    pages = layout.pages(request.tokens)
    (first_block, rows, runs), is_own = _stored_already(pools, request, inherit(lender, known))
    blocks = _block_rows(pools, request, first_block, pages)
    new_rows = pages - len(rows) if layout.groups else 0
    state = _state(pools, request)
    sizes = [ceil_div(part.nbytes, layout.host_page_bytes) for part in (blocks, state)]
    needed = new_rows + sum(sizes)
    if needed > host.free_pages:
        missing = (needed - host.free_pages) * layout.host_page_bytes
        message = f"the host pool lacks {format_bytes(missing)} for a snapshot"
        raise CapacityError(message, "host", needed > host.pages, missing)

    if pools.write_back and request.offloaded:
        pools.save_resident(request)
    copied, block_pages, state_pages = fresh = [host.allocate(n, rotated=False) for n in (new_rows, *sizes)]
    places = [
        pools.host_rows.extents(block_pages).cut(0, blocks.nbytes),
        pools.host_rows.extents(state_pages).cut(0, state.nbytes),
    ]
    shared = np.concatenate([rows, *(run.pages for run in runs)])
    if first_block < pages:
        runs.append(BlockRun(pages - first_block, block_pages))
    rows = np.concatenate([rows, copied])
    snapshot = Snapshot(request.tokens, rows, runs, state_pages, pools, request.sources)
    if lender and not is_own and pools.geometry.verified_rows:  # A wrong row of either may have reached it.
        earlier = np.concatenate([request.sources, lender.sources])
        snapshot.sources = host.lineage(request.host_pages[:first_block], earlier)
    move = pools.write_back.write if pools.write_back else copy
    try:
        pools.pages_to_host(pools.tables.pages("resident", request.line, pages - new_rows, pages), copied)
        with pools.background.fork(request, snapshot) if in_background and move is copy else nullcontext():
            move(Extents.join([blocks, state]), Extents.join(places))
    except BaseException:
        pools.background.join()
        host.free(np.concatenate(fresh))
        raise
    host.share(shared)
    pools.rows.meter.state_bytes_out += blocks.nbytes + state.nbytes
    if is_own:  # A preemption or an export must keep the request's own bits.
        for shorter in request.snapshots:  # One array for all, or their lists grow as the length squared.
            shorter.rows = rows[: len(shorter.rows)]
        request.snapshots.append(snapshot)
    # Its rows so far may now be another request's too.
    request.oldest_rollback = request.saved_tokens = request.tokens
    return snapshot


def restore(pools: Pools, ledger: Ledger, request: Request, snapshot: Snapshot) -> None:
    """Fills a newly admitted request, which already shares the snapshot's whole pages if it is offloaded."""
    layout, host = pools.geometry.layout, pools.host
    request.oldest_rollback = request.saved_tokens = snapshot.tokens
    request.snapshots.append(snapshot)
    if pools.geometry.verified_rows:
        request.sources = host.lineage(snapshot.rows, snapshot.sources)
        request.suspect = host.suspects(request.host_pages, request.sources)
    if request.offloaded:  # A last page that is partly written will diverge, so the request gets a copy.
        whole = snapshot.tokens // layout.page_tokens
        own = request.host_pages[whole : len(snapshot.rows)]
        stores = pools.host_rows.stores
        pools.rows.copy_pages(stores, snapshot.rows[whole:], stores, own)
        ledger.arrive(request, snapshot.tokens)
        pools.rows.apply(ledger.placement())
    else:  # It has no host pages of its own.
        request.tokens, rows = snapshot.tokens, snapshot.rows[: request.resident]
        pools.rows.load(rows, pools.tables.pages("resident", request.line, 0, len(rows)))
    blocks, state = _block_rows(pools, request, 0, layout.pages(snapshot.tokens)), _state(pools, request)
    places = [
        runs_extents(pools, snapshot.runs),
        pools.host_rows.extents(snapshot.state).cut(0, state.nbytes),
    ]
    if not (in_background := blocks.nbytes > BACKGROUND_BYTES and len(ledger.requests) > 1):
        pools.background.join()  # The snapshot may still be on its way to the host.
    with (
        pools.background.fork(request, snapshot) if in_background else nullcontext(),
        pools.rows.meter.restoring(),
    ):
        copy(Extents.join(places), Extents.join([blocks, state]))
    pools.rows.meter.state_bytes_in += blocks.nbytes + state.nbytes


def runs_extents(pools: Pools, runs: list[BlockRun]) -> Extents:
    """The blocks in host memory, without the padding after each run."""
    block_bytes = pools.block_rows.shape[1]
    parts = [pools.host_rows.extents(run.pages).cut(0, run.blocks * block_bytes) for run in runs]
    return Extents.join(parts or [pools.host_rows.extents(np.empty(0, dtype=np.int64))])


def state_bytes(pools: Pools, tokens: int) -> int:
    """Of the windows and open groups of a request of that length."""
    size = pools.lines.windows[:, 0].nbytes
    for (ratio, compressor), rings in pools.lines.ring_stacks.items():
        size += rings[:, 0, 0].nbytes * (tokens - _first_open_token(tokens, ratio, compressor))
    return size


def _stored_already(pools: Pools, request: Request, lent: Inherited) -> tuple[Inherited, bool]:
    """With all the rows that need no copy; and whether it is the request's own, which wins a tie."""
    layout = pools.geometry.layout
    request.snapshots = [s for s in request.snapshots if s.owner and s.tokens % layout.page_tokens == 0]
    base = request.snapshots[-1] if request.snapshots else None
    saved = layout.pages(base.tokens) if base else 0
    rows = request.host_pages[: layout.pages(request.tokens)]
    if lent.pages > saved:
        return lent._replace(rows=np.concatenate([lent.rows, rows[lent.pages :]])), False
    return inherit(base, saved)._replace(rows=base.rows if base and not request.offloaded else rows), True


def _first_open_token(tokens: int, ratio: int, compressor: CompressorLayout) -> int:
    """Of the open group or, where rows overlap, of the group before it."""
    return max(tokens // ratio * ratio + ratio - compressor.span_tokens, 0)


def _block_rows(pools: Pools, request: Request, first: int, end: int) -> Extents:
    return Extents.pages(pools.block_rows, pools.tables.pages("blocks", request.line, first, end))


def _state(pools: Pools, request: Request) -> Extents:
    """The parts of a request's line that later tokens read."""
    windows, lines = pools.lines.windows, pools.geometry.settings.max_requests
    parts = [Extents.pages(windows.flatten(0, 1), np.arange(len(windows)) * lines + request.line)]
    for (ratio, compressor), rings in pools.lines.ring_stacks.items():
        layers, _, ring, _ = rings.shape
        places = np.arange(_first_open_token(request.tokens, ratio, compressor), request.tokens) % ring
        own = (np.arange(layers)[:, None] * lines + request.line) * ring + places
        parts.append(Extents.pages(rings.flatten(0, 2), own.ravel()))
    return Extents.join(parts)
