"""The GPU state of fixed size that every admitted request has: its *line* in each of these tensors."""

import torch
from torch import Tensor

from hisparse.cache.step import step_words
from hisparse.kernels.rows.resolve import COUNTERS
from hisparse.layout.layout import BORROWED_BANKS, PAGE_ROWS, CompressorLayout
from hisparse.memory.carver import Carver
from hisparse.offload.geometry import ROLLBACK_TOKENS, Geometry
from hisparse.offload.settings import MAX_HOT_ROWS


class Lines:
    """Every tensor here is proportional to `count`, which lets `sizing` price one request.

    A line has the same size in every offload mode.
    """

    def __init__(self, geometry: Geometry, count: int, carver: Carver) -> None:
        layout = geometry.layout
        cells = 3 * geometry.table_pages + MAX_HOT_ROWS // PAGE_ROWS + BORROWED_BANKS
        self.tables = carver.take(torch.int32, count * cells)
        self.counters = carver.take(torch.int64, len(layout.groups), count, len(COUNTERS))
        self.step = carver.take(torch.int32, count * step_words(geometry))
        window_bytes = layout.window_format.page_bytes(geometry.window_ring) if layout.window_tokens else 0
        self.windows = carver.take(torch.uint8, len(layout.layers), count, window_bytes)
        self.rings: dict[int, Tensor] = {}
        self.key_rings: dict[int, Tensor] = {}
        users: dict[tuple[int, CompressorLayout], list[tuple[dict[int, Tensor], int]]] = {}
        for layer in layout.layers:
            for rings, compressor in ((self.rings, layer.compressor), (self.key_rings, layer.key_compressor)):
                if compressor:
                    kind = compressor.period(layer.ratio), compressor
                    users.setdefault(kind, []).append((rings, layer.index))
        # Rings of one period and kind are one tensor, so that a snapshot reads them all at once.
        self.ring_stacks: dict[tuple[int, CompressorLayout], Tensor] = {}
        for (period, compressor), layers in users.items():
            shape = (len(layers), count, compressor.span_tokens + ROLLBACK_TOKENS, compressor.width)
            stack = self.ring_stacks[period, compressor] = carver.take(torch.float32, *shape)
            for (rings, index), ring in zip(layers, stack, strict=True):
                rings[index] = ring
