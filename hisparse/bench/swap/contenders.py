"""Ways to bring a step's selected rows to the GPU. Each handles every group of a workload in turn."""

import ctypes
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from hisparse.bench.swap.workload import Workload
from hisparse.cache.layer import Selection
from hisparse.errors import ConfigError, HisparseError
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import PAGE_ROWS


class Contender(Protocol):
    def run(self, selected: Tensor, new: Tensor) -> None: ...

    def is_right(self, selected: Tensor, new: Tensor) -> bool:
        """Whether the last run left exactly the host's bytes on the GPU."""


class Ours:
    """`LayerCache.select`, as a decode step calls it."""

    def __init__(self, workload: Workload, batch: int) -> None:
        cache = workload.cache
        for request in range(batch):
            cache.rollback(request, 1)
        self._workload, self._step = workload, cache.begin_step(dict.fromkeys(range(batch), 1))
        self._selections: list[Selection] = []

    def run(self, selected: Tensor, new: Tensor) -> None:
        layers = self._workload.layers
        self._selections = [
            layer.select(self._step, rows) for layer, rows in zip(layers, selected, strict=True)
        ]

    def is_right(self, selected: Tensor, new: Tensor) -> bool:
        workload, layout = self._workload, self._workload.cache.layout
        for selection, rows, host in zip(self._selections, selected, workload.host_rows(), strict=True):
            layers = layout.groups[selection.group]
            expected = host[workload.host_slots[: len(rows)].gather(1, rows.long())].view(torch.uint8)
            for layer, part in zip(layers, expected.chunk(len(layers), 2), strict=True):
                ((_, store, slots),) = workload.cache.layer(layer).read(selection)
                if not torch.equal(store.read(slots)[:, :, 0], part[..., : layout.row_format.row_bytes]):
                    return False
        return True


class TorchGather:
    """Indexes the pinned pool from the GPU. It is told the misses, so it resolves and evicts nothing."""

    def __init__(self, workload: Workload, batch: int) -> None:
        self._host, self._host_slots = workload.host_rows(), workload.host_slots[:batch]
        self._cpu_view = workload.host.memory.tensor.view(torch.int64).view(self._host.shape)
        self._gathered: list[Tensor] = []

    def run(self, selected: Tensor, new: Tensor) -> None:
        self._gathered = [
            host[self._host_slots.gather(1, rows.long())] for host, rows in zip(self._host, new, strict=True)
        ]

    def is_right(self, selected: Tensor, new: Tensor) -> bool:
        slots = self._host_slots.gather(1, new[-1].long()).cpu()
        return torch.equal(self._gathered[-1].cpu(), self._cpu_view[-1][slots])


def load_peer(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path.absolute()))
        library.swap_in.argtypes = [
            ctypes.c_int,
            ctypes.c_void_p,
            ctypes.c_long,
            ctypes.c_long,
            ctypes.c_void_p,
        ]
    except (OSError, AttributeError) as error:
        raise ConfigError(f"{path} is not a library made by scripts/build-peer.sh: {error}") from error
    return library


class SGLang:
    """SGLang's kernel on the same pinned pool, which it reads as pages in the GPU's format."""

    def __init__(self, workload: Workload, batch: int, library: ctypes.CDLL) -> None:
        layout, device, rows = workload.cache.layout, workload.cache.device, workload.rows
        format, k = layout.row_format, layout.top_k
        self._library, self._hosts, self._devices, self._arguments = library, [], [], []
        # Its last row always counts as a hit, so each request gets one more than is ever selected.
        self._request_rows = rows + PAGE_ROWS

        def numbers(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.arange(shape[0] * shape[1], device=device).view(shape).to(dtype)

        self._host_rows = numbers(torch.int64, batch, self._request_rows)
        page_bytes = format.page_bytes(PAGE_ROWS)
        for region in workload.host_rows().flatten(1).view(torch.uint8):
            pages = region[: workload.host.pages * page_bytes].view(-1, 1, page_bytes)
            self._hosts.append(RowStore(pages, format, PAGE_ROWS))
            self._devices.append(RowStore.empty(format, batch * (2 * k + 1), PAGE_ROWS, device))
            self._arguments.append(
                {
                    "position in each hot slot": torch.full(
                        (batch, 2 * k + 1), -1, dtype=torch.int32, device=device
                    ),
                    "host row of each position": self._host_rows,
                    "device row of each hot slot": numbers(torch.int32, batch, 2 * k + 1),
                    "host pool": pages,
                    "device pool": self._devices[-1].pages,
                    "result": torch.empty((batch, k), dtype=torch.int32, device=device),
                    "requests": numbers(torch.int64, 1, batch),
                    "lengths": torch.full((batch,), rows + 1, dtype=torch.int32, device=device),
                    "eviction order": numbers(torch.int16, 1, 2 * k).repeat(batch, 1),
                    "batch size": torch.tensor([batch], dtype=torch.int32, device=device),
                }
            )

    def run(self, selected: Tensor, new: Tensor) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        for rows, arguments in zip(selected, self._arguments, strict=True):
            pointers = (ctypes.c_void_p * 11)(*(tensor.data_ptr() for tensor in (rows, *arguments.values())))
            if status := self._library.swap_in(
                rows.shape[1], pointers, len(rows), self._request_rows, stream
            ):
                raise HisparseError(f"SGLang's kernel failed with status {status}")

    def is_right(self, selected: Tensor, new: Tensor) -> bool:
        return all(
            torch.equal(device.read(arguments["result"]), host.read(self._host_rows.gather(1, rows.long())))
            for rows, host, device, arguments in zip(
                selected, self._hosts, self._devices, self._arguments, strict=True
            )
        )
