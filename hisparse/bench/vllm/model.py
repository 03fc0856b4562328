"""The benchmark's own models: one data-parallel rank of a preset, as a config that vLLM reads."""

from typing import Any

from hisparse.errors import ConfigError
from hisparse.layout.config import V4, V41, load_config
from hisparse.layout.source import preset_names

FLASH = "deepseek-v4-flash"
_WEIGHTS_SHARE = 0.52  # Of the card.
_RANK = {
    "n_routed_experts": 32,
    "n_shared_experts": 1,
    "num_nextn_predict_layers": 1,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "tie_word_embeddings": False,
}
_V32_FAMILY = {
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.5,
}
_GLM = _V32_FAMILY | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
    "rope_parameters": {"rope_theta": 8_000_000, "rope_type": "default"},
    "vocab_size": 154880,
}
# What the weights need and a preset leaves out.
MODELS: dict[str, dict[str, Any]] = {
    FLASH: {
        "architectures": ["DeepseekV4ForCausalLM"],
        "expert_dtype": "fp8",
        "num_key_value_heads": 1,
        "scoring_func": "sqrtsoftplus",
        "swiglu_limit": 10.0,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
    },
    "deepseek-v3.2": _V32_FAMILY
    | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "index_n_heads": 64,
        "rope_theta": 10000,
        "vocab_size": 129280,
    },
    "glm-5": _GLM,
    "glm-5.1": _GLM,
    "glm-5.2": _GLM,
}


def preset_of(model: str | None) -> str | None:
    """None for a user's own model."""
    if model in preset_names() and model not in MODELS:
        raise ConfigError(f"the benchmark has no weights for {model}: its presets are {', '.join(MODELS)}")
    return (model or FLASH) if model in (None, *MODELS) else None


def is_of_v32_family(model: str | None) -> bool:
    return load_config(model or FLASH).values["model_type"] not in (V4, V41)


def rank_config(preset: str = FLASH) -> dict[str, Any]:
    """Its experts are FP8, whose kernels every build of vLLM has for Hopper. V4's are published as MXFP4."""
    values = {key: value for key, value in load_config(preset).values.items() if key != "hisparse_preset"}
    return values | _RANK | MODELS[preset]


def last_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """V4-Flash's `config`, cut down. Its first two layers have no history, and the others take turns."""
    if layers > config["num_hidden_layers"]:
        raise ConfigError(f"--layers is {layers}, but V4-Flash has {config['num_hidden_layers']}")
    return config | {"num_hidden_layers": layers, "compress_ratios": config["compress_ratios"][-layers:]}


def layers_that_fit(preset: str, card_bytes: int) -> int:
    """Of V3.2's family: so many that the weights take about as much of an H100 as V4-Flash's do."""
    c = rank_config(preset)
    width, heads, latent, rope = (
        c["hidden_size"],
        c["num_attention_heads"],
        c["kv_lora_rank"],
        c["qk_rope_head_dim"],
    )
    attention = (
        width * (c["q_lora_rank"] + latent + rope)
        + heads * c["q_lora_rank"] * (c["qk_nope_head_dim"] + rope)
        + heads * 3 * latent * (c["qk_nope_head_dim"] + c["v_head_dim"])  # Also in bfloat16, for decodes.
        + heads * c["v_head_dim"] * width
    )
    dense = 3 * width * c["intermediate_size"]
    experts = 3 * width * c["moe_intermediate_size"] * (c["n_routed_experts"] + c["n_shared_experts"])
    left = (
        card_bytes * _WEIGHTS_SHARE
        - 4 * c["vocab_size"] * width
        + c["first_k_dense_replace"] * (experts - dense)
    )
    return min(max(int(left // (attention + experts)), 1), c["num_hidden_layers"])
