"""The layers of each family of models, from its config."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from hisparse.layout.config import LayerCount, ModelConfig, Size
from hisparse.layout.layout import (
    FOLD_TOKENS,
    BorrowingLayer,
    CompressorLayout,
    FoldingCompressor,
    LayerLayout,
)
from hisparse.layout.sharing import selection_groups


class _TokenSparse(Struct, frozen=True):
    num_hidden_layers: LayerCount
    # transformers 5.17 has the first name, and later releases the second.
    layer_types: list[Literal["deepseek_sparse_attention", "indexed_attention"]] = []


class _Compressed(Struct, frozen=True):
    num_hidden_layers: LayerCount
    compress_ratios: list[int]
    head_dim: Size
    index_head_dim: Size


class _Sources(Struct, frozen=True):
    kv_source_layer_ids: set[Annotated[int, Meta(ge=0)]]
    index_source_layer_ids: set[Annotated[int, Meta(ge=0)]]
    index_topk: Size
    # Later layers select only within this one's best blocks of rows.
    candidate_source_layer_id: int = -1
    candidate_topk_blocks: int = 0
    candidate_block_size: int = 0


def token_sparse_layers(config: ModelConfig) -> tuple[LayerLayout, ...]:
    """V3.2 and GLM: every layer has a row for each token."""
    groups = selection_groups(config, range(config.parse(_TokenSparse).num_hidden_layers), default_offset=2)
    return tuple(LayerLayout(index, 1, group) for index, group in groups.items())


def v4_layers(config: ModelConfig, folding: bool) -> tuple[LayerLayout, ...]:
    dims, ratios, layers = config.parse(_Compressed), _ratios(config, 4, 128), []
    groups = selection_groups(config, [i for i, ratio in enumerate(ratios) if ratio == 4], default_offset=1)
    for index, ratio in enumerate(ratios):
        if ratio == 4:
            # A row pools its own group and the one before, so values and gates have double width.
            keys = CompressorLayout(8, 4 * dims.index_head_dim) if groups[index] == index else None
            layers.append(LayerLayout(index, 4, groups[index], CompressorLayout(8, 4 * dims.head_dim), keys))
        elif ratio and folding:
            compressor = FoldingCompressor(FOLD_TOKENS + 1, 2 * dims.head_dim)
            layers.append(LayerLayout(index, ratio, compressor=compressor))
        else:
            whole = CompressorLayout(ratio, 2 * dims.head_dim) if ratio else None
            layers.append(LayerLayout(index, ratio, compressor=whole))
    return tuple(layers)


def v41_layers(config: ModelConfig) -> tuple[LayerLayout, ...]:
    """A layer reads the latest rows through the latest selection. Keys are derived from finished rows."""
    dims, ratios, sources = config.parse(_Compressed), _ratios(config, 1, 2), _sources(config)
    layers: list[LayerLayout] = []
    owner, group = None, 0
    for index, ratio in enumerate(ratios):
        group = index if index in sources.index_source_layer_ids else group
        if not ratio:
            if index in sources.index_source_layer_ids:
                raise config.error(f"index_source_layer_ids has layer {index}, whose ratio is 0")
            layers.append(LayerLayout(index, 0))
        elif index in sources.kv_source_layer_ids:
            compressor = CompressorLayout(ratio, 2 * dims.head_dim) if ratio > 1 else None
            layers.append(owner := LayerLayout(index, ratio, group, compressor))
        elif owner is None or owner.ratio != ratio:
            raise config.error(f"kv_source_layer_ids gives layer {index} no rows of its ratio, {ratio}")
        else:
            layers.append(BorrowingLayer(index, ratio, group, source=owner.index))
    return tuple(layers)


def _sources(config: ModelConfig) -> _Sources:
    sources = config.parse(_Sources)
    if keyless := sources.kv_source_layer_ids - sources.index_source_layer_ids:
        raise config.error(f"layer {min(keyless)} is in kv_source_layer_ids but not index_source_layer_ids")
    candidates = sources.candidate_topk_blocks * sources.candidate_block_size
    if sources.candidate_source_layer_id >= 0 and candidates < sources.index_topk:
        raise config.error("candidate_topk_blocks x candidate_block_size below index_topk is not supported")
    return sources


def _ratios(config: ModelConfig, *supported: int) -> list[int]:
    dims = config.parse(_Compressed)
    if (entries := len(dims.compress_ratios)) < dims.num_hidden_layers:
        raise config.error(f"compress_ratios has {entries} entries for {dims.num_hidden_layers} layers")
    ratios = dims.compress_ratios[: dims.num_hidden_layers]  # Further entries belong to draft layers.
    for index, ratio in enumerate(ratios):
        if ratio and ratio not in supported:
            known = " and ".join(map(str, supported))
            raise config.error(f"compress_ratios[{index}] is {ratio}; only 0, {known} are supported")
    return ratios
