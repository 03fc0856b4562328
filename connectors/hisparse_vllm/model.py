"""The platform's DeepSeek-V4, with its ratio-4 layers offloaded."""

from vllm.config import VllmConfig
from vllm.models.deepseek_v4 import DeepseekV4ForCausalLM

from hisparse_vllm.assembly import Grouping, assemble
from hisparse_vllm.attention import attach, mixin_for
from hisparse_vllm.groups import bind_in_parts
from hisparse_vllm.node import rank_of
from hisparse_vllm.plan import stages_of
from hisparse_vllm.startup import is_asked_for


class OffloadedDeepseekV4(Grouping, DeepseekV4ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if not is_asked_for(vllm_config):
            return
        stages = stages_of(vllm_config)
        layers = {index: self.model.layers[index].attn for index in stages[rank_of(vllm_config).stage]}
        mixin_for(next(iter(layers.values())))
        shared = assemble(vllm_config)
        attach(layers, shared)
        bind_in_parts(layers, shared.rows.geometry.layout, len(stages))
