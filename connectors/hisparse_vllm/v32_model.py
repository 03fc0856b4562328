"""CUDA vLLM's DeepSeek-V3.2 and GLM, with every layer offloaded."""

from vllm.config import VllmConfig
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM

from hisparse_vllm.assembly import Grouping, assemble
from hisparse_vllm.plan import layout_of
from hisparse_vllm.startup import is_asked_for
from hisparse_vllm.v32_attention import attach, check


class OffloadedDeepseekV32(Grouping, DeepseekV32ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if not is_asked_for(vllm_config):
            return
        layers = {index: layer.self_attn for index, layer in enumerate(self.model.layers)}
        for layer in layers.values():
            check(layer, layout_of(vllm_config).row_format.row_bytes)
        attach(layers, assemble(vllm_config))
