"""A small V4, prompts for it, and ways to run them in vLLM."""

import contextlib
import copy
import gc
import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest

from hisparse.bench.vllm.model import rank_config
from tests.support import random_tokens, write_model

ON_GPU = torch.cuda.is_available()
cpu_only = pytest.mark.skipif(
    ON_GPU, reason="needs kernels whose bits do not depend on the batch, or many ranks"
)

DSPARK = {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 1,
    "dspark_target_layer_ids": [1, 2, 3],
    "dspark_markov_rank": 256,
}
# The CPU kernels fix top-k, the expert counts and the row sizes.
MODEL = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "index_n_heads": 4,
    "index_topk": 512,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 64,
    "max_position_embeddings": 8192,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 512},
    "rms_norm_eps": 1e-6,
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "expert_dtype": "bf16",
    "num_nextn_predict_layers": 1,
}
ENGINE = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "kv_cache_dtype": "fp8",
    "max_model_len": 3584,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.05,
    "worker_extension_cls": "tests.in_vllm.engines.Probe",
    "kernel_config": {"enable_jit_warmup": False},
}
FAR = {"max_model_len": 8192}
ASYNC = {"additional_config": {"async_scheduling": True}}
HOST_PAGES = 64
GRAPHS = [1, 2, 3, 4, 8, 12, 72, 104, 264]
if ON_GPU:  # FlashMLA and DeepGEMM need V4's real sizes.
    ENGINE |= {
        "load_format": "dummy",
        "enforce_eager": False,
        "max_num_seqs": 112,
        "kv_cache_memory_bytes": 1 << 30,
        "gpu_memory_utilization": 0.02,
        "compilation_config": {"cudagraph_capture_sizes": GRAPHS},
    }
    ASYNC, HOST_PAGES = {}, 256  # There it is the default.
HOST_PAGE_GIB = 2 * 64 * 592 / 2**30
NEW_TOKENS = 10

# Beyond 2,048 tokens a step selects among the rows. Replies cross page, group and ratio-128 edges.
_SHARED = random_tokens(2816)
PROMPTS = {
    "long": _SHARED + random_tokens(251, 1),
    "branch": _SHARED + random_tokens(252, 2),
    "edge": _SHARED + random_tokens(255, 3),
    "echo": _SHARED + [5, 5, 6, 5, 6, 6] * 42,
    "far": _SHARED + random_tokens(5300, 7),  # Outgrows a buffer for 3 queries.
    "other": random_tokens(1021, 4),
    "short": random_tokens(250, 5),
    "tiny": random_tokens(2, 6),
    # Its last token is a chunk of its own, as it is for a decode server.
    "whole": _SHARED + random_tokens(257, 8),
}
CROWD = {f"crowd{number}": _SHARED + random_tokens(3 + number % 5, 10 + number) for number in range(100)}


def write(folder):
    write_model(folder, **MODEL, **DSPARK)
    if ON_GPU:
        small = {
            "num_hidden_layers": 4,
            "compress_ratios": [0, 4, 128, 4],
            "vocab_size": 512,
            "moe_intermediate_size": 256,
        }
        (folder / "config.json").write_text(
            json.dumps(rank_config() | small | DSPARK | {"max_position_embeddings": 1 << 14})
        )


def write_adapter(folder, model):
    """Of the first layer's output, on which all later rows depend."""
    config, seeded = json.loads(Path(model, "config.json").read_text()), torch.Generator().manual_seed(0)
    shapes = {"A": (8, config["o_groups"] * config["o_lora_rank"]), "B": (config["hidden_size"], 8)}
    weights = {
        f"base_model.model.layers.0.attn.wo_b.lora_{name}.weight": torch.randn(shape, generator=seeded) / 30
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["wo_b"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return LoRARequest("adapter", 1, str(folder))


def offload(role="kv_both", **settings):
    """Every row spilled, and the smallest hot buffers, so that every step evicts."""
    extra = {"host_pool_gib": HOST_PAGES * HOST_PAGE_GIB, "hot_rows": 513, "offload": "always"} | settings
    return {"kv_connector": "HisparseOffloadConnector", "kv_role": role, "kv_connector_extra_config": extra}


def drafting(method, tokens):
    """Drafts are accepted by a seeded chance. So a reply holds some, and depends on the draft's cache too."""
    rates = [0.7**count for count in range(1, tokens + 1)]
    chance = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
    return {"speculative_config": {"method": method, "num_speculative_tokens": tokens} | chance}


@contextlib.contextmanager
def running(model, **options):
    llm = LLM(model, **copy.deepcopy(ENGINE | options))
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        gc.unfreeze()
        cleanup_dist_env_and_memory()


def sampling(name, tokens=NEW_TOKENS):
    """A reply of only two tokens makes drafts right about half the time."""
    options = {"max_tokens": tokens, "logprobs": 0, "ignore_eos": True, "detokenize": False, "seed": 0}
    return SamplingParams(temperature=0, allowed_token_ids=[5, 6] if name == "echo" else None, **options)


def reply(output):
    """Each token, with its log-probability."""
    (only,) = output.outputs
    return [[token, found[token].logprob] for token, found in zip(only.token_ids, only.logprobs, strict=True)]


def generate(llm, *names):
    prompts = [{"prompt_token_ids": PROMPTS[name]} for name in names]
    outputs = llm.generate(prompts, [*map(sampling, names)], use_tqdm=False)
    return dict(zip(names, map(reply, outputs), strict=True))


def counters(llm):
    """The hits and misses of each rank."""
    return llm.llm_engine.collective_rpc("read_counters")


class Probe:
    """Added to vLLM's workers."""

    def read_counters(self):
        return self.model_runner.model.model.layers[1].attn.shared.rows.hot.counters.sum((0, 1))[1:].tolist()

    def describe(self):
        pools = {
            line.split()[4]
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "hisparse-host" in line
        }
        return type(self.model_runner.model).__name__, "hisparse_vllm.attention" in sys.modules, sorted(pools)
