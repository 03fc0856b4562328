"""The dimensions of V4's layers."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hisparse.kernels.body.route import Scoring
from hisparse.layout.config import V4, LayerCount, ModelConfig, Size

Positive = Annotated[float, Meta(ge=1e-30, le=1e30)]
Base = Annotated[float, Meta(ge=1.01, le=1e30)]


class Yarn(Struct, frozen=True):
    factor: Positive
    original_max_position_embeddings: Annotated[int, Meta(ge=1, le=1 << 24)]
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    attention_factor: Annotated[float, Meta(ge=1, le=1)] = 1  # V4 does not scale the amplitude.


class AttentionConfig(Struct, frozen=True):
    hidden_size: Size
    num_attention_heads: Size
    head_dim: Size
    qk_rope_head_dim: Size
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    index_n_heads: Annotated[int, Meta(ge=1, le=256)]
    index_head_dim: Size
    rope_theta: Base = 10_000
    compress_rope_theta: Base = 160_000
    rope_scaling: Yarn | None = None  # It applies to the layers with a compressor only.
    rms_norm_eps: Positive = 1e-6

    @classmethod
    def of(cls, config: ModelConfig) -> "AttentionConfig":
        if config.values["model_type"] != V4:
            raise config.error("only DeepSeek-V4 can be run; other models have a layout but no layers")
        self = config.replace(**_rope_values(config)).parse(cls)
        if self.num_attention_heads * self.head_dim % self.o_groups:
            raise config.error("o_groups must divide num_attention_heads x head_dim")
        if self.head_dim % 2 or self.index_head_dim % 2 or self.qk_rope_head_dim % 2:
            raise config.error("head_dim, index_head_dim and qk_rope_head_dim must be even")
        if self.qk_rope_head_dim > self.index_head_dim:
            raise config.error("qk_rope_head_dim must not exceed index_head_dim")
        return self


class BodyConfig(Struct, frozen=True):
    """Everything round the attention layers. The defaults are those of transformers."""

    vocab_size: Size
    hidden_size: Annotated[int, Meta(ge=1, le=1 << 15)]
    num_hidden_layers: LayerCount
    n_routed_experts: Annotated[int, Meta(ge=1, le=1 << 14)]
    num_experts_per_tok: Annotated[int, Meta(ge=1, le=64)]
    moe_intermediate_size: Size
    n_shared_experts: Literal[1] = 1
    num_hash_layers: Annotated[int, Meta(ge=0)] = 3
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    scoring_func: Scoring = "sqrtsoftplus"
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Annotated[float, Meta(ge=0, le=1e30)] = 10  # 0 for no clamp.
    hidden_act: Literal["silu"] = "silu"
    num_key_value_heads: Literal[1] = 1
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool = True
    hc_mult: Annotated[int, Meta(ge=1, le=8)] = 4
    hc_sinkhorn_iters: Annotated[int, Meta(ge=1, le=1000)] = 20
    hc_eps: Positive = 1e-6
    tie_word_embeddings: bool = False

    @classmethod
    def of(cls, config: ModelConfig) -> "BodyConfig":
        AttentionConfig.of(config)
        self = config.parse(cls)
        if self.num_experts_per_tok > self.n_routed_experts:
            raise config.error(
                f"a token takes {self.num_experts_per_tok} experts of only {self.n_routed_experts}"
            )
        if not self.norm_topk_prob:
            raise config.error("norm_topk_prob must be true")
        if self.mlp_layer_types is not None and len(self.mlp_layer_types) < self.num_hidden_layers:
            raise config.error(f"mlp_layer_types has too few entries for {self.num_hidden_layers} layers")
        return self

    def routes_by_hash(self, layer: int) -> bool:
        return (
            self.mlp_layer_types[layer] == "hash_moe"
            if self.mlp_layer_types
            else layer < self.num_hash_layers
        )


class _RopeKeys(Struct, frozen=True):
    rope_scaling: dict[str, Any] | None = None  # published
    rope_parameters: dict[str, Any] = {}  # transformers
    original_seq_len: int = 0  # DeepSeek's inference config, with the next three
    rope_factor: float = 1
    beta_fast: float = 32
    beta_slow: float = 1


def _rope_values(config: ModelConfig) -> dict[str, Any]:
    """The RoPE keys in their published form."""
    keys, values = config.parse(_RopeKeys), {}
    scaling = keys.rope_scaling or keys.rope_parameters
    main, compress = keys.rope_parameters.get("main"), keys.rope_parameters.get("compress")
    if isinstance(main, dict) and isinstance(compress, dict):
        if main.get("rope_type", "default") != "default":
            raise config.error("scaled RoPE is not supported for layers without a compressor")
        thetas = {"rope_theta": main.get("rope_theta"), "compress_rope_theta": compress.get("rope_theta")}
        values, scaling = {key: theta for key, theta in thetas.items() if theta is not None}, compress
    elif not scaling and keys.original_seq_len > 0:
        scaling = {
            "type": "yarn",
            "factor": keys.rope_factor,
            "beta_fast": keys.beta_fast,
            "beta_slow": keys.beta_slow,
        }
        scaling["original_max_position_embeddings"] = keys.original_seq_len
    kind = scaling.get("rope_type", scaling.get("type", None if "factor" in scaling else "default"))
    if kind not in ("default", "yarn"):
        raise config.error(f"RoPE type {kind!r} is not supported")
    if scaling.get("truncate") is False:
        raise config.error("YaRN without truncate is not supported")
    given = {key: value for key, value in scaling.items() if value is not None}
    return values | {"rope_scaling": given if kind == "yarn" else None}
