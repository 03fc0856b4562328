"""vLLM has no MTP model for the CPU. This one is a window of attention, run by vLLM's own speculator."""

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
