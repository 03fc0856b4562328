"""What vLLM knows the connector and its models by."""

from typing import NamedTuple

CONNECTOR = "HisparseOffloadConnector"


class Family(NamedTuple):
    model_class: str
    backends: tuple[str, ...]
    block_tokens: int


V4 = Family("hisparse_vllm.model:OffloadedDeepseekV4", ("FLASHMLA_SPARSE", "FLASHMLA_SPARSE_DSV4"), 256)
V41 = Family("hisparse_vllm.v41_model:OffloadedDeepseekV41", (*V4.backends, "FLASHMLA_SPARSE_DSV41"), 64)
V32 = Family("hisparse_vllm.v32_model:OffloadedDeepseekV32", ("FLASHMLA_SPARSE", "FLASH_ATTN_MLA_SPARSE"), 64)
FAMILIES = {  # By architecture.
    "DeepseekV4ForCausalLM": V4,
    "DeepseekV41ForCausalLM": V41,
    "DeepseekV32ForCausalLM": V32,
    "GlmMoeDsaForCausalLM": V32,
}
