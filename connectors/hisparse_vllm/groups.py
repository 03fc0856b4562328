"""Regroups vLLM's caches. A block is as wide as the widest group, so without this little would be freed."""

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayerConfig

from hisparse.errors import LayoutError
from hisparse.units import round_up
from hisparse_vllm.manager import HistoryManager
from hisparse_vllm.plan import Plan

Layers = dict[str, KVCacheLayerConfig]


def regroup(plan: Plan, layers: Layers) -> list[KVCacheGroup]:
    """The history comes first, and sets the width. Windows and compressor states are split to fit it."""
    history: Layers = {}
    others: dict[object, Layers] = {}
    for name, layer in layers.items():
        if layer.manager_cls is FullAttentionManager:
            history[name] = layer
        else:
            others.setdefault((layer.manager_config, layer.spec.block_size), {})[name] = layer
    block_bytes = round_up(_width(history), plan.page_bytes)
    groups = [history, *(part for kind in others.values() for part in _split(kind, block_bytes))]
    made = [KVCacheGroup.from_layers(group) for group in groups]
    if max(map(_width, groups)) != block_bytes or made[0].block_size != plan.geometry.layout.page_tokens:
        raise LayoutError("vLLM's caches do not have the FP8 rows and 256-token blocks that hisparse needs")
    made[0].manager_config = HistoryManager.config(plan=plan, block_bytes=block_bytes)
    return made


def added_table_bytes(config: VllmConfig, groups: list[KVCacheGroup]) -> int:
    """vLLM keeps two int32 block tables for each group, and would have had a group for each block size."""
    widths = [(g.block_size, g.block_table_width(config, config.model_config.max_model_len)) for g in groups]
    added = sum(width for _, width in widths) - sum(dict(widths).values())
    return added * config.scheduler_config.max_num_seqs * 2 * 4


def _split(layers: Layers, block_bytes: int) -> list[Layers]:
    """First fit, widest first."""
    parts: list[Layers] = []
    for name, layer in sorted(layers.items(), key=lambda item: -item[1].spec.page_size_bytes):
        room = block_bytes - layer.spec.page_size_bytes
        part = next((part for part in parts if _width(part) <= room), None)
        if part is None:
            parts.append(part := {})
        part[name] = layer
    return parts


def _width(layers: Layers) -> int:
    return sum(layer.spec.page_size_bytes for layer in layers.values())
