"""vLLM's own cache groups, less the offloaded rows, with several blocks of history in one block of the pool.

A block of the pool is as wide as the widest group, or as a page. Without those rows the history needs a
quarter of that in V4, and less in V3.2 and GLM, so it gets *parts* of blocks. The other groups, their tables
and their cost in a step stay as they are.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayerConfig

from hisparse.errors import LayoutError
from hisparse.layout.formats import FLASHMLA_ALIGNMENT
from hisparse.layout.layout import Layout
from hisparse.offload.guest.blocks import TABLE_BYTES
from hisparse.offload.guest.plan import Plan
from hisparse.units import ceil_div, round_up
from hisparse_vllm.manager import HistoryManager
from hisparse_vllm.plan import stages_of

Layers = dict[str, KVCacheLayerConfig]
_PIPELINE_PARTS = 4  # A stage cannot tell them from its own layers.


def regroup(config: VllmConfig, plan: Plan, layers: Layers) -> list[KVCacheGroup]:
    """The history comes first."""
    layout = plan.geometry.layout
    stock = get_kv_cache_groups(config, layers | _rows_of(layers, layout))
    others = [group for group in stock if group.manager_cls is not FullAttentionManager]
    history = KVCacheGroup.from_layers(
        {n: c for n, c in layers.items() if c.manager_cls is FullAttentionManager}
    )
    if history.block_size != layout.page_tokens:
        raise LayoutError(f"hisparse needs blocks of {layout.page_tokens} tokens, not {history.block_size}")
    if len(stages := stages_of(config)) > 1:
        parts, widths = _PIPELINE_PARTS, _stage_widths(layout, stages, history, others)
    else:
        widest = max([layout.page_bytes, *(group.page_size_bytes for group in others)])
        parts = _parts(widest, history.page_size_bytes)
        # V4's kernels want the first multiple, and the others' whole rows.
        unit = FLASHMLA_ALIGNMENT if others else layout.row_format.row_bytes
        widths = [parts * round_up(max(history.page_size_bytes, ceil_div(widest, parts)), unit)]
    history.manager_config = HistoryManager.config(
        plan=plan,
        block_bytes=sum(widths),
        parts=parts,
        history_bytes=history.page_size_bytes,
        window_blocks=sum(group.max_allocated_blocks_per_request(config) for group in others),
        open_groups=tuple(number for number, group in enumerate(others, 1) if _is_open(layout, group)),
    )
    for stage, width in zip(stages, widths, strict=True):
        for name, spec in _specs_in(history, stage, layout).items():
            history.kv_cache_specs[name] = replace(spec, block_stride_alignment=width)
    return [history, *others]


def _rows_of(layers: Layers, layout: Layout) -> Layers:
    """Caches as large as the offloaded ones. vLLM packs V4.1's windows into blocks as wide as its history."""
    found = {}
    for name, keys in layers.items():
        if name.endswith("indexer.k_cache") and (ratio := layout.group_ratios.get(extract_layer_index(name))):
            size = layout.row_format.page_bytes(layout.page_tokens // ratio)
            spec = replace(keys.spec, state_content_bytes=layout.row_format.row_bytes, page_size_padded=size)
            found[f"{name}.rows"] = replace(keys, spec=spec)
    return found


def _parts(block_bytes: int, history_bytes: int) -> int:
    return max(round(block_bytes / history_bytes), 1)


def _is_open(layout: Layout, group: KVCacheGroup) -> bool:
    """Only ratio-4 rows overlap, so other compressors begin anew at a page edge. vLLM may redo windows."""
    return group.prefix_cacheable and not all(
        name.endswith("compressor.state_cache") and not layout.layers[extract_layer_index(name)].selects
        for name in group.kv_cache_specs
    )


def _stage_widths(
    layout: Layout, stages: list[range], history: KVCacheGroup, others: list[KVCacheGroup]
) -> list[int]:
    """Every stage's block has the same bytes for each ratio-4 layer, and so holds as many slot tables."""

    def least(stage: range) -> int:
        own, *windows = (
            sum(spec.page_size_bytes for spec in _specs_in(group, stage, layout).values())
            for group in (history, *others)
        )
        return max(layout.only(stage).page_bytes, _PIPELINE_PARTS * own, *windows)

    layers = [len(layout.only(stage).groups) for stage in stages]
    unit = max(ceil_div(least(stage), count) for stage, count in zip(stages, layers, strict=True))
    unit = round_up(unit, math.lcm(_PIPELINE_PARTS * FLASHMLA_ALIGNMENT, TABLE_BYTES))
    return [unit * count for count in layers]


def _specs_in(group: KVCacheGroup, stage: range, layout: Layout) -> dict[str, Any]:
    """A draft model's layers follow the last one, in its stage."""
    last, specs = len(layout.layers) - 1, group.kv_cache_specs.items()
    return {name: spec for name, spec in specs if min(extract_layer_index(name), last) in stage}


def whole_blocks(cache: Tensor) -> Tensor:
    """The pool that a layer's cache [blocks, ...] is a view of, as uint8 [blocks, bytes]."""
    stride = cache.stride(0)
    return cache.as_strided((len(cache), stride), (stride, 1), cache.storage_offset() // stride * stride)


def bind_in_parts(model_layers: Mapping[int, Any], layout: Layout, stages: int) -> None:
    """Has the history's caches view the pool part by part. It takes a stage's attention layers by index."""
    caches, history_bytes = [], 0
    for layer in layout.layers:
        if layer.selects and layer.offloadable:
            caches.append(model_layers[layer.index].indexer.k_cache)
            keys = layout.page_tokens // layer.ratio
            history_bytes += round_up(keys * caches[-1].head_dim, FLASHMLA_ALIGNMENT)
        elif layer.ratio and layer.group is None:
            caches.append(model_layers[layer.index])
            history_bytes += layout.row_format.page_bytes(layout.page_tokens // layer.ratio)

    def bind(stock: Callable[[Tensor], None], cache: Tensor) -> None:
        parts = _PIPELINE_PARTS if stages > 1 else cache.stride(0) // history_bytes
        stock(_in_parts(cache, parts))

    for cache in caches:
        cache.bind_kv_cache = partial(bind, cache.bind_kv_cache)


def bind_others_in_parts(config: VllmConfig, layout: Layout, keys: Tensor) -> None:
    """The same where all caches are history, a draft model's too. vLLM binds them before ours."""
    layers = get_layers_from_vllm_config(config, AttentionLayerBase).values()
    own = [layer for layer in layers if not layer.kv_sharing_target_layer_name]
    if any(layer.kv_cache.untyped_storage().data_ptr() != keys.untyped_storage().data_ptr() for layer in own):
        raise LayoutError("vLLM has not bound its own caches before the offloaded layers")
    parts = _parts(layout.page_bytes, sum(layer.kv_cache[0].nbytes for layer in own))
    for layer in own:
        layer.kv_cache = _in_parts(layer.kv_cache, parts)


def _in_parts(cache: Tensor, parts: int) -> Tensor:
    shape, strides = (len(cache) * parts, *cache.shape[1:]), (cache.stride(0) // parts, *cache.stride()[1:])
    return cache.as_strided(shape, strides)
