"""The weights of DeepSeek-V4 that one GPU of a node holds and reads, from the model's dimensions.

Routed experts are dealt out to all GPUs. Tensor parallelism also splits the attention heads, the shared
expert and the vocabulary. Every GPU holds the rest whole.
"""

from typing import Literal

from msgspec import Struct

from hisparse.errors import ConfigError
from hisparse.layout.config import V4, ModelConfig, Size
from hisparse.layout.layout import Layout
from hisparse.planner.node.hardware import Node

_FP4_BYTES = 1 / 2 + 1 / 32  # With a scale for each 32 values.


class _Dimensions(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    num_attention_heads: Size
    head_dim: Size
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    index_n_heads: Size
    index_head_dim: Size
    n_routed_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    hc_mult: Size = 4
    expert_dtype: Literal["fp4", "fp8"] = "fp4"


class Weights(Struct, frozen=True, kw_only=True):
    """Of one GPU. Matrices are FP8, and compressors, routers and the vocabulary bfloat16, as published."""

    layers: int
    dense_bytes: float  # Of all layers.
    expert_bytes: float
    vocabulary_bytes: float  # Of the embedding, and again of the head.
    chosen_share: float  # Of the experts, by one token.
    token_parameters: float  # That this GPU multiplies by, for each token of its rank.

    @classmethod
    def of(cls, config: ModelConfig, layout: Layout, node: Node) -> "Weights":
        if config.values["model_type"] != V4:
            raise config.error(
                "--gpu knows the weights and step times of only DeepSeek-V4; "
                "plan this model's cache with --gpu-gib and --context, without --gpu"
            )
        dims, ways, layers = config.parse(_Dimensions), node.tensor_parallel_size, len(layout.layers)
        if dims.o_groups % ways or dims.num_attention_heads % ways:
            raise ConfigError(
                f"--tensor-parallel-size must divide the {dims.o_groups} groups of heads of {config.name}"
            )
        hidden, heads = dims.hidden_size, dims.num_attention_heads * dims.head_dim
        expert = 3 * hidden * dims.moe_intermediate_size
        split = heads * (dims.q_lora_rank + dims.o_lora_rank) + dims.o_groups * dims.o_lora_rank * hidden
        fp8 = layers * ((split + expert) / ways + hidden * (dims.q_lora_rank + dims.head_dim))
        bfloat16 = layers * hidden * dims.n_routed_experts
        for layer in layout.layers:
            bfloat16 += hidden * sum(c.width for c in (layer.compressor, layer.key_compressor) if c)
            if layer.selects:
                fp8 += dims.q_lora_rank * dims.index_n_heads * dims.index_head_dim
                bfloat16 += hidden * dims.index_n_heads
        float32 = layers * 2 * (2 + dims.hc_mult) * dims.hc_mult**2 * hidden
        experts = layers * expert * dims.n_routed_experts / node.gpus
        return cls(
            layers=layers,
            dense_bytes=fp8 + 2 * bfloat16 + 4 * float32,
            expert_bytes=experts * (_FP4_BYTES if dims.expert_dtype == "fp4" else 1),
            vocabulary_bytes=2 * dims.vocab_size * hidden / ways,
            chosen_share=min(dims.num_experts_per_tok / dims.n_routed_experts, 1),
            token_parameters=fp8 + bfloat16 + layers * expert * dims.num_experts_per_tok / ways,
        )

    def held_bytes(self, drafting: bool) -> int:
        """The model that drafts is one more layer."""
        body = (self.dense_bytes + self.expert_bytes) * (1 + drafting / self.layers)
        return int(body + 2 * self.vocabulary_bytes)

    def layer_reads_bytes(self, node_tokens: int) -> float:
        """What the layers read in a step: all but the experts that none of the node's tokens chooses."""
        return self.dense_bytes + self.expert_bytes * (1 - (1 - self.chosen_share) ** node_tokens)
