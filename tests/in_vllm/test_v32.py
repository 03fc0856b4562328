"""V3.2 and GLM against stock vLLM. On a CPU both engines run stand-ins for the kernels."""

import contextlib

import pytest
import torch

from hisparse.kernels.rows.backend import row_kernels_for
from hisparse.offload.guest import rows as guest
from hisparse.offload.guest.passes import Passes
from hisparse.traces.trace import load_trace
from tests.in_vllm.background import resume_beside_a_decode
from tests.in_vllm.engines import ON_GPU, PROMPTS, drafting, offload
from tests.in_vllm.servers import Server
from tests.in_vllm.test_engine import EveryRowSpilled, Sleep
from tests.in_vllm.v32 import (
    FEW_HEADS,
    GLM,
    KEYS,
    OPTIONS,
    PAIRS,
    OneV32Engine,
    offloaded_v32,
    write,
    write_for_servers,
)
from tests.support import random_tokens, wait_until, without_fetches


def passes(run):
    """From now on, for each layer's step: whether each pass reads the staging buffer, and its first token."""
    (layer,) = run.llm.apply_model(lambda model: model.model.layers[0].self_attn)
    own, seen = layer.common.passes, []

    def attend(layer, kernel):
        def noted(one):
            seen[-1].append(("staging" if one.store is run.rows.staging else "pool", one.tokens.start))
            return kernel(one)

        seen.append([])
        return type(own).attend(own, layer, noted)

    own.attend = attend
    return seen


def test_prompts_and_decodes_in_one_step(tmp_path):
    record = {"record": {"folder": str(tmp_path), "steps": 3}}
    with offloaded_v32(write(tmp_path, "glm-5.2", **GLM), record) as begin, begin() as run:
        run.add("short", "other", tokens=4)
        run.assert_stock("short", "other")
        assert [250, 451] in run.token_counts() and run.reads().misses > 1000 and run.bytes_in("prefill")
    (trace,) = map(load_trace, tmp_path.glob("*.npz"))  # Of the request that has more rows than it reads.
    assert trace.topk.shape == (3, 2, 512) and trace.topk.min() >= 0
    assert trace.rows.tolist() == [1022, 1023, 1024]


@pytest.mark.long
class Spilled(OneV32Engine, EveryRowSpilled):
    def test_preemption_by_a_full_gpu_pool(self, run):
        run.add("long")
        run.add_prompt("edge", random_tokens(2 * 64 * run.rows.parts - 4, 1), 10)  # It will need a block.
        run.until_decoding("long", "edge")
        with run.crowded():
            while not run.preempted:
                run.step()
        run.assert_stock("long", "edge")
        assert run.evictions() > 2000

    def test_more_histories_in_a_step_than_the_staging_buffer_holds(self, run):
        run.add("long", tokens=1)
        run.add("short", tokens=20)
        run.until_decoding("long", "short")
        seen, shared = passes(run), PROMPTS["long"][:2816]
        for number, count in enumerate((40, 300, 7)):
            run.add_prompt(f"turn{number}", shared + random_tokens(count, number), 4)
        run.assert_stock("long", "short", "turn0", "turn1", "turn2")
        assert any(len(step) == 3 and step[0] == ("staging", 0) for step in seen)

    def test_decodes_are_read_in_the_pass_of_a_prompt_that_leaves_room(self, run):
        run.add("long", "short")
        run.until_decoding("long", "short")
        seen = passes(run)
        run.add("other")
        run.assert_stock("long", "short", "other")
        assert [1, 1, 699] in run.token_counts() and [("staging", 0)] in seen and max(map(len, seen)) == 1

    def test_decodes_get_a_pass_of_their_own_beside_a_prompt_that_leaves_none(self, run):
        run.add("short", "tiny", tokens=20)
        seen = passes(run)
        run.add("long")
        run.assert_stock("short", "tiny", "long")
        assert [("pool", 0), ("staging", 2)] in seen

    def test_prompts_so_short_that_they_attend_to_their_whole_history(self, run):
        run.add("short", tokens=20)
        run.until_decoding("short")
        run.add_prompt("again", PROMPTS["short"] + random_tokens(250, 1), 20)
        run.add_prompt("fresh", random_tokens(400, 2), 4)
        run.assert_stock("short", "again", "fresh")
        assert run.outputs["again"].num_cached_tokens == 192


class TestFp8(Spilled):
    def test_a_group_resolves_once_and_fetches_all_its_layers(self, run):
        before = run.rows.meter.reads()
        run.add("other")
        run.assert_stock("other"), run.reads()
        alone, shared = (run.rows.meter.reads()[group] - before[group] for group in (0, 1))
        assert alone.hits + alone.misses == shared.hits + shared.misses == 9 * 512
        assert run.bytes_in("decode") == (alone.misses + 3 * shared.misses) * 656

    def test_control_a_wrong_row_in_a_layer_that_shares_a_selection_changes_the_reply(self, run):
        run.add("short")
        run.step(), run.reads()
        host, first = run.rows.layers[3].host, int(run.request("short").host_pages[0]) * 64
        with torch.inference_mode():
            host.pages[first + 40] = host.pages[first + 41].clone()
        assert run.finish()["short"] != run.stock_replies()["short"]


class TestFp8WithFewHeads(Spilled):
    MODEL = (*GLM.items(), ("num_attention_heads", FEW_HEADS))


class TestBfloat16(Spilled):
    MODEL, OPTIONS = (*PAIRS.items(),), (("kv_cache_dtype", "bfloat16"),)


class TestBfloat16InFlashMla(Spilled):
    OPTIONS = (("kv_cache_dtype", "bfloat16"), ("attention_backend", "FLASHMLA_SPARSE"))


@pytest.mark.long
class TestV32(OneV32Engine):
    PRESET, MODEL = "deepseek-v3.2", (("index_topk", 2048),) if ON_GPU else ()
    SETTINGS = (("offload", "auto"), ("hot_rows", 2049 if ON_GPU else 513), ("remember", True))
    SETTINGS += (("verify_rows", 0.01),)

    def test_with_room_no_row_crosses_the_link(self, run):
        run.add("tiny", "long")
        run.assert_stock("tiny", "long")
        assert run.reads().resident > 4 * 9 * 512 and run.reads().hits == run.reads().misses == 0
        assert run.bytes_in("prefill") == run.bytes_in("pages") == 0

    def test_spills_in_the_middle_of_a_prompt_and_of_decodes(self, run):
        run.add("long", tokens=20)
        run.until_decoding("long")
        run.add_prompt("filler", PROMPTS["long"][::-1], 10)
        run.step(), run.step(), run.step(), run.step()
        with run.crowded():
            assert run.request("long").resident == 0
        run.assert_stock("long")
        assert run.reads().misses > 4 * 512 and run.bytes_in("prefill")
        assert run.rows.meter.checks().checked > 100 and run.rows.meter.checks().wrong == 0

    def test_a_reset_of_the_prefix_cache_leaves_no_prefix_in_either_pool(self, run):
        run.add("other", tokens=1)
        run.drain()
        assert run.llm.reset_prefix_cache()
        assert run.history.ledger.host.free_pages == run.history.plan.host_pages
        run.add("other", tokens=1)
        assert run.finish() and not run.outputs["other"].num_cached_tokens

    def test_a_turn_resumes_from_the_host_pool(self, run):
        run.add("long", tokens=2)
        run.empty_the_gpu()
        run.add("branch")
        run.assert_stock("long", "branch")
        assert run.outputs["branch"].num_cached_tokens == 2816 and run.bytes_in("state")

    def test_a_turn_resumes_in_the_background(self, run):
        run.add("long", tokens=2)
        run.empty_the_gpu()
        resume_beside_a_decode(run, "branch", PROMPTS["branch"], 10, late=not ON_GPU)
        run.assert_stock("long", "tiny", "branch")
        assert run.outputs["branch"].num_cached_tokens == 2816


class TestSleep(Sleep, OneV32Engine):
    pass


@pytest.mark.long
class Mtp(OneV32Engine):
    SETTINGS = (("hot_rows", 3 * 513), ("remember", True))

    def test_accepted_and_rejected_drafts_beside_prefills(self, run):
        run.add("long", tokens=40)
        run.until_decoding("long")
        run.add("other", "short", "tiny", tokens=24)
        run.until_decoding("other", "short", "tiny")
        run.preempt_last()
        run.assert_stock("long", "other", "short", "tiny")
        values = {metric.name: getattr(metric, "value", None) for metric in run.llm.get_metrics()}
        drafted, accepted = (values[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
        assert 10 < accepted < drafted - 10 and run.evictions() > 2000
        assert run.rows.meter.checks().wrong == 0

    def test_a_turn_resumes_with_the_history_of_the_draft(self, run):
        run.add("long", tokens=2)
        run.empty_the_gpu()
        run.add("branch", tokens=24)
        run.assert_stock("long", "branch")
        assert run.outputs["branch"].num_cached_tokens >= 2752 and run.bytes_in("state")


class TestMtp(Mtp):
    MODEL, SETTINGS = (*PAIRS.items(),), (*Mtp.SETTINGS, ("verify_rows", 0.01))
    OPTIONS = (*drafting("mtp", 2).items(), ("disable_log_stats", False))


class TestMtpInBfloat16(Mtp):
    OPTIONS = (*TestMtp.OPTIONS, ("kv_cache_dtype", "bfloat16"))


@pytest.mark.long
@pytest.mark.parametrize(
    "missing",
    [
        (guest, "row_kernels_for", lambda device: without_fetches(row_kernels_for(device))),
        (Passes, "fetch_ahead", lambda *arguments: None),
    ],
    ids=["all layers", "later layers"],
)
def test_control_without_the_fetch_the_replies_differ(tmp_path, monkeypatch, missing):
    monkeypatch.setattr(*missing)
    with offloaded_v32(write(tmp_path, "glm-5.2", **GLM), {}) as begin, begin() as run:
        run.add("short")
        found, stock = run.finish()["short"], run.stock_replies()["short"]
        assert found[0] == stock[0] and found != stock


@pytest.mark.long
def test_a_decoder_imports_a_prompt_and_gives_the_stock_reply(model, tmp_path):
    """Stock's second reply starts from its prefix cache, in the same steps as the decoder's."""
    glm, keys = write_for_servers(tmp_path, model), KEYS | {"transfer": {"chunk_bytes": 1 << 20}}
    connectors = {"stock": None} | {role: offload(role, **keys) for role in ("kv_producer", "kv_consumer")}
    with contextlib.ExitStack() as stack:
        stock, prefill, decode = servers = [
            stack.enter_context(contextlib.closing(Server(glm, tmp_path / name, own, **OPTIONS)))
            for name, own in connectors.items()
        ]
        wait_until(lambda: all(server.is_up() for server in servers), 600)
        stock.reply("whole", max_tokens=1)
        assert decode.reply("whole", prefill.prefill(PROMPTS["whole"])) == stock.reply("whole")
        assert decode.metric("hisparse_transfer_bytes_total") > 4 * 3072 * 656
