"""A snapshot as the transport sees it: each group's rows, then the blocks, then the state.

The parts hold no page number and no padding, so the two ends may place them as they like.
"""

from typing import NamedTuple

import numpy as np
from msgspec import structs

from hisparse.cache.manager import KVManager
from hisparse.cache.pools import Pools
from hisparse.cache.snapshots import runs_extents, state_bytes
from hisparse.errors import CapacityError
from hisparse.layout.layout import Layout
from hisparse.offload.request import BlockRun, Snapshot
from hisparse.offload.runs import leading
from hisparse.transport.extents import Extents
from hisparse.units import ceil_div, format_bytes

FORMAT_VERSION = 1


class Blank(NamedTuple):
    """A snapshot that an import has yet to fill, with the arguments of that `Importer.pull`."""

    snapshot: Snapshot
    targets: list[Extents]
    skip: list[int]


def describe(layout: Layout) -> dict[str, str]:
    """All that two caches must agree on, for the handshake."""
    fields = structs.asdict(layout)
    del fields["name"], fields["max_tokens"], fields["layers"]
    fields |= {"snapshot format": FORMAT_VERSION, "layers": len(layout.layers)}
    for layer in layout.layers:
        fields |= {f"layer {layer.index} {key}": value for key, value in structs.asdict(layer).items()}
    for name in ("row_format", "key_format"):
        fields |= {f"{name}.{key}": value for key, value in fields.pop(name)._asdict().items()}
    return {key: str(value) for key, value in fields.items()}


def parts(cache: KVManager, snapshot: Snapshot) -> list[Extents]:
    return _parts(cache.pools, snapshot.tokens, snapshot.rows, snapshot.runs, snapshot.state)


def blank_pages(cache: KVManager, tokens: int, held_pages: int = 0) -> int:
    """The host pages that `blank` takes."""
    return sum(_new_pages(cache.pools, tokens, held_pages))


def blank(cache: KVManager, tokens: int, lender: Snapshot | None = None, held_pages: int = 0) -> Blank:
    """Allocates a snapshot of `tokens` tokens. Its first `held_pages` pages are shared with `lender`."""
    pools, host, layout = cache.pools, cache.ledger.host, cache.layout
    pools.guard.check()
    if (needed := blank_pages(cache, tokens, held_pages)) > host.free_pages:
        missing = (needed - host.free_pages) * layout.host_page_bytes
        message = f"the host pool lacks {format_bytes(missing)} for an import"
        raise CapacityError(message, "host", needed > host.pages, missing)
    pools.settle()
    return pools.guard.change(lambda: _allocate(pools, tokens, lender, held_pages))


def _allocate(pools: Pools, tokens: int, lender: Snapshot | None, held_pages: int) -> Blank:
    host, layout = pools.host, pools.geometry.layout
    rows, blocks, state = (host.allocate(n, rotated=False) for n in _new_pages(pools, tokens, held_pages))
    runs = [BlockRun(count, blocks)] if (count := layout.pages(tokens) - held_pages) else []
    held_rows, held_runs = rows[:0], []
    if lender:
        held_rows = host.share(lender.rows[:held_pages])
        held_runs = [BlockRun(run.blocks, host.share(run.pages)) for run in leading(lender.runs, held_pages)]
    sizes = [*(pools.host_rows.group_page_bytes * bool(layout.groups)).tolist(), pools.block_rows.shape[1], 0]
    skip = [held_pages * size for size in sizes]
    snapshot = Snapshot(tokens, np.concatenate([held_rows, rows]), held_runs + runs, state, pools)
    if lender:
        snapshot.sources = lender.sources
    return Blank(snapshot, _parts(pools, tokens, rows, runs, state), skip)


def _new_pages(pools: Pools, tokens: int, held_pages: int) -> tuple[int, int, int]:
    """Host pages for the rows, the blocks and the state."""
    layout = pools.geometry.layout
    new, page_bytes = layout.pages(tokens) - held_pages, layout.host_page_bytes
    blocks = ceil_div(new * pools.block_rows.shape[1], page_bytes)
    return new if layout.groups else 0, blocks, ceil_div(state_bytes(pools, tokens), page_bytes)


def _parts(
    pools: Pools, tokens: int, rows: np.ndarray, runs: list[BlockRun], state: np.ndarray
) -> list[Extents]:
    state_part = pools.host_rows.extents(state).cut(0, state_bytes(pools, tokens))
    return [*pools.host_rows.extents_by_group(rows), runs_extents(pools, runs), state_part]
