"""A model config in one vocabulary, whichever key dialect its file has."""

import os
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from hisparse.errors import ConfigError
from hisparse.layout.source import find_config, read_json_object

T = TypeVar("T")
Size = Annotated[int, Meta(ge=1, le=1 << 20)]
LayerCount = Annotated[int, Meta(ge=1, le=1024)]

PRESET_VERSION = 1
V4 = "deepseek_v4"
V41 = "deepseek_v41"
_TOKEN_SPARSE = ("deepseek_v32", "glm_moe_dsa")
_SUPPORTED = "DeepSeek-V4, DeepSeek-V4.1, DeepSeek-V3.2 and GLM-5"

SHARING_KEYS = ("indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset")
# A key with such a name may change which rows are read, so it is refused unless its family knows it.
_ABOUT_ROWS = re.compile(
    r"(use_)?(index|indexer|candidate|compress(?!_rope)|sparse|sliding|dsa|nsa|kv_source|kv_shar\w*)_|layer_types$"
)
# The last concerns draft layers, which a layout leaves out.
_KEYS_OF_ALL = ("index_topk", "index_head_dim", "index_n_heads", "index_share_for_mtp_iteration")
_V4_KEYS = ("sliding_window", "compress_ratios")
_KNOWN_KEYS = {
    V4: (
        *(*_V4_KEYS, *SHARING_KEYS, "use_index_cache"),
        *("layer_types", "compress_rates", "compress_rate_csa", "compress_rate_hca"),
    ),
    V41: (
        *(*_V4_KEYS, "kv_source_layer_ids", "index_source_layer_ids"),
        *("candidate_source_layer_id", "candidate_topk_blocks", "candidate_block_size"),
    ),
    **dict.fromkeys(
        _TOKEN_SPARSE, (*SHARING_KEYS, "use_index_cache", "layer_types", "indexer_rope_interleave")
    ),
}

# The keys of DeepSeek's inference programs, and their published names.
_ALIASES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "rope_head_dim": "qk_rope_head_dim",
    "window_size": "sliding_window",
    "norm_eps": "rms_norm_eps",
    "n_hash_layers": "num_hash_layers",
    "moe_inter_dim": "moe_intermediate_size",
    "n_activated_experts": "num_experts_per_tok",
    "score_func": "scoring_func",
    "route_scale": "routed_scaling_factor",
    "kv_source_layers": "kv_source_layer_ids",
    "index_source_layers": "index_source_layer_ids",
    "candidate_source_layer": "candidate_source_layer_id",
}


class ModelConfig(Struct, frozen=True):
    """A config under the published key names. `name` is what the user called the model."""

    name: str
    values: dict[str, Any]

    def parse(self, fields: type[T]) -> T:
        """The values that a struct declares, checked against its types and bounds."""
        try:
            return msgspec.convert(self.values, fields, strict=False)
        except msgspec.ValidationError as error:
            raise self.error(str(error).replace("`$.", "`")) from error
        except UnicodeError as error:
            raise self.error("a key or value is not valid Unicode") from error

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.name}: {message}")

    def replace(self, **values: Any) -> "ModelConfig":
        return ModelConfig(self.name, self.values | values)


class _TransformersV4(Struct, frozen=True):
    """What transformers saves in place of `compress_ratios` and `qk_rope_head_dim`."""

    head_dim: Size
    num_hidden_layers: LayerCount
    compress_ratios: list[int] = []
    layer_types: list[str] | None = None
    compress_rates: dict[str, int] = {}
    compress_rate_csa: Literal[4] = 4
    compress_rate_hca: Literal[128] = 128
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] | None = None


def load_config(model: str | os.PathLike[str]) -> ModelConfig:
    """Reads the config of a preset, a config.json, a model folder or a hub name."""
    name = os.fspath(model)
    return normalise(name.encode(errors="backslashreplace").decode(), read_json_object(find_config(name)))


def normalise(name: str, raw: dict[str, Any]) -> ModelConfig:
    values = _without_nulls(raw)
    if values.get("model_type") == V41 and isinstance(text := values.pop("text_config", None), dict):
        values = _without_nulls(text) | values  # As in vLLM, an outer key wins.
    for alias, published in _ALIASES.items():
        if alias in values and values.setdefault(published, values[alias]) != values[alias]:
            raise ConfigError(f"{name}: {alias} and {published} mean the same, but differ")
    config = ModelConfig(name, values)
    if (version := values.get("hisparse_preset", PRESET_VERSION)) != PRESET_VERSION:
        raise config.error(
            f"preset version {version!r} is not supported; this release reads {PRESET_VERSION}"
        )
    config = config.replace(model_type=(family := _model_type(config)))
    for key, value in values.items():
        known = _ALIASES.get(key, key) in (*_KEYS_OF_ALL, *_KNOWN_KEYS[family])
        if not known and _ABOUT_ROWS.match(key) and value not in (False, [], {}):
            raise config.error(f"{key} is not supported for {family}, and may change which rows are read")
    return _with_published_v4_keys(config) if family == V4 else config


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _model_type(config: ModelConfig) -> str:
    values = config.values
    declared = values.get("model_type")
    if declared in (V4, V41, *_TOKEN_SPARSE):
        return str(declared)
    if declared == f"{V41}_text":
        return V41
    # DeepSeek's inference configs declare no type, and conversions made from them this one.
    if declared not in (None, "deepseek_ref"):
        raise config.error(f"model_type {declared!r} is not supported; hisparse knows {_SUPPORTED}")
    if values.get("kv_source_layer_ids"):
        return V41
    if "compress_ratios" in values or "compress_rates" in values:
        return V4
    if not declared and "kv_lora_rank" in values and "index_topk" in values:
        return _TOKEN_SPARSE[0]
    kind = f"model_type {declared!r}" if declared else "no model_type"
    raise config.error(f"{kind}, and its keys are not those of {_SUPPORTED}")


def _with_published_v4_keys(config: ModelConfig) -> ModelConfig:
    saved = config.parse(_TransformersV4)
    if "qk_rope_head_dim" not in config.values and saved.partial_rotary_factor:
        config = config.replace(qk_rope_head_dim=int(saved.head_dim * saved.partial_rotary_factor))
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    if changed := {kind: rate for kind, rate in saved.compress_rates.items() if rates.get(kind) != rate}:
        raise config.error(f"compress_rates {changed} is not supported; the rates must be 4 and 128")
    if saved.layer_types is None:
        return config
    rates["sliding_attention"] = 0
    if unknown := set(saved.layer_types) - set(rates):
        raise config.error(f"layer_types has the unknown entry {min(unknown)!r}")
    ratios = [rates[kind] for kind in saved.layer_types]
    if len(ratios) < saved.num_hidden_layers:
        raise config.error(f"layer_types has {len(ratios)} entries for {saved.num_hidden_layers} layers")
    if any(a != b for a, b in zip(saved.compress_ratios, ratios, strict=False)):
        raise config.error("layer_types and compress_ratios disagree")
    return config.replace(compress_ratios=ratios)
