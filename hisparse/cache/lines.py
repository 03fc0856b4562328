"""The GPU state of fixed size that every admitted request has: its *line* in each of these tensors."""

import math

import torch
from torch import Tensor

from hisparse.cache.geometry import ROLLBACK_TOKENS, Geometry
from hisparse.cache.settings import MAX_HOT_ROWS
from hisparse.cache.step import step_words
from hisparse.kernels.resolve import COUNTERS
from hisparse.layout.layout import PAGE_ROWS, CompressorLayout
from hisparse.units import round_up

ALIGNMENT = 256


class Carver:
    """Cuts aligned tensors from the front of one allocation."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._offset = 0
        self.tensors = 0
        self.payload_bytes = 0

    @classmethod
    def counting(cls) -> "Carver":
        """One that only counts."""
        return cls(torch.empty(1 << 60, dtype=torch.uint8, device="meta"))

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        tensor = self._memory[self._offset : self._offset + size].view(dtype).view(shape)
        self._offset += round_up(size, ALIGNMENT)
        self.tensors += 1
        self.payload_bytes += size
        return tensor


class Lines:
    """Every tensor here is proportional to `count`, which lets `sizing` price one request.

    A line has the same size in every offload mode.
    """

    def __init__(self, geometry: Geometry, count: int, carver: Carver) -> None:
        layout = geometry.layout
        self.tables = carver.take(torch.int32, count * (3 * geometry.table_pages + MAX_HOT_ROWS // PAGE_ROWS))
        self.counters = carver.take(torch.int64, len(layout.groups), count, len(COUNTERS))
        self.step = carver.take(torch.int32, count * step_words(geometry))
        window_bytes = layout.row_format.page_bytes(geometry.window_ring) if layout.window_tokens else 0
        self.windows = carver.take(torch.uint8, len(layout.layers), count, window_bytes)
        self.rings: dict[int, Tensor] = {}
        self.key_rings: dict[int, Tensor] = {}
        users: dict[tuple[int, CompressorLayout], list[tuple[dict[int, Tensor], int]]] = {}
        for layer in layout.layers:
            for rings, compressor in ((self.rings, layer.compressor), (self.key_rings, layer.key_compressor)):
                if compressor:
                    users.setdefault((layer.ratio, compressor), []).append((rings, layer.index))
        # Rings of one kind are one tensor, so that a snapshot reads them all at once.
        self.ring_stacks: dict[tuple[int, CompressorLayout], Tensor] = {}
        for (ratio, compressor), layers in users.items():
            shape = (len(layers), count, compressor.span_tokens + ROLLBACK_TOKENS, compressor.width)
            stack = self.ring_stacks[ratio, compressor] = carver.take(torch.float32, *shape)
            for (rings, index), ring in zip(layers, stack, strict=True):
                rings[index] = ring
