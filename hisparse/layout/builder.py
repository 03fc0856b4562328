"""Builds a layout from a model config and a row format."""

import os
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from hisparse.errors import ConfigError
from hisparse.layout import formats
from hisparse.layout.config import V4, LayerCount, ModelConfig, Size, load_config
from hisparse.layout.layout import PAGE_ROWS, CompressorLayout, LayerLayout, Layout

KVFormat = Literal["fp8", "bfloat16", "float32"]
MAX_TOP_K = 8192
_Width = Annotated[int, Meta(ge=2, le=1024)]


class _Dimensions(Struct, frozen=True, kw_only=True):
    num_hidden_layers: LayerCount
    qk_rope_head_dim: _Width
    index_head_dim: _Width
    index_topk: Annotated[int, Meta(ge=1, le=MAX_TOP_K)]
    # DeepSeek's inference configs state no limit.
    max_position_embeddings: Annotated[int, Meta(ge=1, le=1 << 24)] = 1 << 20


class _V4Dimensions(_Dimensions, frozen=True, kw_only=True):
    head_dim: _Width
    sliding_window: Annotated[int, Meta(ge=1, le=4096)]
    compress_ratios: list[int]


class _TokenSparseDimensions(_Dimensions, frozen=True, kw_only=True):
    kv_lora_rank: _Width
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: (
        Annotated[str, Meta(pattern="^[FS]*$")] | list[Literal["F", "S", "full", "shared"]] | None
    ) = None
    index_topk_freq: Size = 1
    index_skip_topk_offset: int = 2


def load_layout(model: str | os.PathLike[str], kv_format: KVFormat = "fp8") -> Layout:
    """The layout of a preset name, a config.json, a model folder or a hub name.

    "fp8" is the model's own quantised row: 584 bytes for V4, 656 for V3.2 and GLM. The other two
    formats store plain rows and plain indexer keys.
    """
    return build_layout(load_config(model), kv_format)


def build_layout(config: ModelConfig, kv_format: KVFormat = "fp8") -> Layout:
    if kv_format not in get_args(KVFormat):
        raise ConfigError(f"kv_format must be one of {', '.join(get_args(KVFormat))}, not {kv_format!r}")
    dims: _Dimensions
    if config.values["model_type"] == V4:
        dims = config.parse(_V4Dimensions)
        if dims.qk_rope_head_dim >= dims.head_dim:
            raise config.error("qk_rope_head_dim must be less than head_dim")
        layers, ratio, window = _v4_layers(config, dims), 4, dims.sliding_window
        row = formats.v4_fp8(dims.head_dim, dims.qk_rope_head_dim)
    else:
        dims = config.parse(_TokenSparseDimensions)
        layers, ratio, window = _token_sparse_layers(config, dims), 1, 0
        row = formats.v32_fp8(dims.kv_lora_rank + dims.qk_rope_head_dim, dims.qk_rope_head_dim)
    key = formats.key_fp8(dims.index_head_dim)
    if kv_format != "fp8":
        size = 2 if kv_format == "bfloat16" else 4
        row, key = formats.plain(row.elements, size), formats.plain(key.elements, size)
    return Layout(
        name=config.name,
        layers=layers,
        row_format=row,
        key_format=key,
        top_k=dims.index_topk,
        page_tokens=PAGE_ROWS * ratio,
        window_tokens=window,
        max_tokens=dims.max_position_embeddings,
    )


def _v4_layers(config: ModelConfig, dims: _V4Dimensions) -> tuple[LayerLayout, ...]:
    _check_length(config, "compress_ratios", len(dims.compress_ratios), dims)
    layers = []
    # Entries past the layer count belong to draft layers.
    for index, ratio in enumerate(dims.compress_ratios[: dims.num_hidden_layers]):
        if ratio == 0:
            layers.append(LayerLayout(index, 0))
        elif ratio == 4:
            # A row pools its own group and the one before, so values and gates have double width.
            rows, keys = CompressorLayout(8, 4 * dims.head_dim), CompressorLayout(8, 4 * dims.index_head_dim)
            layers.append(LayerLayout(index, 4, group=index, compressor=rows, key_compressor=keys))
        elif ratio == 128:
            layers.append(LayerLayout(index, 128, compressor=CompressorLayout(128, 2 * dims.head_dim)))
        else:
            raise config.error(f"compress_ratios[{index}] is {ratio}; only 0, 4 and 128 are supported")
    return tuple(layers)


def _token_sparse_layers(config: ModelConfig, dims: _TokenSparseDimensions) -> tuple[LayerLayout, ...]:
    if dims.indexer_types is not None:
        key, selects = "indexer_types", [kind == "full" for kind in dims.indexer_types]
    elif dims.index_topk_pattern is not None:
        key, selects = "index_topk_pattern", [kind in ("F", "full") for kind in dims.index_topk_pattern]
    else:
        shifted = (max(i - dims.index_skip_topk_offset + 1, 0) for i in range(dims.num_hidden_layers))
        key, selects = "index_skip_topk_offset", [i % dims.index_topk_freq == 0 for i in shifted]
    _check_length(config, key, len(selects), dims)
    if not selects[0]:
        raise config.error(f"{key} makes layer 0 share a selection, but no layer comes before it")
    layers, group = [], 0
    for index in range(dims.num_hidden_layers):
        group = index if selects[index] else group
        layers.append(LayerLayout(index, 1, group=group))
    return tuple(layers)


def _check_length(config: ModelConfig, key: str, entries: int, dims: _Dimensions) -> None:
    if entries < dims.num_hidden_layers:
        raise config.error(f"{key} has {entries} entries for {dims.num_hidden_layers} layers")
