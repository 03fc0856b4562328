"""A digest of all that a request holds, read through its own page tables and not through a snapshot."""

import zlib
from collections.abc import Hashable, Iterator

import numpy as np
import torch
from torch import Tensor

from hisparse.cache.manager import KVManager
from hisparse.kernels.rows.store import RowStore
from hisparse.offload.tables import TableName


def digest(cache: KVManager, request_id: Hashable) -> list[int]:
    """A CRC for each cache of each layer, for a request whose pages are all spilled."""
    if cache.device.type == "cuda":
        torch.cuda.synchronize()
    return [zlib.crc32(part.contiguous().cpu().numpy().data) for part in _contents(cache, request_id)]


def _contents(cache: KVManager, request_id: Hashable) -> Iterator[Tensor]:
    pools, layout, tokens = cache.pools, cache.layout, cache.length(request_id)
    line = cache._request(request_id).line

    def read(store: RowStore, table: TableName, ratio: int) -> Tensor:
        slots = pools.tables.slots(table, line, np.arange(tokens // ratio), layout.page_tokens // ratio)
        return store.read(torch.from_numpy(slots))

    for store in pools.host_rows.stores.values():
        yield read(store, "host", layout.ratio)
    for place, layer in enumerate(layout.layers):
        if blocks := pools.arena.block_store(layer):
            yield read(blocks, "blocks", layer.ratio)
        yield pools.lines.windows[place, line]
    for (ratio, compressor), rings in pools.lines.ring_stacks.items():
        unpooled = tokens % ratio + compressor.span_tokens - ratio
        yield rings[:, line, torch.arange(max(tokens - unpooled, 0), tokens) % rings.shape[2]]
