"""MTP and DSpark. On a CPU their models are stand-ins."""

import contextlib

import pytest
import torch

from tests.in_vllm.background import in_background, resume_beside_a_decode
from tests.in_vllm.engines import CROWD, ON_GPU, PROMPTS, cpu_only, drafting, offload
from tests.in_vllm.offloaded import OneEngine
from tests.in_vllm.servers import Server
from tests.support import random_tokens, wait_until

pytestmark = pytest.mark.long
REPLY, LONGEST = (60, 1 << 14) if ON_GPU else (24, 1 << 13)
NEAR = PROMPTS["long"][:2836]  # Its first drafts read the window before its last page.


def options(method, tokens):
    sizes = {"max_model_len": LONGEST, "kv_cache_memory_bytes": 2 << 30, "disable_log_stats": False}
    if ON_GPU:
        sizes["compilation_config"] = {"cudagraph_capture_sizes": [(1 + tokens) * n for n in (1, 2, 4, 104)]}
    return (*(drafting(method, tokens) | sizes).items(),)


class Drafts(OneEngine):
    def test_accepted_and_rejected_drafts_beside_prefills(self, run):
        run.add_prompt("far", random_tokens(LONGEST - 384, 9), REPLY)
        run.until_decoding("far")
        run.add("long", "short", "tiny", tokens=REPLY)
        run.until_decoding("long", "short", "tiny")
        run.preempt_last()
        run.assert_stock("far", "long", "short", "tiny")
        values = {metric.name: getattr(metric, "value", None) for metric in run.llm.get_metrics()}
        drafted, accepted = (values[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
        assert 10 < accepted < drafted - 10 and run.evictions() > 2000
        assert bool(run.graphs["full"]) == ON_GPU

    @pytest.mark.gpu
    def test_a_batch_that_is_scanned_in_parts(self, run):
        run.add("long")
        run.drain()
        for number, name in enumerate(CROWD):
            run.add_prompt(name, NEAR[:2818] + random_tokens(1 + number % 5, number), 20)
        run.assert_stock("long", *CROWD)
        queries = run.rows.geometry.settings.max_queries
        assert [queries] * 100 in run.token_counts() and run.reads().misses > 100_000
        assert run.graphs["full"] >= sum(set(counts) == {queries} for counts in run.token_counts())

    def test_a_turn_resumes_with_the_windows_of_the_draft(self, run):
        run.add_prompt("first", NEAR, 2)
        run.empty_the_gpu()
        run.add_prompt("again", NEAR, REPLY)
        run.assert_stock("first", "again")
        assert run.outputs["again"].num_cached_tokens == 2816 and run.bytes_in("state")

    def test_a_turn_resumes_in_the_background_from_the_end_of_a_reply(self, run):
        prompt = PROMPTS["long"][:3060]
        with in_background(run, late=False) as orders:
            run.add_prompt("first", prompt, 30)
            run.empty_the_gpu()
        assert any(step.early_saves for step in orders)
        resume_beside_a_decode(run, "turn", prompt + run.outputs["first"].outputs[0].token_ids, 8, not ON_GPU)
        run.assert_stock("first", "tiny", "turn")
        assert run.outputs["turn"].num_cached_tokens == 3072

    def test_control_other_bytes_in_the_window_of_the_draft_change_the_reply(self, run):
        run.add("short", tokens=REPLY)
        run.until_decoding("short")
        name, cache = "model.layers.4.attn.swa_cache", run.scheduler.kv_cache_manager
        group = [name in group.layer_names for group in cache.kv_cache_config.kv_cache_groups].index(True)
        (blocks,) = cache.coordinator.single_type_managers[group].req_to_blocks.values()
        window = run.engine.vllm_config.compilation_config.static_forward_context[name].kv_cache
        with torch.inference_mode():
            window[[block.block_id for block in blocks]] = 0
        assert run.finish()["short"] != run.stock_replies()["short"]


class TestMtp(Drafts):
    SETTINGS, OPTIONS = (("hot_rows", 2 * 513), ("remember", True)), options("mtp", 1)


@pytest.mark.gpu
class TestMtpOfSeveralSteps(Drafts):
    SETTINGS, OPTIONS = (("hot_rows", 4 * 513), ("remember", True)), options("mtp", 3)


class TestDSpark(Drafts):
    TOKENS = 5 if ON_GPU else 2  # The longest prompt must outgrow the hot buffer.
    SETTINGS, OPTIONS = (("hot_rows", (1 + TOKENS) * 513), ("remember", True)), options("dspark", TOKENS)


@cpu_only
class TestDraftsThatJumpFarPastAnEdge(OneEngine):
    SETTINGS, OPTIONS = (("hot_rows", 6 * 513), ("remember", True)), options("dspark", 5)
    test_resume = Drafts.test_a_turn_resumes_in_the_background_from_the_end_of_a_reply


def test_a_decoder_imports_the_window_of_the_draft(model, tmp_path):
    """Stock's second reply starts from its prefix cache, in the same steps as the decoder's."""
    keys = {"hot_rows": 2 * 513, "transfer": {"chunk_bytes": 1 << 18}}
    connectors = {"stock": None} | {role: offload(role, **keys) for role in ("kv_producer", "kv_consumer")}
    with contextlib.ExitStack() as stack:
        stock, prefill, decode = servers = [
            stack.enter_context(contextlib.closing(Server(model, tmp_path / name, own, **drafting("mtp", 1))))
            for name, own in connectors.items()
        ]
        wait_until(lambda: all(server.is_up() for server in servers), 600)
        stock.reply("whole", max_tokens=1)
        params = prefill.prefill(PROMPTS["whole"])
        assert decode.reply("whole", params, max_tokens=REPLY) == stock.reply("whole", max_tokens=REPLY)
        assert decode.metric("hisparse_transfer_bytes_total") > 12 * 75_776
        assert decode.metric("vllm:spec_decode_num_accepted_tokens_total") > 3
