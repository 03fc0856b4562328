"""An engine with the connector against stock vLLM: tokens and log-probabilities must have the same bits."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.models.deepseek_v4 import sparse_mla
from vllm.v1.core.sched.interface import PauseState

from hisparse import ConfigError
from hisparse.kernels.rows.backend import row_kernels_for
from hisparse.offload.guest import rows as guest
from hisparse_vllm.connector import HisparseOffloadConnector
from tests.in_vllm.engines import (
    ASYNC,
    CROWD,
    FAR,
    GRAPHS,
    HOST_PAGE_GIB,
    ON_GPU,
    PROMPTS,
    cpu_only,
    offload,
    running,
    write_adapter,
)
from tests.in_vllm.offloaded import Offloaded, OneEngine, offloaded
from tests.in_vllm.stepped import Stepped
from tests.in_vllm.stock import Stock
from tests.support import without_fetches


class EveryRowSpilled(OneEngine):
    def test_chunked_prefill_beside_decodes_and_prefixes_of_running_and_finished_requests(self, run):
        run.add("tiny", "short", "long", "branch")
        run.drain()
        run.add("edge", "other")
        run.assert_stock("tiny", "short", "long", "branch", "edge", "other")
        assert run.outputs["branch"].num_cached_tokens == run.outputs["edge"].num_cached_tokens == 2816
        assert any(min(counts) == 1 and max(counts) > 200 for counts in run.token_counts())
        assert run.evictions() > 2000
        in_graphs = ON_GPU and "enforce_eager" not in dict(self.OPTIONS)
        assert set(run.graphs) == ({"full", "piecewise"} if in_graphs else set())

    def test_preemption_by_a_full_gpu_pool(self, run):
        run.add("long", "edge")
        run.until_decoding("long", "edge")
        with ExitStack() as crowd:
            while not run.preempted:
                crowd.enter_context(run.crowded())
                run.step()
        run.assert_stock("long", "edge")
        assert run.evictions() > 2000

    def test_aborts_in_prefill_and_in_decode_free_everything(self, run):
        run.add("long", "edge")
        run.until_decoding("long", "edge")
        run.add_prompt("other", PROMPTS["other"][::-1], 10)
        run.step()
        run.abort("edge", "other")
        run.add("branch")
        run.assert_stock("long", "branch")
        assert run.evictions() > 2000

    def test_the_dummy_batches_of_a_warm_up_disturb_nothing(self, run):
        def warm_up(worker):
            worker.model_runner._dummy_run(64)
            worker.model_runner._dummy_run(4, uniform_decode=True)

        run.add("short")
        run.until_decoding("short")
        run.llm.collective_rpc(warm_up)
        run.assert_stock("short")

    def test_control_a_single_wrong_row_changes_the_reply(self, run):
        name = "long" if ON_GPU else "other"
        run.add(name)
        while not (run.history.ledger.requests and run.request(name).tokens > 256):
            run.step()
        with torch.inference_mode():
            run.reads()  # Waits for the first chunk.
            host, first = run.rows.layers[1].host, int(run.request(name).host_pages[0]) * 64
            host.pages[first + 40] = host.pages[first + 41].clone()
        assert run.finish()[name] != run.stock_replies()[name]

    @pytest.mark.gpu
    def test_a_steady_batch_that_vllm_pads_is_prepared_by_a_graph_unless_graphs_are_off(self, run):
        run.add("long")
        run.drain()
        run.add(*(names := [*CROWD][:5]))
        run.until_decoding(*names)
        run.step()
        with mock.patch.object(run.rows, "place", wraps=run.rows.place) as place:
            run.step()
        assert len(run.schedules[-1].tokens) == 5 not in GRAPHS
        assert place.called == ("enforce_eager" in dict(self.OPTIONS))
        run.assert_stock("long", *names)

    @pytest.mark.gpu
    @pytest.mark.parametrize("count", [40, 100], ids=["another top-k than stock's", "two scans"])
    def test_a_large_batch(self, run, count):
        run.add("long")
        run.drain()
        run.add(*[*CROWD][:count])
        run.assert_stock("long", *[*CROWD][:count])
        assert max(len(step.tokens) for step in run.schedules) == count and run.evictions() > 500 * count


class TestEveryRowSpilled(EveryRowSpilled):
    """On a GPU, in full and piecewise graphs."""

    OPTIONS = (("compilation_config", {"cudagraph_capture_sizes": sorted([*GRAPHS, 48])}),) * ON_GPU


@pytest.mark.gpu
class TestEveryRowSpilledEagerly(EveryRowSpilled):
    OPTIONS = (("enforce_eager", True),)


class TestResidency(OneEngine):
    SETTINGS = (("offload", "auto"), ("verify_rows", 0.25))

    def test_with_room_no_row_crosses_the_link(self, run):
        run.add("tiny", "long")
        run.assert_stock("tiny", "long")
        assert run.reads().resident > 2 * 9 * 512 and run.reads().hits == run.reads().misses == 0
        assert run.bytes_in("prefill") == run.bytes_in("pages") == 0

    @pytest.mark.parametrize("lost", [False, True])
    def test_a_prefix_comes_from_the_host_only_if_the_gpu_has_lost_its_rows(self, run, lost):
        run.add("long")
        run.drain()
        if lost:
            run.overwrite_all_but_cached_prefixes()
        run.add("branch")
        run.assert_stock("long", "branch")
        assert run.outputs["branch"].num_cached_tokens == 2816 and not run.reads().misses
        assert run.bytes_in("pages") == lost * 11 * 2 * 64 * 584

    def test_groups_are_cached_only_in_steps_that_complete_a_page(self, run):
        window = run.scheduler.kv_cache_manager.coordinator.single_type_managers[1]
        with mock.patch.object(window, "cache_blocks", wraps=window.cache_blocks) as cache_blocks:
            run.add("other")  # 1,021 tokens in chunks of 701, and 10 more.
            run.assert_stock("other")
        assert [call.args[1] for call in cache_blocks.call_args_list] == [512, 768, 1024]

    def test_no_step_searches_vllms_pool_for_the_slots_of_offloaded_rows(self, run):
        search = sparse_mla.get_compressed_slot_mapping
        with mock.patch.object(sparse_mla, "get_compressed_slot_mapping", wraps=search) as spy:
            run.add("long")
            run.drain()
        run.assert_stock("long")
        assert {call.args[6] for call in spy.call_args_list} == {128}  # The ratios.

    def test_the_ledger_hears_of_a_whole_prompt_with_its_first_chunk(self, run):
        with mock.patch.object(run.history.ledger, "admit", wraps=run.history.ledger.admit) as admit:
            run.add("other")
            run.assert_stock("other")
        assert [(call.args[1], call.args[4]) for call in admit.call_args_list] == [(768, 1021)]

    def test_a_decode_asks_the_groups_for_blocks_only_as_its_smallest_fills(self, run):
        coordinator = run.scheduler.kv_cache_manager.coordinator
        with mock.patch.object(
            coordinator, "allocate_new_blocks", wraps=coordinator.allocate_new_blocks
        ) as spy:
            run.add("short")
            run.assert_stock("short")
        # The prompt's 250 tokens, the step that frees what they have left behind, and then every fourth.
        assert [call.args[1] for call in spy.call_args_list] == [250, 252, 253, 257]

    def test_spills_and_promotions_in_the_middle_of_decodes(self, run, monkeypatch):
        monkeypatch.setattr(run.history.ledger, "_calm_steps", 2)
        run.add("long", "edge")
        run.until_decoding("long", "edge")
        assert run.outputs["edge"].num_cached_tokens == 2816 and run.bytes_in("pages") == 0
        with run.crowded():
            assert run.request("long").resident == run.request("edge").resident == 0
        for _ in range(3):
            run.step()
        assert run.reads().misses > 512
        run.assert_stock("long", "edge")
        assert run.history.ledger.residency.promoted_pages >= 24

    @pytest.mark.long
    def test_a_prompt_that_is_spilled_halfway_copies_each_row_at_most_once_a_chunk(self, run):
        run.add("whole")
        while not (run.history.ledger.requests and run.request("whole").tokens > 2304):
            run.step()
        spilled_from = run.request("whole").tokens
        with run.crowded():
            assert run.request("whole").has_hot_buffer
        run.assert_stock("whole")
        chunks = [start for step in run.schedules for start, count in step.tokens.values() if count > 1]
        assert (
            0
            < run.bytes_in("prefill")
            <= sum(start // 4 for start in chunks if start >= spilled_from) * 2 * 584
        )
        assert run.rows.meter.checks().checked > 1000 and run.rows.meter.checks().wrong == 0

    @cpu_only
    def test_no_row_from_before_a_reset_of_the_prefix_cache_is_read_again(self, run):
        run.add("other")
        run.until_decoding("other")
        run.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        while run.engine.engine_core.engine_core.batch_queue:
            run.step()
        assert run.llm.reset_prefix_cache(reset_running_requests=True)
        run.scheduler.set_pause_state(PauseState.UNPAUSED)
        assert run.history.ledger.host.free_pages == run.history.plan.host_pages
        with torch.inference_mode():  # As the rows of earlier weights would be wrong.
            run.rows.host.memory.tensor.zero_(), run.rows.pool.zero_()
        run.assert_stock("other")

    def test_the_self_check_finds_a_damaged_page(self, run):
        run.add("short")
        run.until_decoding("short")
        page = run.history.ledger.tables.pages("resident", run.request("short").line, 0, 1)[0]
        with torch.inference_mode():
            run.rows.layers[1].pages.pages[page, 0, : 8 * 576] = 0
        assert run.finish() != run.stock_replies()
        run.reads()
        assert run.rows.meter.checks().wrong > 0


@pytest.mark.long
class TestSpareMemory:
    @pytest.fixture
    def run(self, model):
        settings, options = offload(offload="auto", verify_rows=0.25), ASYNC | FAR
        with (
            Stock(model, **options) as stock,
            running(model, kv_transfer_config=settings, **options) as llm,
            Offloaded(llm, stock.follow) as run,
        ):
            yield run

    def test_it_enlarges_a_hot_buffer_until_vllm_needs_it(self, run, monkeypatch):
        """The history has 32 pages, of which 21 fit, and a bank has 9."""
        ledger = run.history.ledger
        monkeypatch.setattr(ledger, "_calm_steps", 2)
        run.add("far", tokens=24)
        run.until_decoding("far")
        request = run.request("far")

        def borrowed_after(steps):
            for _ in range(steps):
                run.step()
            return len(request.borrowed)

        assert borrowed_after(2) == 0  # Meanwhile the prompt's windows are freed.

        with ExitStack() as crowd:
            while request.resident > 21 - 9:
                crowd.enter_context(run.crowded(1))
            assert borrowed_after(8) == 1
            with run.crowded():
                assert borrowed_after(0) == 0
            assert borrowed_after(8) == 1
        run.assert_stock("far")
        assert run.reads().hits > 2000 and run.rows.meter.checks().wrong == 0


@pytest.mark.gpu
class TestAdapters(OneEngine):
    """vLLM's V4 for CPUs takes none."""

    SETTINGS = (("remember", True),)
    OPTIONS = (("enable_lora", True), ("max_lora_rank", 8), ("lora_target_modules", ["wo_b"]))
    OPTIONS += (("lora_split_k_reduction", "kernel"),)  # Its default sums in no fixed order.
    OPTIONS += (("compilation_config", {"cudagraph_capture_sizes": [1, 2]}),)

    def test_an_adapter_has_its_own_reply_and_prefixes(self, run, model, tmp_path):
        adapter = write_adapter(tmp_path, model)
        for name, own in (("plain", None), ("adapted", adapter), ("again", adapter)):
            run.add_prompt(name, PROMPTS["long"], 10, adapter=own)
            run.empty_the_gpu()
        run.assert_stock("plain", "adapted", "again")
        assert run.replies()["plain"] != run.replies()["adapted"] and run.evictions() > 2000
        assert [run.outputs[name].num_cached_tokens for name in ("adapted", "again")] == [0, 2816]


@pytest.mark.gpu
@pytest.mark.usefixtures("lasting_sleep_allocator")
class Sleep:
    SETTINGS = (("offload", "auto"), ("remember", True))
    OPTIONS = (("enable_sleep_mode", True),)

    def test_no_row_from_before_a_sleep_is_read_again(self, run):
        for level in range(3):
            if level:
                run.sleep(level)
            run.add_prompt(f"after{level}", PROMPTS["long"], 10)
            run.until_decoding(f"after{level}")
            with run.crowded():
                run.step()
            run.drain()
        run.assert_stock("after0", "after1", "after2")
        replies = run.replies()
        assert replies["after0"] == replies["after1"] != replies["after2"] and run.evictions() > 2000
        assert not any(output.num_cached_tokens for output in run.outputs.values())


class TestSleep(Sleep, OneEngine):
    pass


class TestControls:
    @pytest.mark.long
    def test_stock_equals_stock(self, model):
        """Through the same steps, in another process."""
        with Stock(model, **ASYNC) as other, running(model, **ASYNC) as llm, Stepped(llm) as run:
            run.add("tiny", "short", *["long", "branch"] * ON_GPU)
            run.drain()
            assert len(run.replies()) >= 2 and run.replies() == other.follow(run)
            assert len({value for _, value in run.replies()["short"]}) == 10
            self.check_that_an_engine_that_does_not_ask_is_stock(llm)

    def check_that_an_engine_that_does_not_ask_is_stock(self, llm):
        assert "Offloaded" not in llm.apply_model(lambda model: type(model.model.layers[1].attn).__name__)[0]
        # So it is when VLLM_PLUGINS leaves ours out. The connector must not go on.
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        scheduler.vllm_config.kv_transfer_config = KVTransferConfig(**offload())
        with pytest.raises(ConfigError, match="needs its plugin"):
            HisparseOffloadConnector(
                scheduler.vllm_config, KVConnectorRole.SCHEDULER, scheduler.kv_cache_config
            )
        scheduler.vllm_config.kv_transfer_config = None


class TestWithoutFetch:
    def test_control_without_the_fetch_the_replies_differ(self, model, oracle, monkeypatch):
        """The kernels are changed before the start, so that graphs capture no fetch either."""
        monkeypatch.setattr(guest, "row_kernels_for", lambda device: without_fetches(row_kernels_for(device)))
        with offloaded(model, oracle, {}) as begin, begin() as run:
            run.add("short")
            found, stock = run.finish()["short"], run.stock_replies()["short"]
            assert found[0] == stock[0] and found != stock


@pytest.mark.long
class TestSmallHostPool:
    @pytest.mark.parametrize("remember", [False, True])
    def test_requests_wait_or_are_preempted_and_prefixes_are_forgotten(self, model, oracle, remember):
        settings = {"host_pool_gib": 17 * HOST_PAGE_GIB, "remember": remember}
        with offloaded(model, oracle, settings) as begin, begin() as run:
            run.add(
                "long", "other", "short", "tiny"
            )  # 12, 4, 1 and 1 pages, and each but the last will grow.
            run.until_decoding("long", "other", "short")
            assert "tiny" not in run.outputs
            run.drain()
            assert run.preempted
            run.add_prompt("filler", PROMPTS["long"][:-1800:-1], 1)
            run.drain()
            run.add("branch")
            run.assert_stock("long", "other", "short", "tiny", "branch")
            assert run.outputs["branch"].num_cached_tokens < 2816 and run.evictions() > 1000


@pytest.mark.long
class TestSpeculation:
    def test_ngram_drafts_accepted_and_rejected(self, model, oracle):
        drafts = {
            "method": "ngram",
            "num_speculative_tokens": 2,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 2,
        }
        options = {"speculative_config": drafts, "disable_log_stats": False} | ASYNC | FAR
        with offloaded(model, oracle, {"hot_rows": 3 * 513}, **options) as begin, begin() as run:
            run.add("far")
            run.drain()
            assert run.evictions() > 2000
            run.add("long", "echo", "short")
            run.assert_stock("far", "long", "echo", "short")
            values = {metric.name: getattr(metric, "value", None) for metric in run.llm.get_metrics()}
            drafted, accepted = (
                values[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted")
            )
            assert 0 < accepted < drafted - 20
