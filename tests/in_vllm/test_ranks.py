"""Tensor parallelism. Two ranks round differently from one, so the oracle has two as well."""

import pytest

from tests.in_vllm.engines import counters, cpu_only, generate, offload, running

TWO_RANKS = {"tensor_parallel_size": 2}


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
        cache = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager
        pool, conversations = cache.block_pool, cache.coordinator.single_type_managers[0].conversations
        pool.free_blocks(pool.get_new_blocks(pool.get_num_free_blocks()))  # The GPU forgets every prefix.
        before = conversations.resumes
        assert generate(llm, "branch") == resumed and conversations.resumes == before + 1
