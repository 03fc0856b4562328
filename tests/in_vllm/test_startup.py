"""What vLLM reports as it starts."""

import itertools
import json
import logging
import re

import pytest
import torch
from vllm import SamplingParams
from vllm.v1.request import Request
from vllm.v1.worker import utils

from hisparse import load_layout
from hisparse.memory import pinned
from hisparse_vllm import checks
from hisparse_vllm import scheduler as scheduler_side
from tests.in_vllm.engines import cpu_only, offload, running
from tests.oracle import read_config


def admit_until_full(scheduler, tokens):
    """How many requests vLLM gives blocks to, as it would for their last step."""
    for count in itertools.count():
        request = Request(str(count), [5] * tokens, SamplingParams(), None)
        if not scheduler.kv_cache_manager.allocate_slots(request, 2, num_external_computed_tokens=tokens - 2):
            return count


@pytest.mark.long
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
    for module in (pinned, checks):
        monkeypatch.setattr(module, "require_memory", lambda *arguments: None)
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
