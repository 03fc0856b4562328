"""A synthetic workload: V4's attention layers with random weights, over a history of random rows."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from hisparse.cache.manager import KVManager
from hisparse.cache.step import Step
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import Layout
from hisparse.models.deepseek_v4.attention import Attention
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.models.deepseek_v4.weights import Weights

_FILL_TOKENS, _FILL_ROWS = 1 << 15, 1 << 18


class AttentionStack:
    """The attention layers of a layout on one residual stream, with nothing between them."""

    def __init__(self, config: AttentionConfig, layout: Layout, weights: Weights, rope: RopeTables) -> None:
        self._layers = [Attention(config, layer, weights, rope) for layer in layout.layers]
        self._eps = config.rms_norm_eps

    def __call__(self, x: Tensor, step: Step, cache: KVManager) -> Tensor:
        """Every layer's output, [layers, tokens, hidden], so that the residual's rounding hides nothing."""
        outputs = []
        for layer in self._layers:
            outputs.append(layer(F.rms_norm(x, x.shape[1:], eps=self._eps), step, cache.layer(layer.index)))
            x = x + outputs[-1]
        return torch.stack(outputs)


def fill_history(cache: KVManager, request_id: Hashable, tokens: int, generator: torch.Generator) -> None:
    """Appends `tokens` tokens of random rows and keys to every cache of a request, without a model."""
    layout = cache.layout

    def noise(count: int, elements: int) -> Tensor:
        return torch.randn((count, elements), generator=generator, device=cache.device)

    for first in range(0, tokens, _FILL_TOKENS):
        count = min(_FILL_TOKENS, tokens - first)
        step = cache.begin_step({request_id: count})
        for layer in layout.layers:
            caches, rows = cache.layer(layer.index), noise(count, layout.row_format.elements)
            if layer.ratio:
                caches.append(step, rows)
            if layer.selects:
                caches.append_keys(step, noise(count, layout.key_format.elements))
            if layout.window_tokens and first + count + layout.window_tokens > tokens:
                caches.append_window(step, rows)


def fill_pools(cache: KVManager, generator: torch.Generator) -> None:
    """Fills all that has been allocated with random rows, much faster than `fill_history`.

    It is for groups of one layer. Resident and host pages get different rows, so none may spill later.
    """
    pools, layout = cache.pools, cache.layout

    def fill(store: RowStore, pages: slice = slice(None)) -> None:
        store = RowStore(store.pages[pages], store.format, store.page_rows)
        for first in range(0, store.rows, _FILL_ROWS):
            slots = torch.arange(
                first, min(first + _FILL_ROWS, store.rows), dtype=torch.int32, device=cache.device
            )
            shape = (len(slots), store.format.elements)
            values = torch.randn(shape, generator=generator, device=cache.device, dtype=torch.bfloat16)
            if store.pages.device == cache.device:
                cache.kernels.append(values, (store, slots))
            else:  # Bulk copies cross the link several times faster than single rows.
                near = RowStore.empty(store.format, len(slots), 1, cache.device)
                cache.kernels.append(values, (near, slots - first))
                pools.host_rows.memory.write(
                    store.pages[first].data_ptr() - pools.host_rows.memory.tensor.data_ptr(),
                    near.pages.flatten(),
                )

    for layer, windows in zip(layout.layers, pools.lines.windows, strict=True):
        if blocks := pools.arena.block_store(layer):  # Blocks fill the arena from its end.
            fill(blocks, slice(-pools.arena.blocks.count, None))
        if layout.window_tokens:
            fill(RowStore(windows[:, None], layout.row_format, pools.geometry.window_ring))
    for group, pages in pools.rows.stores.items():
        fill(pages, slice(pools.arena.pages.reserved, pools.arena.pages.count))
        fill(pools.host_rows.stores[group])
    fill_compressor_state(cache, generator)


def fill_compressor_state(cache: KVManager, generator: torch.Generator) -> None:
    """Gives every request random tokens for its open groups, which `fill_history` leaves unset."""
    for layer in cache.layout.layers:
        if layer.compressor:
            cache.layer(layer.index).compressor_state.normal_(generator=generator)
        if layer.key_compressor:
            cache.layer(layer.index).key_compressor_state.normal_(generator=generator)


def drifting_inputs(steps: int, requests: int, hidden: int, generator: torch.Generator) -> Tensor:
    """[steps, requests, hidden]. Each step is close to the last, so selections overlap as real ones do."""
    inputs = torch.randn((steps, requests, hidden), generator=generator, device=generator.device)
    keep = 0.99
    for step in range(1, steps):
        inputs[step] = keep * inputs[step - 1] + (1 - keep**2) ** 0.5 * inputs[step]
    return inputs
