"""The benchmark's default model: one data-parallel rank of V4-Flash, as a config that vLLM reads."""

from typing import Any

from hisparse.layout.config import load_config


def rank_config() -> dict[str, Any]:
    """Its experts are FP8, whose kernels every build of vLLM has for Hopper. The published ones are MXFP4."""
    quantisation = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
    }
    preset = {
        key: value
        for key, value in load_config("deepseek-v4-flash").values.items()
        if key != "hisparse_preset"
    }
    return preset | {
        "architectures": ["DeepseekV4ForCausalLM"],
        "n_routed_experts": 32,
        "n_shared_experts": 1,
        "num_nextn_predict_layers": 1,
        "expert_dtype": "fp8",
        "quantization_config": quantisation | {"weight_block_size": [128, 128]},
        "torch_dtype": "bfloat16",
        "num_key_value_heads": 1,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "norm_topk_prob": True,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "swiglu_limit": 10.0,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "tie_word_embeddings": False,
    }
