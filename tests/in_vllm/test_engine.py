"""One offloaded engine against stock vLLM: tokens and log-probabilities must have the same bits."""

import pytest
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole

from hisparse import ConfigError
from hisparse_vllm.connector import HisparseOffloadConnector
from tests.in_vllm.engines import (
    ASYNC,
    FAR,
    HOST_PAGE_GIB,
    PROMPTS,
    assert_stock,
    counters,
    generate,
    offload,
    reply,
    running,
    sampling,
)
from tests.vllm_driver import WITHOUT_FETCH


class Stepped:
    """Drives an engine a step at a time."""

    def __init__(self, llm):
        self.llm, self.engine = llm, llm.llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.history = self.scheduler.kv_cache_manager.coordinator.single_type_managers[0]
        self.hook = llm.apply_model(lambda model: model.model.layers[1].attn.hook)[0]
        self.outputs, self.preempted = {}, set()

    def add(self, *names):
        for name in names:
            self.outputs.pop(name, None)
            self.engine.add_request(name, {"prompt_token_ids": PROMPTS[name]}, sampling(name))

    def step(self):
        self.outputs |= {output.request_id: output for output in self.engine.step()}
        requests = self.scheduler.requests.values()
        self.preempted |= {r.request_id.split("-")[0] for r in requests if r.num_preemptions}

    def until_decoding(self, *names):
        while not self.outputs.keys() >= set(names):
            self.step()

    def finish(self):
        while self.engine.has_unfinished_requests():
            self.step()
        self.step()
        blocks = self.history.block_pool
        assert blocks.get_num_free_blocks() == blocks.num_gpu_blocks - 1
        assert self.history.available_host_pages == self.history.plan.host_pages
        return {name: reply(output) for name, output in self.outputs.items() if output.finished}

    def evictions(self):
        """At least: each time a request starts, 513 misses in each of two layers may take free slots."""
        return counters(self.llm)[0][1] - self._misses - 2 * 513 * (len(self.outputs) + len(self.preempted))

    def __enter__(self):
        self._misses = counters(self.llm)[0][1]
        return self

    def __exit__(self, *error):
        self.engine.abort_request(list(PROMPTS))


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model, stock):
        with running(model, kv_transfer_config=offload(), max_num_batched_tokens=701, **ASYNC) as llm:
            assert llm.llm_engine.vllm_config.max_concurrent_batches == 2
            yield llm

    @pytest.fixture
    def run(self, llm):
        with Stepped(llm) as run:
            yield run

    def test_chunked_prefill_beside_decodes_and_a_prefix_shared_as_it_is_written(self, run, stock):
        run.llm.reset_prefix_cache()
        run.add("tiny", "short", "long", "branch")
        assert_stock(found := run.finish(), stock)
        assert len(found) == 4 and run.outputs["branch"].num_cached_tokens == 2816
        assert run.evictions() > 2000

    def test_a_prefix_of_a_finished_request(self, run, stock):
        generate(run.llm, "long")
        run.add("edge", "branch", "other")
        assert_stock(found := run.finish(), stock)
        assert len(found) == 3 and run.outputs["edge"].num_cached_tokens == 2816
        assert run.evictions() > 2000

    def test_preemption_by_a_full_gpu_pool(self, run, stock):
        run.add("long", "edge")
        run.until_decoding("long", "edge")
        run.step()
        blocks = run.history.block_pool
        taken = blocks.get_new_blocks(blocks.get_num_free_blocks())
        while not run.preempted:
            run.step()
        blocks.free_blocks(taken)
        assert_stock(found := run.finish(), stock)
        assert len(found) == 2 and run.evictions() > 2000

    def test_aborts_in_prefill_and_in_decode_free_everything(self, run, stock):
        run.add("long", "edge")
        run.until_decoding("long", "edge")
        run.engine.add_request("other", {"prompt_token_ids": PROMPTS["other"][::-1]}, sampling("other"))
        run.step()
        run.engine.abort_request(["edge", "other"])
        run.add("branch")
        assert_stock(found := run.finish(), stock)
        assert found.keys() == {"long", "branch"} and run.evictions() > 2000

    def test_the_dummy_batches_of_a_warm_up_disturb_nothing(self, run, stock):
        def warm_up(worker):
            worker.model_runner._dummy_run(64)
            worker.model_runner._dummy_run(4, uniform_decode=True)

        run.add("short")
        run.until_decoding("short")
        run.llm.collective_rpc(warm_up)
        assert run.finish() == {"short": stock["short"]}

    def test_without_the_fetch_the_replies_differ(self, run, stock, monkeypatch):
        monkeypatch.setattr(run.hook, "_kernels", WITHOUT_FETCH)
        found = generate(run.llm, "tiny")["tiny"]
        assert found[0] == stock["tiny"][0] and found != stock["tiny"]


def test_a_full_host_pool_makes_requests_wait_preempts_them_and_forgets_prefixes(model, stock):
    config = offload(host_pool_gib=17 * HOST_PAGE_GIB)
    with running(model, kv_transfer_config=config) as llm, Stepped(llm) as run:
        run.add("long", "other", "short", "tiny")  # 12, 4, 1 and 1 pages, and each but the last will grow.
        run.until_decoding("long", "other", "short")
        assert "tiny" not in run.outputs
        assert_stock(found := run.finish(), stock)
        assert len(found) == 4 and run.preempted
        run.engine.add_request(
            "filler", {"prompt_token_ids": PROMPTS["long"][:-1800:-1]}, SamplingParams(max_tokens=1)
        )
        run.until_decoding("filler")
        del run.outputs["filler"]
        run.add("branch")
        assert_stock(run.finish(), stock)
        assert run.outputs["branch"].num_cached_tokens < 2816


def test_ngram_speculation(model, stock):
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    config = offload(hot_rows=3 * 513)
    with running(
        model, kv_transfer_config=config, speculative_config=drafts, **ASYNC, **FAR, disable_log_stats=False
    ) as llm:
        assert_stock(generate(llm, "far"), stock)
        assert counters(llm)[0][1] - 2 * 3 * 513 > 2000  # Misses beyond the free slots of two layers.
        assert_stock(generate(llm, "long", "echo", "short"), stock)
        values = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
        drafted, accepted = (values[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
        assert 0 < accepted < drafted - 20


def test_an_engine_that_does_not_ask_is_stock(model, stock):
    with running(model) as llm:
        assert_stock(generate(llm, "short"), stock)
        # So it is when the model is another, or VLLM_PLUGINS leaves ours out. The connector must not go on.
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        scheduler.vllm_config.kv_transfer_config = KVTransferConfig(**offload())
        with pytest.raises(ConfigError, match="needs its plugin"):
            HisparseOffloadConnector(
                scheduler.vllm_config, KVConnectorRole.SCHEDULER, scheduler.kv_cache_config
            )
        scheduler.vllm_config.kv_transfer_config = None
        assert llm.apply_model(lambda model: type(model.model.layers[1].attn).__name__) == [
            "DeepseekV4CPUAttention"
        ]
