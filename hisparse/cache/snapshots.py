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
from hisparse.offload.outline import Loan, add_to_history, outline
from hisparse.offload.request import BlockRun, Request, Snapshot
from hisparse.transport.extents import Extents
from hisparse.transport.mover import copy
from hisparse.units import ceil_div, format_bytes


def save(pools: Pools, request: Request, loan: Loan | None) -> Snapshot:
    """With a `loan` it is a prefix for others, and made in the background. Without, all bytes are its own."""
    layout, host = pools.geometry.layout, pools.host
    pools.background.wait_for([request])
    rows, runs, gaps, foreign = outline(layout, request, loan)
    missing_rows = np.flatnonzero(rows < 0)
    parts = [*(_block_rows(pools, request, gap.start, gap.stop) for gap in gaps), _state(pools, request)]
    sizes = [len(missing_rows), *(ceil_div(part.nbytes, layout.host_page_bytes) for part in parts)]
    if (needed := sum(sizes)) > host.free_pages:
        missing = (needed - host.free_pages) * layout.host_page_bytes
        message = f"the host pool lacks {format_bytes(missing)} for a snapshot"
        raise CapacityError(message, "host", needed > host.pages, missing)

    if pools.write_back and request.offloaded:
        pools.save_resident(request)
    shared = np.concatenate([rows[rows >= 0], *(run.pages for run in runs.values())])
    copied, *block_pages, state_pages = fresh = [host.allocate(size, rotated=False) for size in sizes]
    places = [
        pools.host_rows.extents(p).cut(0, part.nbytes) for p, part in zip(fresh[1:], parts, strict=True)
    ]
    rows[missing_rows] = copied
    runs |= {gap.start: BlockRun(len(gap), pages) for gap, pages in zip(gaps, block_pages, strict=True)}
    snapshot = Snapshot(request.tokens, rows, [runs[first] for first in sorted(runs)], state_pages, pools)
    snapshot.sources = _sources(pools, request, loan, foreign)
    resident = pools.tables.pages("resident", request.line, 0, missing_rows.max(initial=-1) + 1)
    move = pools.write_back.write if pools.write_back else copy
    try:
        pools.pages_to_host(resident[missing_rows], copied)
        with pools.background.fork(request, snapshot) if loan and move is copy else nullcontext():
            move(Extents.join(parts), Extents.join(places))
    except BaseException:
        pools.background.join()
        host.free(np.concatenate(fresh))
        raise
    host.share(shared)
    pools.rows.meter.state_bytes_out += sum(part.nbytes for part in parts)
    add_to_history(request, snapshot, foreign)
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


def _sources(pools: Pools, request: Request, loan: Loan | None, foreign: set[int]) -> np.ndarray:
    """A wrong row of the request, or of any that it has borrowed from, may have reached a prefix."""
    if not (loan and foreign and pools.geometry.verified_rows):
        return request.sources
    others = [other.sources for other in (loan.lender, *request.snapshots[-1:]) if other]
    own = request.host_pages[: max(foreign) + 1]
    return pools.host.lineage(own, np.concatenate([request.sources, *others]))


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
