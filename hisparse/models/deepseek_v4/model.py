"""The whole model: embeddings, blocks on a residual of several streams, and the head."""

from typing import NamedTuple

from torch import Tensor

from hisparse.cache.manager import KVManager
from hisparse.cache.step import Step
from hisparse.kernels.attention.rope import Norm
from hisparse.kernels.backend import Kernels
from hisparse.kernels.body.streams import Mixer, as_terms
from hisparse.layout.builder import build_layout
from hisparse.layout.config import ModelConfig
from hisparse.models.deepseek_v4.attention import Attention
from hisparse.models.deepseek_v4.config import AttentionConfig, BodyConfig
from hisparse.models.deepseek_v4.moe import MoE
from hisparse.models.deepseek_v4.moe_backends import BackendName
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.models.deepseek_v4.weights import Weights, project_float32
from hisparse.progress import Track, silent


class Block(NamedTuple):
    attention_mixer: Mixer
    attention: Attention
    moe_mixer: Mixer
    moe: MoE


class Model:
    """Holds weights and RoPE tables for `max_tokens` positions. The caller brings the cache."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        max_tokens: int,
        moe_backend: BackendName = "auto",
        track: Track = silent,
    ) -> None:
        attention, layers = AttentionConfig.of(config), build_layout(config).layers
        body = self.config = BodyConfig.of(config)
        rope = RopeTables.build(attention, max_tokens, weights.device)

        def mixer(name: str, norm: str, writes: bool = True) -> Mixer:
            size = body.hc_mult * (body.hc_mult + 2 if writes else 1)
            return Mixer(
                as_terms(weights.tensor(f"{name}_fn", size, body.hc_mult * body.hidden_size)),
                weights.tensor(f"{name}_base", size),
                weights.tensor(f"{name}_scale", 3 if writes else 1),
                body.hc_eps,
                body.hc_sinkhorn_iters,
                Norm(attention.rms_norm_eps, weights.tensor(f"{norm}.weight", body.hidden_size)),
            )

        self._embedding = self._head = weights.dense("embed", body.vocab_size, body.hidden_size)
        if not body.tie_word_embeddings:
            self._head = weights.dense("head", body.vocab_size, body.hidden_size)
        self._head_mixer = mixer("hc_head", "norm", writes=False)
        self.blocks = [
            Block(
                mixer(f"layers.{index}.hc_attn", f"layers.{index}.attn_norm"),
                Attention(attention, layers[index], weights, rope),
                mixer(f"layers.{index}.hc_ffn", f"layers.{index}.ffn_norm"),
                MoE(body, index, weights, moe_backend),
            )
            for index in track(range(len(layers)), "Loading layers")
        ]
        self.moe_variants = {block.moe.variant for block in self.blocks}

    def streams(self, token_ids: Tensor, step: Step, cache: KVManager) -> Tensor:
        """The residual after the last block, [tokens, streams, hidden]."""
        streams = self._embedding[token_ids][:, None].expand(-1, self.config.hc_mult, -1).contiguous()
        for attention_mixer, attention, moe_mixer, moe in self.blocks:
            layer = cache.layer(attention.index)
            kernels = layer.kernels
            x, mixing = kernels.read_streams(streams, attention_mixer)
            streams = kernels.write_streams(streams, attention(x, step, layer), mixing)
            x, mixing = kernels.read_streams(streams, moe_mixer)
            streams = kernels.write_streams(streams, moe(x, token_ids, step, kernels), mixing)
        return streams

    def logits(self, streams: Tensor, kernels: Kernels) -> Tensor:
        """float32 [tokens, vocabulary]."""
        return project_float32(kernels.read_streams(streams, self._head_mixer)[0], self._head)

    def next_logits(self, token_ids: Tensor, step: Step, cache: KVManager) -> Tensor:
        """The logits after each request's last token, [requests, vocabulary]."""
        last = (step.segments.first_token + step.segments.tokens - 1).clamp_min(0)
        return self.logits(self.streams(token_ids, step, cache)[last], cache.kernels)
