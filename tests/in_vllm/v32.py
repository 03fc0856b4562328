"""Small models of V3.2's family, and engines for them."""

import contextlib
import functools
import json
import shutil
from pathlib import Path

import pytest

from hisparse.bench.vllm.model import rank_config
from tests.in_vllm.engines import ASYNC, ON_GPU
from tests.in_vllm.offloaded import OneEngine, offloaded
from tests.in_vllm.stock import Stock

SMALL = {"num_hidden_layers": 4, "first_k_dense_replace": 4, "intermediate_size": 256, "vocab_size": 512}
SMALL |= {"index_topk": 512, "max_position_embeddings": 1 << 14}
if not ON_GPU:
    SMALL |= {"hidden_size": 128, "q_lora_rank": 64, "index_n_heads": 1, "quantization_config": None}
    SMALL |= {"qk_nope_head_dim": 32, "v_head_dim": 32}
MANY_HEADS, FEW_HEADS = (64, 16) if ON_GPU else (4, 2)  # FlashMLA prefills them with different kernels.
GLM = {"indexer_types": ["full", "full", "shared", "shared"]}
PAIRS = {"indexer_types": ["full", "shared", "full", "shared"]}
KEYS = {"host_pool_gib": 0.1}
OPTIONS = {"max_num_batched_tokens": 701, "load_format": "dummy"} | ASYNC
if not ON_GPU:
    OPTIONS["block_size"] = 64  # CUDA vLLM's default for these models.


def write(folder, preset, **changes):
    config = rank_config(preset) | SMALL | {"num_attention_heads": MANY_HEADS} | changes
    config["num_key_value_heads"] = config["num_attention_heads"]
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
    return str(folder)


def write_for_servers(folder, v4):
    """GLM, with the tokenizer of the test model of V4."""
    shutil.copy(Path(v4) / "tokenizer.json", folder)
    return write(folder, "glm-5.2", **GLM)


@contextlib.contextmanager
def following(model, **options):
    with Stock(model, **options) as engine:
        yield engine.follow


def offloaded_v32(model, settings, **options):
    oracle = functools.partial(following, model)
    return offloaded(model, oracle, KEYS | settings, **OPTIONS | options)


class OneV32Engine(OneEngine):
    PRESET, MODEL = "glm-5.2", (*GLM.items(),)

    @pytest.fixture(scope="class")
    @classmethod
    def begin(cls, tmp_path_factory):
        model = write(tmp_path_factory.mktemp("model"), cls.PRESET, **dict(cls.MODEL))
        with offloaded_v32(model, dict(cls.SETTINGS), **dict(cls.OPTIONS)) as begin:
            yield begin
