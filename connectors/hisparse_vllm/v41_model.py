"""CUDA vLLM's DeepSeek-V4.1, with its shared rows offloaded."""

from vllm.config import VllmConfig
from vllm.models.deepseek_v41 import DeepseekV41ForCausalLM

from hisparse_vllm.assembly import Grouping, assemble, charge
from hisparse_vllm.groups import bind_in_parts
from hisparse_vllm.startup import is_asked_for
from hisparse_vllm.v41_attention import attach


class OffloadedDeepseekV41(Grouping, DeepseekV41ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if not is_asked_for(vllm_config):
            return
        model, shared = self.language_model.model, assemble(vllm_config)
        layers = {index: layer.attn for index, layer in enumerate(model.layers)}
        attach(layers, shared, model.decoder_replay_layers, model.decoder_replay_start)
        charge(vllm_config, shared.rows.outbox.pages.nbytes)  # The layers keep a copy of it.
        bind_in_parts(layers, shared.rows.geometry.layout, stages=1)
