"""V4.1 against stock vLLM. On a CPU both engines run stand-ins for the kernels."""

import contextlib

import pytest
import torch
from PIL import Image

from hisparse.kernels.rows.backend import row_kernels_for
from hisparse.offload.guest import rows as guest
from tests.in_vllm import test_v32
from tests.in_vllm.engines import PROMPTS, drafting, offload
from tests.in_vllm.servers import Server
from tests.in_vllm.test_engine import EveryRowSpilled, Sleep
from tests.in_vllm.v32 import KEYS, OPTIONS, offloaded_v32
from tests.in_vllm.v41 import (
    IMAGE_TOKEN,
    TEXT_ONLY,
    OneV41Engine,
    write,
    write_for_servers,
    write_with_vision,
)
from tests.support import random_tokens, wait_until, without_fetches

SHARED = PROMPTS["long"][:2816]


def host_rows(run, name, layer, pages):
    """Of a request's first pages."""
    run.reads()  # Waits for the steps so far.
    own = run.rows.layers[layer]
    return own.host.pages.unflatten(0, (-1, own.pages.page_rows))[run.request(name).host_pages[:pages]]


def test_prompts_and_decodes_in_one_step(tmp_path):
    with offloaded_v32(write(tmp_path), {}, **TEXT_ONLY) as begin, begin() as run:
        run.add("short", "other", tokens=4)
        run.assert_stock("short", "other")
        assert [250, 451] in run.token_counts() and run.reads().misses > 1000
        # Each of four selections stages the first chunk's rows at most once, for seven layers.
        assert 0 < run.bytes_in("prefill") <= (2 * 225 + 2 * 451) * 584


@pytest.mark.long
class Spilled(OneV41Engine):
    test_preemption_by_a_full_gpu_pool = EveryRowSpilled.test_preemption_by_a_full_gpu_pool
    test_aborts = EveryRowSpilled.test_aborts_in_prefill_and_in_decode_free_everything
    test_dummy_batches = EveryRowSpilled.test_the_dummy_batches_of_a_warm_up_disturb_nothing
    test_prefixes = (
        EveryRowSpilled.test_chunked_prefill_beside_decodes_and_prefixes_of_running_and_finished_requests
    )

    def test_more_histories_in_a_step_than_the_staging_buffer_holds(self, run):
        run.add("long", tokens=1)
        run.add("short", tokens=20)
        run.until_decoding("long", "short")
        for number, count in enumerate((40, 100, 7)):
            run.add_prompt(f"turn{number}", SHARED + random_tokens(count, number), 4)
        run.assert_stock("long", "short", "turn0", "turn1", "turn2")
        assert any(sum(count > 1 for count in counts) == 3 for counts in run.token_counts())

    @pytest.mark.parametrize("layer", [1, 4])
    def test_control_a_single_wrong_row_of_either_ratio_changes_the_reply(self, run, layer):
        run.add("short")
        run.step(), run.reads()
        own = run.rows.layers[layer]
        first = int(run.request("short").host_pages[0]) * own.pages.page_rows
        with torch.inference_mode():
            own.host.pages[first + 20] = own.host.pages[first + 21].clone()
        assert run.finish()["short"] != run.stock_replies()["short"]


class TestAsOnHopper(Spilled):
    def test_a_prefix_whose_window_is_computed_again_keeps_its_rows(self, run):
        run.add("long", tokens=40)
        run.until_decoding("long")
        before = [host_rows(run, "long", layer, 44) for layer in (1, 4)]
        run.add_prompt("filler", random_tokens(651, 1), 1)  # It leaves 49 tokens of the step.
        run.add("branch")
        run.until_decoding("branch")
        assert any(step.tokens.get("branch") == (2816 - 128, 49) for step in run.schedules)
        assert all(map(torch.equal, before, (host_rows(run, "long", layer, 44) for layer in (1, 4))))
        run.assert_stock("long", "branch")

    @pytest.mark.parametrize("decodes", [0, 1])
    def test_prompts_that_are_trimmed_to_one_token_each(self, run, decodes):
        """vLLM then reads for them as for decodes. It keeps the first token of a prompt's last 256."""
        run.add("long", tokens=1 + 20 * decodes)
        run.until_decoding("long")
        run.add_prompt("turn", SHARED[:2560] + random_tokens(701 - decodes - 128 + 255, 1), 4)
        run.step(), run.limit(100)  # A longer chunk would be trimmed too, and forget that token.
        run.assert_stock("long", "turn")
        assert (2560 - 128, 701 - decodes) in [step.tokens.get("turn") for step in run.schedules]


class TestInFlashMla(Spilled):
    OPTIONS = (("attention_backend", "FLASHMLA_SPARSE_DSV41"),)


class TestWithCachedWindows(Spilled):
    OPTIONS = (("swa_bounded_replay", False), ("prefix_cache_retention_interval", 64))


@pytest.mark.long
class TestResidency(OneV41Engine):
    SETTINGS = (("offload", "auto"), ("remember", True), ("verify_rows", 0.25))
    test_reset = test_v32.TestV32.test_a_reset_of_the_prefix_cache_leaves_no_prefix_in_either_pool
    test_resume = test_v32.TestV32.test_a_turn_resumes_from_the_host_pool
    test_background = test_v32.TestV32.test_a_turn_resumes_in_the_background
    test_room = test_v32.TestV32.test_with_room_no_row_crosses_the_link
    test_spills = test_v32.TestV32.test_spills_in_the_middle_of_a_prompt_and_of_decodes

    @pytest.mark.parametrize("lost", [False, True])
    def test_a_prefix_comes_back_whole_though_its_last_tokens_are_computed_again(self, run, lost):
        run.add("long", tokens=2)
        run.drain()
        if lost:
            run.overwrite_all_but_cached_prefixes()
        run.add("branch")
        run.assert_stock("long", "branch")
        assert run.bytes_in("pages") == lost * 44 * (32 + 32 + 64) * 584 and not run.reads().misses


class TestSleep(Sleep, OneV41Engine):
    pass


@pytest.mark.long
class Drafts(OneV41Engine):
    SETTINGS = (("hot_rows", None),)

    def test_accepted_and_rejected_drafts_beside_prefills(self, run):
        run.add("long", "echo", tokens=40)
        run.until_decoding("long", "echo")
        run.add("other", "tiny", tokens=24)
        run.until_decoding("other", "tiny")
        run.preempt_last()
        run.assert_stock("long", "echo", "other", "tiny")
        values = {metric.name: getattr(metric, "value", None) for metric in run.llm.get_metrics()}
        drafted, accepted = (values[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
        assert 10 < accepted < drafted - 10 and run.reads().misses > 10_000


class TestDSpark(Drafts):
    OPTIONS = (*drafting("dspark", 5).items(), ("disable_log_stats", False))


class TestNgram(Drafts):
    OPTIONS = (
        ("speculative_config", {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}),
        ("disable_log_stats", False),
    )

    def test_a_chunk_as_short_as_a_decode_loses_its_first_token_to_the_trimming(self, run):
        run.add_prompt("filler", random_tokens(698, 1), 1)
        run.add_prompt("turn", random_tokens(257, 2), 4)
        run.step(), run.limit(100)
        run.assert_stock("turn")
        assert [698, 3] in run.token_counts()


@pytest.mark.long
def test_a_prompt_with_an_image_shares_no_rows_with_one_that_has_another(tmp_path):
    options = {"skip_tokenizer_init": False, "tokenizer_mode": "hf", "skip_mm_profiling": True}
    with offloaded_v32(write_with_vision(tmp_path), {}, **options) as begin, begin() as run:
        for name, colour in (("first", "red"), ("second", "blue"), ("third", "red")):
            image = Image.new("RGB", (84, 84), colour)
            run.add_prompt(name, [*SHARED[:200], IMAGE_TOKEN, *SHARED[:600]], 4, [image])
            run.drain()
        run.assert_stock("first", "second", "third")
        assert [run.outputs[name].num_cached_tokens for name in ("second", "third")] == [192, 768]


@pytest.mark.long
def test_control_without_the_fetch_the_replies_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(guest, "row_kernels_for", lambda device: without_fetches(row_kernels_for(device)))
    with offloaded_v32(write(tmp_path), {}, **TEXT_ONLY) as begin, begin() as run:
        run.add("short")
        found, stock = run.finish()["short"], run.stock_replies()["short"]
        assert found[0] == stock[0] and found != stock


@pytest.mark.long
def test_a_decoder_imports_a_prompt_with_its_windows_and_gives_the_stock_reply(model, tmp_path):
    """A prompt's last token is a chunk of its own, and closes a row with the token before."""
    v41, keys = write_for_servers(tmp_path, model), KEYS | {"transfer": {"chunk_bytes": 1 << 20}}
    options = OPTIONS | TEXT_ONLY | {"max_num_batched_tokens": 1025}
    connectors = {"stock": None} | {role: offload(role, **keys) for role in ("kv_producer", "kv_consumer")}
    with contextlib.ExitStack() as stack:
        stock, prefill, decode = servers = [
            stack.enter_context(contextlib.closing(Server(v41, tmp_path / name, own, **options)))
            for name, own in connectors.items()
        ]
        wait_until(lambda: all(server.is_up() for server in servers), 600)
        first = SHARED + random_tokens(3 * 1025 + 1 - 2816, 1)
        branch = SHARED + random_tokens(1025 + 1 - 128, 2)  # The decoder holds its prefix, but no window.
        for prompt in (first, branch):
            found = decode.complete(prompt, prefill.prefill(prompt))["choices"][0]["logprobs"]
            assert found == stock.complete(prompt)["choices"][0]["logprobs"]
        assert decode.metric("hisparse_transfer_bytes_total") > 2 * 3900 * 584
        # A longer reply would overwrite the compressors' rings while they are on offer.
        assert prefill.complete(first, {"do_remote_decode": True}, max_tokens=9)["kv_transfer_params"] is None
