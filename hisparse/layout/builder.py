"""Builds a layout from a model config and a row format."""

import os
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from hisparse.errors import ConfigError
from hisparse.layout import formats
from hisparse.layout.config import V4, V41, ModelConfig, load_config
from hisparse.layout.layers import token_sparse_layers, v4_layers, v41_layers
from hisparse.layout.layout import PAGE_ROWS, Layout

KVFormat = Literal["fp8", "bfloat16", "float32", "fp4"]
KeyFormat = Literal["fp8", "fp4"]
MAX_TOP_K = 8192
_PLAIN_BYTES = {"bfloat16": 2, "float32": 4}
_Width = Annotated[int, Meta(ge=2, le=1024)]


class _Dimensions(Struct, frozen=True, kw_only=True):
    qk_rope_head_dim: _Width
    index_head_dim: _Width
    index_topk: Annotated[int, Meta(ge=1, le=MAX_TOP_K)]
    # DeepSeek's inference configs state no limit.
    max_position_embeddings: Annotated[int, Meta(ge=1, le=1 << 24)] = 1 << 20


class _V4Dimensions(_Dimensions, frozen=True, kw_only=True):
    head_dim: _Width
    sliding_window: Annotated[int, Meta(ge=1, le=4096)]


class _TokenSparseDimensions(_Dimensions, frozen=True, kw_only=True):
    kv_lora_rank: _Width


def load_layout(
    model: str | os.PathLike[str], kv_format: KVFormat = "fp8", key_format: KeyFormat | None = None
) -> Layout:
    """The layout of a preset name, a config.json, a model folder or a hub name.

    "fp8" is FlashMLA's row on Hopper: 584 bytes for V4 and V4.1, 656 for V3.2 and GLM. "fp4" is V4.1's own,
    of 288 bytes. The other two formats store plain rows and plain indexer keys.

    `key_format` gives the keys another format than the rows: "fp8", of 132 bytes, or "fp4", of 68, with which
    V4 and V4.1 were trained. With "fp4", V4 also keeps its open ratio-128 groups as running sums.
    """
    return build_layout(load_config(model), kv_format, key_format)


def build_layout(
    config: ModelConfig, kv_format: KVFormat = "fp8", key_format: KeyFormat | None = None
) -> Layout:
    if kv_format not in get_args(KVFormat):
        raise ConfigError(f"kv_format must be one of {', '.join(get_args(KVFormat))}, not {kv_format!r}")
    if key_format not in (None, *get_args(KeyFormat)):
        raise ConfigError(f"key_format must be one of {', '.join(get_args(KeyFormat))}, not {key_format!r}")
    dims: _Dimensions
    if (family := config.values["model_type"]) in (V4, V41):
        dims = config.parse(_V4Dimensions)
        if dims.qk_rope_head_dim >= dims.head_dim:
            raise config.error("qk_rope_head_dim must be less than head_dim")
        # Folding changes a snapshot's bytes, so only layouts that earlier releases cannot share have it.
        layers = v4_layers(config, folding=key_format == "fp4") if family == V4 else v41_layers(config)
        row, window = formats.v4_fp8(dims.head_dim, dims.qk_rope_head_dim), dims.sliding_window
    else:
        dims = config.parse(_TokenSparseDimensions)
        layers, window = token_sparse_layers(config), 0
        row = formats.v32_fp8(dims.kv_lora_rank + dims.qk_rope_head_dim, dims.qk_rope_head_dim)
    if kv_format == "fp4":
        if family != V41:
            raise config.error("kv_format 'fp4' is supported for DeepSeek-V4.1 only")
        row = formats.v41_fp4(row.elements)
    elif kv_format != "fp8":
        row = formats.plain(row.elements, _PLAIN_BYTES[kv_format])
    ratios = (layer.ratio for layer in layers if layer.offloadable)
    return Layout(
        name=config.name,
        layers=layers,
        row_format=row,
        key_format=_key(config, key_format or kv_format, dims.index_head_dim),
        top_k=dims.index_topk,
        page_tokens=PAGE_ROWS * min(ratios, default=4),
        window_tokens=window,
        max_tokens=dims.max_position_embeddings,
    )


def _key(config: ModelConfig, name: KVFormat, elements: int) -> formats.RowFormat:
    if name != "fp4":
        return formats.key_fp8(elements) if name == "fp8" else formats.plain(elements, _PLAIN_BYTES[name])
    if (family := config.values["model_type"]) == V41:
        return formats.key_fp4(elements)
    if family != V4:
        raise config.error("key_format 'fp4' is for DeepSeek-V4 and V4.1, which were trained with such keys")
    if elements != formats.FP4_KEY_ELEMENTS:
        raise config.error(
            f"key_format 'fp4' needs an index_head_dim of {formats.FP4_KEY_ELEMENTS}, not {elements}"
        )
    return formats.key_rotated_fp4()
