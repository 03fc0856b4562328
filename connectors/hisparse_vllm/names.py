"""What vLLM knows the connector and its models by."""

CONNECTOR = "HisparseOffloadConnector"
V4 = "DeepseekV4ForCausalLM"
_V32_CLASS = "hisparse_vllm.v32_model:OffloadedDeepseekV32"
MODEL_CLASSES = {
    V4: "hisparse_vllm.model:OffloadedDeepseekV4",
    "DeepseekV32ForCausalLM": _V32_CLASS,
    "GlmMoeDsaForCausalLM": _V32_CLASS,
}
V4_BACKENDS = ("FLASHMLA_SPARSE", "FLASHMLA_SPARSE_DSV4")
V32_BACKENDS = ("FLASHMLA_SPARSE", "FLASH_ATTN_MLA_SPARSE")
