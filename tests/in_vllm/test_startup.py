"""What vLLM reports and refuses as it starts."""

import contextlib
import itertools
import json
import logging
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.platforms.interface import DeviceCapability
from vllm.v1.request import Request
from vllm.v1.worker import utils

from hisparse import ConfigError, load_layout
from hisparse.memory import pinned
from hisparse_vllm import checks
from hisparse_vllm import scheduler as scheduler_side
from tests.in_vllm.engines import ENGINE, ON_GPU, cpu_only, offload, running
from tests.oracle import read_config

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
BOTH = {"kv_connector": "MultiConnector", "kv_role": "kv_both"} | {
    "kv_connector_extra_config": {"connectors": [offload(), NIXL]}
}


def admit_until_full(scheduler, tokens):
    """How many requests vLLM gives blocks to, as it would for their last step."""
    for count in itertools.count():
        request = Request(str(count), [5] * tokens, SamplingParams(), None)
        if not scheduler.kv_cache_manager.allocate_slots(request, 2, num_external_computed_tokens=tokens - 2):
            return count


@cpu_only
def test_v4_flash_keeps_its_groups_and_has_over_three_times_the_room(
    once, model, tmp_path, monkeypatch, caplog_vllm
):
    """V4-Flash's layers and rows in a narrow model, at vllm serve's step size. The pool is never touched."""
    ratios = [layer.ratio for layer in load_layout("deepseek-v4-flash").layers]
    config = read_config(once("model", None)) | {"num_hidden_layers": 43, "compress_ratios": ratios}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 17}))
    monkeypatch.setattr(
        utils, "_allocate_kv_cache_buffer", lambda size, _: torch.empty(size, dtype=torch.int8)
    )
    options = {"max_model_len": 1 << 17, "kv_cache_memory_bytes": 6250 << 20, "load_format": "dummy"}
    options |= {"max_num_seqs": 128, "max_num_batched_tokens": 8192}

    def describe(worker):
        """vLLM builds metadata, and FlashMLA plans, once for each attention group."""
        runner = worker.model_runner
        shared = getattr(runner.model.model.layers[2].attn, "shared", None)
        memory = runner.kv_cache_config.kv_cache_tensors[0].size + (shared.rows.fixed_bytes if shared else 0)
        return (
            memory,
            [*map(len, runner.attn_groups)],
            sum(table.nbytes for table in runner.block_tables.input_block_tables),
        )

    found = []
    # Only a pool's numbers are needed, so the host pool maps no memory.
    monkeypatch.setattr(pinned, "require_memory", lambda *arguments: None)
    for connector in (None, offload(host_pool_gib=17, hot_rows=None, offload="auto")):
        with running(str(tmp_path), kv_transfer_config=connector, **options) as llm:
            scheduler = llm.llm_engine.engine_core.engine_core.scheduler
            found.append((*llm.collective_rpc(describe)[0], admit_until_full(scheduler, 1 << 17)))
    (stock_memory, stock_groups, stock_tables, stock), (memory, groups, tables, ours) = found
    assert memory <= stock_memory + (1 << 20) and (sorted(groups), tables) == (
        sorted(stock_groups),
        stock_tables,
    )
    assert ours >= 3.4 * stock
    logged = re.search(
        r"hisparse: (\d+) requests of 131,072 tokens .* against (\d+) without", caplog_vllm.text
    )
    assert [int(logged[1]), int(logged[2])] == [pytest.approx(ours, rel=0.05), pytest.approx(stock, abs=1)]


@pytest.fixture
def caplog_vllm(caplog, monkeypatch):
    monkeypatch.setattr(scheduler_side, "_log", logging.getLogger("captured"))
    caplog.set_level(logging.INFO, "captured")
    return caplog


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_transfer_config": offload(hot_row=1024)}, "unknown field `hot_row`"),
        ({"kv_transfer_config": offload(host_pool_gib=0.0001)}, "one request of 3,584 tokens needs"),
        ({"kv_transfer_config": offload(offload="never")}, "Invalid enum value 'never' - at `offload`"),
        ({"kv_transfer_config": offload(verify_rows=2)}, "<= 1.0 - at `verify_rows`"),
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
@cpu_only
def test_a_config_that_is_not_known_to_be_right_is_refused(model, options, cause):
    options = ENGINE | {"kv_transfer_config": offload()} | options
    if "draft_model" in cause:
        options["speculative_config"]["model"] = model
    options["kv_transfer_config"] = KVTransferConfig(**options["kv_transfer_config"])
    with pytest.raises(Exception, match=cause):
        EngineArgs(model, **options).create_engine_config()


@pytest.mark.parametrize(
    ("capability", "refused"), [((8, 9), True), ((9, 0), False), ((10, 0), False), ((12, 0), True)]
)
def test_a_gpu_without_flashmla_is_refused_with_no_advice_to_choose_it(
    model, monkeypatch, capability, refused
):
    options = ENGINE | {"kv_transfer_config": KVTransferConfig(**offload()), "compilation_config": {}}
    config = EngineArgs(model, **options).create_engine_config()
    gpu = SimpleNamespace(
        is_cuda=lambda: True, get_device_capability=lambda: DeviceCapability(*capability), device_name="cuda"
    )
    monkeypatch.setattr(checks, "current_platform", gpu)
    cause = rf"capability {capability[0]}\.{capability[1]}: it needs FlashMLA, which vLLM has only for 9"
    with pytest.raises(ConfigError, match=cause) if refused else contextlib.nullcontext():
        checks.check(config)


def test_the_vision_model_is_refused_by_name(model):
    """vLLM itself refuses it on a CPU, so there our check is called directly."""
    options = ENGINE | {"kv_transfer_config": KVTransferConfig(**offload()), "compilation_config": {}}
    with pytest.raises(Exception, match="DeepSeek-V4-Vision, which this model is"):
        if ON_GPU:
            EngineArgs(model, **options, hf_overrides={"vision_n_layers": 2}).create_engine_config()
        else:
            config = EngineArgs(model, **options).create_engine_config()
            MODELS_CONFIG_MAP["DeepseekV4ForConditionalGeneration"].verify_and_update_config(config)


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
