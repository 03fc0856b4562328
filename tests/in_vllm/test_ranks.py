"""Two ranks of one engine. Split by tensor they round differently, so that oracle has two as well."""

import json
import subprocess
import sys
from unittest import mock

import pytest

from tests.in_vllm.engines import counters, cpu_only, generate, offload, running
from tests.ports import free_port

TWO_RANKS = {"tensor_parallel_size": 2}


def resume(llm, *names):
    """The last reply after the GPU has forgotten every prefix, and the resumes in the background."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    pool, history = scheduler.kv_cache_manager.block_pool, scheduler.connector._history
    pool.free_blocks(pool.get_new_blocks(pool.get_num_free_blocks()))
    history.conversations.background_bytes, before = 0, history.conversations.resumes
    with mock.patch.object(
        scheduler, "_update_waiting_for_remote_kv", wraps=scheduler._update_waiting_for_remote_kv
    ) as parked:
        replies = generate(llm, *names)
    assert history.conversations.resumes == before + 1
    return replies[names[-1]], parked.call_count


@pytest.mark.long
@cpu_only
def test_two_ranks_share_one_host_pool_and_agree(model):
    with running(model, **TWO_RANKS) as llm:
        stock, resumed = generate(llm, "long", "edge"), generate(llm, "branch")
        # Installed but not asked for, the plugin leaves vLLM's own class in place and loads nothing.
        assert llm.collective_rpc("describe") == [("DeepseekV4ForCausalLM", False, [])] * 2
    with running(model, kv_transfer_config=offload(remember=True), **TWO_RANKS) as llm:
        assert generate(llm, "long", "edge") == stock
        first, second = llm.collective_rpc("describe")
        assert first == second and len(first[2]) == 1
        first, second = counters(llm)
        assert sum(first) == sum(second) == 2 * 2 * 9 * 512 and first[1] > 2000 + 2 * 2 * 513
        assert resume(llm, "branch") == (resumed["branch"], 0)
        assert resume(llm, "tiny", "branch") == (resumed["branch"], 1)


@pytest.mark.long
@cpu_only
def test_two_ranks_under_torchrun_share_one_host_pool_and_agree(model, tmp_path):
    def launch(connector):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "tests.in_vllm.launched"]
        subprocess.run([*command, model, json.dumps(connector), tmp_path], check=True, timeout=900)
        return [json.loads((tmp_path / rank).read_text()) for rank in "01"]

    (stock, _), (first, second) = launch(None), launch(offload())
    assert first["replies"] == second["replies"] == stock["replies"]
    assert first["pools"] == second["pools"] and len(first["pools"]) == 1
    assert first["misses"] > 2000 + 3 * 2 * 513


@pytest.mark.long
@cpu_only
def test_pipeline_stages_resume_in_the_background(model, stock):
    with running(model, kv_transfer_config=offload(remember=True), pipeline_parallel_size=2) as llm:
        generate(llm, "long")
        assert resume(llm, "tiny", "branch") == (stock["branch"], 1)
