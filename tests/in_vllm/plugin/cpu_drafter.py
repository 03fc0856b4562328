"""vLLM has no draft model of V4 for the CPU. These are a window of attention, under its own speculators."""

from types import SimpleNamespace

import torch
from torch import nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.models.deepseek_v4.cpu.cpu_sparse import DeepseekV4CPUAttention


class Drafter(nn.Module):
    has_own_embed_tokens, has_own_lm_head = True, False

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.model = nn.Module()
        self.model.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.attn = DeepseekV4CPUAttention(vllm_config, f"model.layers.{config.num_hidden_layers}.attn")
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids):
        return self.model.embed_tokens(input_ids)

    def forward(self, input_ids, positions, hidden_states, **unused):
        streams = hidden_states.unflatten(1, (self.config.hc_mult, -1))
        return self.attn(positions, self.embed_input_ids(input_ids) + streams[:, 0]).repeat(
            1, len(streams[0])
        )

    def compute_logits(self, hidden_states, **unused):
        return self.logits_processor(self.lm_head, hidden_states[:, : self.config.hidden_size])

    def load_weights(self, weights):
        generator = torch.Generator().manual_seed(0)
        for name, weight in self.named_parameters():
            noise = torch.randn(weight.shape, generator=generator) * weight.shape[-1] ** -0.5
            weight.data.copy_(noise.fill_(1) if "norm" in name else noise)
        return {name for name, _ in self.named_parameters()}


class BlockDrafter(Drafter):
    """For DSpark, which writes the window from the model's own states, and drafts a block at once."""

    draft_id_to_target_id = None

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config)
        self.model.confidence_head = None

    def combine_hidden_states(self, states):
        return states[:, -self.config.hidden_size :]

    def precompute_and_store_context_kv(self, states, positions, slots=None):
        if slots is not None:
            window = self.attn.swa_cache_layer
            batch = SimpleNamespace(slot_mapping=slots[0], block_size=window.block_size)
            kv = self.attn._split_qkv_and_norm(self.attn.fused_wqa_wkv(states)[0])[2]
            q = kv.new_zeros(len(kv), self.attn.n_local_heads, self.attn.head_dim)
            self.attn._fused_qnorm_rope_kv_insert(q, kv, positions, {window.prefix: batch})

    def get_draft_kv_cache_layer_names(self):
        return [self.attn.swa_cache_layer.prefix]

    def forward(self, input_ids, positions, **unused):
        return self.attn(positions, self.embed_input_ids(input_ids))

    def sample_sequential(self, speculator, requests, states):
        drafts = speculator.draft_tokens[:requests]
        logits = self.compute_logits(states[speculator.sample_indices[: drafts.numel()]])
        drafts.copy_(logits.argmax(1).view_as(drafts))
        return True
