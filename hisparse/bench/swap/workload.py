"""A fully spilled cache over random bytes."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from hisparse.cache.manager import KVManager
from hisparse.layout.layout import Layout
from hisparse.offload.settings import CacheSettings, Policy
from hisparse.units import MIB, ceil_div


class Workload:
    """As many of the model's widest selection groups as it takes to fill `pool_bytes`."""

    def __init__(
        self, layout: Layout, requests: int, rows: int, pool_bytes: int, policy: Policy, device: torch.device
    ) -> None:
        widest = max(map(len, layout.groups.values()))
        groups = [layers for layers in layout.groups.values() if len(layers) == widest]
        count = ceil_div(pool_bytes, requests * rows * widest * layout.row_format.page_bytes(1))
        layout = layout.only(layer for layers in groups[:count] for layer in layers)
        tokens = rows * layout.ratio + 1
        settings = CacheSettings(max_requests=requests, max_tokens=tokens, offload="always", policy=policy)
        self.cache, self.rows = KVManager(layout, settings, device), rows
        self.layers = [self.cache.layer(group) for group in layout.groups]
        self.host = self.cache.pools.host_rows
        for chunk in self.host.memory.tensor.view(torch.int32).split(64 * MIB):
            chunk.copy_(torch.empty_like(chunk, device=device).random_(-(1 << 31), 1 << 31))
        for request in range(requests):
            self.cache.admit(request, tokens)
            self.cache.begin_step({request: tokens})
        every_row = np.arange(requests)[:, None], np.arange(rows)
        self.host_slots = torch.from_numpy(self.cache.pools.tables.slots("host", *every_row, 64)).to(device)
        # Torch indexes pinned memory only on the CPU, unless it is told that the address is the GPU's.
        self.memory = memory = self.host.memory.tensor
        if device.type == "cuda":
            view = {"data": (memory.data_ptr(), False), "shape": memory.shape, "typestr": "|u1", "version": 2}
            self.memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=view), device=device)

    def host_rows(self) -> Tensor:
        """The host pool as the device can index it: int64 [groups, slots, a group's rows]."""
        return self.memory.view(torch.int64).view(len(self.layers), self.host.pages * 64, -1)
