"""What vLLM reports and refuses as it starts."""

import json
import os
import subprocess
import sys

import pytest
import torch
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.v1.worker import utils

from hisparse import load_layout
from tests.in_vllm.engines import ENGINE, offload, running
from tests.oracle import read_config

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
BOTH = {"kv_connector": "MultiConnector", "kv_role": "kv_both"} | {
    "kv_connector_extra_config": {"connectors": [offload(), NIXL]}
}


def test_v4_flash_has_two_and_a_half_times_the_capacity(once, model, tmp_path, monkeypatch):
    """V4-Flash's layers and rows, in a narrow model. Nothing is run, so the pool is never touched."""
    ratios = [layer.ratio for layer in load_layout("deepseek-v4-flash").layers]
    config = read_config(once("model", None)) | {"num_hidden_layers": 43, "compress_ratios": ratios}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 18}))
    monkeypatch.setattr(
        utils, "_allocate_kv_cache_buffer", lambda size, _: torch.empty(size, dtype=torch.int8)
    )
    options = {"max_model_len": 1 << 18, "kv_cache_memory_bytes": 8 << 30, "load_format": "dummy"}
    in_flight = int(os.environ.get("HISPARSE_TOKENS_IN_FLIGHT", 512))
    options |= {"max_num_seqs": 32, "max_num_batched_tokens": in_flight}

    def sizes(worker):
        runner = worker.model_runner
        hook = getattr(runner.model.model.layers[2].attn, "hook", None)
        tables = 2 * sum(table.nbytes for table in runner.block_tables.input_block_tables)
        return runner.kv_cache_config.kv_cache_tensors[0].size + tables + (hook.fixed_bytes if hook else 0)

    tokens, memory = [], []
    for connector in (None, offload(host_pool_gib=1, hot_rows=None)):
        with running(str(tmp_path), kv_transfer_config=connector, **options) as llm:
            tokens.append(llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens)
            memory += llm.collective_rpc(sizes)
    print(f"stock: {tokens[0]:,} tokens in {memory[0]:,} bytes; offloaded: {tokens[1]:,} in {memory[1]:,}")
    assert memory[1] <= memory[0] and tokens[1] >= (2.5 if in_flight <= 512 else 1) * tokens[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_transfer_config": offload(hot_row=1024)}, "unknown field `hot_row`"),
        ({"kv_transfer_config": offload(host_pool_gib=0.0001)}, "one request of 3,584 tokens needs"),
        ({"kv_transfer_config": BOTH}, "second KV connector.* would not move the rows"),
        ({"kv_offloading_size": 1}, "kv-offloading-size.* would not move the rows"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"data_parallel_size": 2}, "data parallelism"),
        ({"prefill_context_parallel_size": 2}, "context parallelism"),
        ({"attention_backend": "FLASHINFER_MLA_SPARSE_DSV4"}, "back end FLASHINFER_MLA_SPARSE_DSV4"),
        ({"speculative_config": {"method": "draft_model", "num_speculative_tokens": 1}}, "by draft_model"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 8}}, "more than 7 speculative"),
        ({"compilation_config": {"cudagraph_mode": "FULL"}}, "cudagraph_mode FULL"),
        ({"disable_hybrid_kv_cache_manager": True}, "disable-hybrid"),
    ],
)
def test_a_config_that_is_not_known_to_be_right_is_refused(model, options, cause):
    options = ENGINE | {"kv_transfer_config": offload()} | options
    if "draft_model" in cause:
        options["speculative_config"]["model"] = model
    options["kv_transfer_config"] = KVTransferConfig(**options["kv_transfer_config"])
    with pytest.raises(Exception, match=cause):
        EngineArgs(model, **options).create_engine_config()


def test_another_vllm_is_left_alone_unless_it_asks():
    script = """
import sys, vllm
vllm.__version__ = "0.36.0"
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
import hisparse_vllm
hisparse_vllm.register()
print(sorted(name for name in sys.modules if name.startswith("hisparse")))
config = KVTransferConfig(kv_connector=hisparse_vllm.CONNECTOR, kv_role="kv_both")
KVConnectorFactory.get_connector_class(config)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert "['hisparse_vllm', 'hisparse_vllm.names']" in done.stdout
    assert "supports vLLM 0.35.0, not 0.36.0" in done.stderr
