"""The plan of a vLLM node, against runs of vLLM that it was not fitted to, and against arithmetic."""

import json
import random
import shlex
import subprocess
from collections import OrderedDict

import numpy as np
import pytest
from msgspec import structs

from hisparse import load_layout
from hisparse.bench.vllm.model import rank_config
from hisparse.layout.config import load_config
from hisparse.planner.node.costs import gpu_of
from hisparse.planner.node.hardware import GPUS, Node
from hisparse.planner.node.pool import Pool
from hisparse.planner.node.traffic import Traffic
from hisparse.planner.node.weights import Weights
from hisparse.results.vllm import VllmResult
from hisparse.traces.workload import Arrival
from hisparse.units import GIB
from scripts import fit_planner
from tests.support import assert_one_line

FLASH = "deepseek-v4-flash"
NODE = ["--gpu", "h100", "--data-parallel-size", 4]
MEASURED = fit_planner.read(fit_planner.VLLM, VllmResult)


@pytest.fixture
def rank(tmp_path):
    """The model of `bench vllm`."""
    (tmp_path / "rank").mkdir()
    (tmp_path / "rank/config.json").write_text(json.dumps(rank_config()))
    return tmp_path / "rank"


@pytest.fixture
def plan(run, tmp_path):
    """Plans from a small trace, in which every step brings 1 row in 16 that is new."""
    np.savez(tmp_path / "t.npz", topk=np.arange(96)[:, None, None] + np.arange(16), rows=np.full(96, 1 << 15))
    return lambda *flags, model=FLASH: run("plan", model, "--trace", tmp_path / "t.npz", *flags)


@pytest.fixture
def planned(plan):
    def planned(*flags, **model):
        status, out, error = plan(*flags, "--json", **model)
        assert status == 0, error
        return json.loads(out)

    return planned


def flag(result, name):
    return result["arguments"][result["arguments"].index(name) + 1]


@pytest.mark.parametrize(
    "path",
    [fit_planner.VLLM, *fit_planner.UNFITTED, fit_planner.VLLM.with_stem("vllm-mtp")],
    ids=lambda path: path.stem,
)
def test_full_cards_are_predicted_within_a_tenth_on_capacity_and_a_quarter_on_speed(run, rank, path):
    measured = fit_planner.read(path, VllmResult)
    pairs = [pair for pair in measured.pairs() if pair[0].asked is None]
    flags = [word for point, _ in pairs for word in ("--context", point.context)]
    flags += ["--gpu", gpu_of(measured).name, "--host-gib", measured.settings.host_bytes / GIB]
    if measured.settings.gpu_bytes:
        flags += ["--gpu-gib", measured.stock.pool_bytes / GIB]
    if drafts := measured.settings.speculative_tokens:
        flags += ["--speculative-tokens", drafts, "--acceptance", measured.settings.acceptance]
    plans = json.loads(run("plan", rank, *flags, "--json")[1])
    for result, pair in zip(plans if len(pairs) > 1 else [plans], pairs, strict=True):
        for side, point in zip((result["stock"], result["offloaded"]), pair, strict=True):
            assert side["requests"] == pytest.approx(point.batch, rel=0.1)
            assert side["tokens_per_second"] == pytest.approx(point.tokens_per_second, rel=0.25)
            assert side["limited_by"] == point.limited_by
        assert result["pays"] or pair[1].tokens_per_second < 1.25 * pair[0].tokens_per_second
        assert result["weights_bytes"] == pytest.approx(measured.stock.weights_bytes, 0.02)


@pytest.mark.parametrize(("pages", "blocks"), [(4, 4), (16, 16), (17, 16 + 1), (101, 16 + 2)])
def test_a_request_no_larger_than_a_hot_buffer_is_charged_for_its_pages_alone(pages, blocks):
    sizes = {"blocks": 0, "block_bytes": 0, "window_blocks": 0, "prefill_blocks": 0, "edge_blocks": 0}
    assert Pool(**sizes, hot_blocks=16, tables=100).needed(3, pages, distinct_pages=0) == 3 * blocks


def test_the_fit_sees_no_time_of_a_full_card():
    def slowed(side):
        slow = structs.replace(side.points[0].step, median=1e9)
        return structs.replace(
            side, points=[p if p.asked else structs.replace(p, step=slow) for p in side.points]
        )

    other = structs.replace(MEASURED, stock=slowed(MEASURED.stock), offloaded=slowed(MEASURED.offloaded))
    assert other != MEASURED and fit_planner.fit_node(other) == fit_planner.fit_node(MEASURED)


def test_batches_that_leave_room_are_predicted_too(planned, rank):
    runs = [fit_planner.read(path, VllmResult) for path in fit_planner.UNFITTED]
    points = [(gpu_of(result).name, point) for result in runs for point in result.stock.points if point.asked]
    assert [(gpu, point.batch) for gpu, point in points] == [
        ("h100", 1),
        ("h100", 16),
        ("h100", 48),
        ("h200", 128),
    ]
    for gpu, point in points:
        result = planned("--gpu", gpu, "--context", "128K", "--max-requests", point.batch, model=rank)
        assert result["stock"]["ms_per_token"] == pytest.approx(point.step.median / 1000, rel=0.25)


def test_weights_are_those_of_the_published_checkpoint_and_experts_are_dealt_out():
    def held(**sizes):
        node = Node(gpu=GPUS["h100"], **sizes)
        return Weights.of(load_config(FLASH), load_layout(FLASH), node).held_bytes(drafting=True)

    experts = 44 * 256 * 3 * 2048 * (2048 + 128)  # Packed values and scales, as in its shards.
    assert held() == pytest.approx(159.6e9, rel=0.01)
    assert held(data_parallel_size=4) == pytest.approx(held() - 3 / 4 * experts)
    assert held() / 4 < held(tensor_parallel_size=4) < held(data_parallel_size=4)


def test_data_parallel_ranks_add_requests_and_tensor_parallel_ones_do_not(planned):
    def requests(*flags):
        result = planned("--gpu", "b300", "--gpu-gib", 20, "--context", "128K", "--hot-rows", 1024, *flags)
        assert flag(result, "--kv-cache-memory-bytes") == str(20 * GIB)
        return np.array([result[side]["requests"] for side in ("stock", "offloaded")])

    assert (requests("--data-parallel-size", 4) == 4 * requests()).all()
    assert (requests("--tensor-parallel-size", 4) == requests()).all()


def test_the_host_pool_is_the_nodes_and_holds_the_load(planned):
    result = planned(*NODE, "--context", "128K", "--host-memory-gib", 200)
    request_bytes, pool = 21 * 32768 * 592, json.loads(flag(result, "--kv-transfer-config"))
    assert result["offloaded"]["limited_by"] == "host"
    assert result["offloaded"]["requests"] == 4 * (150 * GIB // 4 // request_bytes)
    assert result["offloaded"]["requests"] * request_bytes <= result["host_pool_bytes"] <= 150 * GIB
    assert pool["kv_connector_extra_config"]["host_pool_gib"] * GIB == result["host_pool_bytes"]


def test_a_limit_on_time_per_token_caps_the_batch_in_the_command(planned):
    result = planned(*NODE, "--context", "128K", "--max-ms-per-token", 30)
    side = result["offloaded"]
    assert side["limited_by"] == "latency" and 29.7 < side["ms_per_token"] <= 30
    assert int(flag(result, "--max-num-seqs")) * 4 == side["requests"] > result["stock"]["requests"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--context", "128K", "--max-ms-per-token", 18], "time per token is the limit"),
        (["--context", "128K", "--max-requests", 32], "demand is the limit"),
        (["--context", "128K", "--host-gib", 16], "host memory is the limit"),
        (["--context", "2K"], "Do not offload"),
    ],
)
def test_it_says_do_not_offload_and_leaves_the_connector_out(plan, flags, words):
    out = plan(*NODE, *flags)[1]
    assert "Do not offload" in out and words in out
    assert "vllm serve deepseek-ai/DeepSeek-V4-Flash" in out and "--kv-transfer-config" not in out


def test_a_batch_that_stops_short_of_spilling_is_not_blamed_on_prefixes(planned, rank, tmp_path):
    """Every row misses, so spilling costs more than a few further requests gain."""
    np.savez(tmp_path / "t.npz", topk=np.arange(96 * 16).reshape(96, 1, 16), rows=np.full(96, 1 << 15))
    flags = ("--gpu", "h100", "--context", "128K", "--hot-rows", 1024, "--max-requests", 56)
    side = planned(*flags, model=rank)["offloaded"]
    assert side["max_num_seqs"] == side["requests"] < 56 and side["limited_by"] == "gpu"


def test_stock_drafts_where_that_pays_with_their_weights_and_their_tokens(planned):
    light = (*NODE, "--context", "128K", "--max-requests", 32)
    plain, never, half, always = (
        planned(*light, *flags)
        for flags in ([], *(["--speculative-tokens", 3, "--acceptance", chance] for chance in (0, 0.5, 1)))
    )
    assert (never["arguments"], never["stock"], never["pays"]) == (plain["arguments"], plain["stock"], False)
    assert json.loads(flag(always, "--speculative-config")) == {"method": "mtp", "num_speculative_tokens": 3}
    assert always["weights_bytes"] > plain["weights_bytes"] and not always["pays"]
    ratio = always["stock"]["tokens_per_second"] / half["stock"]["tokens_per_second"]
    assert ratio == pytest.approx(4 / (1 + 1 / 2 + 1 / 4 + 1 / 8))


def test_offload_drafts_too_with_a_hot_buffer_for_every_query(plan, planned):
    flags, drafts = (*NODE, "--context", "512K"), ("--speculative-tokens", 2)
    plain, result = planned(*flags), planned(*flags, *drafts)
    assert result["pays"] and result["offloaded"]["requests"] < plain["offloaded"]["requests"]
    assert result["offloaded"]["tokens_per_second"] > plain["offloaded"]["tokens_per_second"]
    assert json.loads(flag(result, "--speculative-config")) == {"method": "mtp", "num_speculative_tokens": 2}
    assert result["hot_rows"] == 4 * 512 and "hot_rows" not in flag(result, "--kv-transfer-config")
    assert_one_line(plan(*flags, *drafts, "--hot-rows", 1024), "a step can select 1,536 rows")


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (None, ["--gpu", "h200", "--max-requests", 300], "The fit is to an h100"),
        (None, ["--gpu", 100], "only in its memory's size."),
        (None, ["--context", "1M"], "Requests of 32K to 512K tokens were timed"),
        (None, ["--gpu-gib", 38, "--context", "32K"], "batches of up to 394"),
        (None, ["--speculative-tokens", 1], "Speculation was not fitted"),
        (None, ["--gpu", "b200"], "has run only on an h100 and an h200"),
        (FLASH, NODE, "Only one GPU was timed"),
        ("deepseek-v4-pro", ["--gpu", "b200", "--data-parallel-size", 8], f"Only {FLASH} was timed"),
    ],
)
def test_what_was_not_measured_is_marked(plan, rank, model, flags, words):
    usual = [] if "--context" in flags else ["--context", "128K"]
    out = plan(*([] if "--gpu" in flags else ["--gpu", "h100"]), *usual, *flags, model=model or rank)[1]
    assert any(line.startswith("Extrapolated") and words in line for line in out.splitlines())
    assert "Offload pays" not in out


def test_more_gpus_than_a_usual_machine_has_are_not_passed_over(plan):
    for ranks in (8, 16):
        out = plan("--gpu", "h200", "--data-parallel-size", ranks, "--context", "512K")[1]
        assert ("Assumed: One machine holds all" in out) == (ranks == 16)


def test_only_the_measured_node_gets_a_firm_verdict(plan, rank):
    out = plan("--gpu", "H100", "--context", "128K", model=rank)[1]
    assert "Offload pays" in out and "Fitted: " in out and "Extrapolated" not in out


@pytest.mark.parametrize(
    ("gpu", "host_gib", "close"), [("h200", 84, True), ("h200", 104, True), ("h100", 84, False)]
)
def test_a_gain_within_the_error_is_not_called_sure(plan, rank, gpu, host_gib, close):
    out = plan("--gpu", gpu, "--host-gib", host_gib, "--context", "128K", model=rank)[1]
    assert ("too close to be sure" in out) == close


def test_a_node_may_be_asked_for_more_requests_than_one_cache(planned):
    result = planned("--gpu", "h200", "--data-parallel-size", 8, "--context", "4K", "--max-requests", 6000)
    assert (result["stock"]["requests"], result["stock"]["limited_by"]) == (6000, "requests")


def test_a_shell_reads_the_printed_command_as_its_arguments(plan, planned, rank):
    model = rank.rename(rank.with_name("-it's a $(model); `x` *"))
    flags = ("--gpu", "h100", "--context", "128K", "--speculative-tokens", 1)
    (line,) = (x for x in plan(*flags, model=model / "config.json")[1].splitlines() if x.startswith("vllm "))
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True, cwd=model).splitlines()
    assert words == ["vllm", "serve", *planned(*flags, model=model)["arguments"]] == shlex.split(line)
    assert words[2] == str(model) and json.loads(words[-1])["kv_connector"] == "HisparseOffloadConnector"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu h100 --context 1K", "raise --data-parallel-size"),
        ("--gpu a100 --context 1K", "one of h100"),
        ("--gpu b300", "either --context"),
        ("--gpu b300 --context 1K --workload w", "either --context"),
        ("--gpu b300 --context 2M", "positions"),
        ("--gpu b300 --context 1K --gpu-gib 200", "--gpu-gib asks for 200.0 GiB"),
        ("--gpu b300 --context 1M --gpu-gib 1", "no request fits"),
        ("--gpu b300 --context 1K --max-ms-per-token 1", "even one request"),
        ("--gpu b300 --context 1K --tensor-parallel-size 3", "must divide"),
        ("--gpu b300 --context 1K --acceptance 0.5", "needs --speculative-tokens"),
        ("--gpu b300 --context 1K --speculative-tokens 8", "--speculative-tokens"),
        ("--gpu b300 --context 1K --hot-rows 100", "can select"),
        ("--gpu b300 --context 1K --host-gib 1 --host-memory-gib 2", "not both"),
        ("--gpu b300 --context 1K --step-ms 3", "do not go with --gpu"),
        ("--context 1K --max-requests 4097", "above 4,096 needs --gpu"),
        ("--context 1K --data-parallel-size 2", "need --gpu"),
    ],
)
def test_bad_flags_get_one_line(plan, flags, cause):
    status, out, error = plan(*flags.split())
    assert_one_line((status, out, error.replace("Simulating hot buffers...\n", "")), cause)


def test_keys_that_vllm_ignores_change_no_figure_and_are_named(planned, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(load_config(FLASH).values | {"index_topk_freq": 4}))
    plain, sharing = (planned(*NODE, "--context", "128K", model=model) for model in (FLASH, tmp_path))
    assert (sharing["stock"], sharing["offloaded"]) == (plain["stock"], plain["offloaded"])
    (added,) = {*sharing["extrapolated"]} - {*plain["extrapolated"]}
    assert "share selections" in added


def test_a_model_that_was_never_fitted_gets_no_command(plan):
    assert_one_line(plan("--gpu", "b200", "--context", "1K", model="glm-5.2"), "only DeepSeek-V4")


def turns(conversations, count, blocks, common=0, session=int):
    """Each turn adds a block to its conversation, whose first `common` blocks are everyone's."""
    for turn in range(count):
        for number in range(conversations):
            ids = [*range(common), *(1000 * (number + 1) + block for block in range(blocks + turn - common))]
            yield Arrival(turn, 512 * len(ids), 256, ids, session(number))


def test_reuse_is_that_of_a_cache_that_forgets_the_oldest():
    arrivals = [*turns(6, 5, 4, common=2)]
    random.Random(0).shuffle(arrivals)
    prompts = Traffic.of(arrivals).prompts
    for size in range(50):
        cache, hits = OrderedDict(), 0
        for arrival in arrivals:
            hits += sum(block in cache for block in arrival.hash_ids)
            for block in reversed(arrival.hash_ids):
                cache[block] = cache.pop(block, None)
            while len(cache) > size:
                cache.popitem(last=False)
        assert prompts.reused(512 * size) == pytest.approx(512 * hits / len(arrivals))


@pytest.mark.parametrize("session", [int, lambda _: None, lambda _: ""], ids=["named", "unnamed", "empty"])
def test_only_what_conversations_have_in_common_is_held_once(session):
    apart, together = (Traffic.of([*turns(5, 3, 8, common, session)]) for common in (0, 6))
    assert apart.prompts.conversations == together.prompts.conversations == 5
    assert (apart.saved_tokens(4), together.saved_tokens(4)) == (0, pytest.approx(3 * 6 * 512))


def test_a_long_reply_weighs_more_in_the_batch():
    traffic = Traffic.of([Arrival(0, 100, 2, []), Arrival(0, 400, 6, [])])
    assert (traffic.tokens, traffic.longest_tokens) == ((101 + 3 * 403) / 4, 406)


def test_offload_pays_for_conversations_that_only_it_can_keep(planned, rank, tmp_path):
    """64 conversations of 128K tokens are 31 GiB whole, and under 7 GiB without their offloaded rows."""
    lines = (json.dumps(structs.asdict(arrival)) + "\n" for arrival in turns(64, 4, 256))
    (tmp_path / "w.jsonl").write_text("".join(lines))
    result = planned("--gpu", "h100", "--workload", tmp_path / "w.jsonl", model=rank)
    stock, offloaded = result["stock"], result["offloaded"]
    assert result["context"] == 259 * 512 + 256 and result["pays"]
    assert (stock["reused_share"], offloaded["reused_share"]) == (0, pytest.approx(0.75, abs=0.01))
    # Stock computes every prompt anew, and the benchmark timed such a prompt.
    assert 1 / stock["requests_per_second"] == pytest.approx(
        MEASURED.stock.first_token_seconds["roomy"], 0.05
    )
    assert offloaded["tokens_per_second"] == pytest.approx(256 * offloaded["requests_per_second"])


def test_the_host_pool_remembers_conversations_whose_keys_overflow_the_gpu(planned, rank, tmp_path):
    """Each has 0.38 GiB of rows and 0.1 GiB of keys and ratio-128 rows, and the GPU's pool has 25 GiB."""
    lines = (json.dumps(structs.asdict(arrival)) + "\n" for arrival in turns(320, 2, 256))
    (tmp_path / "w.jsonl").write_text("".join(lines))
    flags = ("--gpu", "h100", "--workload", tmp_path / "w.jsonl")
    roomy, only_rows = planned(*flags, model=rank), planned(*flags, "--host-gib", 320 * 0.4, model=rank)
    assert roomy["offloaded"]["reused_share"] == pytest.approx(0.5, abs=0.01) and roomy["pays"]
    assert '"remember": true' in " ".join(roomy["arguments"])
    assert 0.48 < roomy["host_pool_bytes"] / GIB / 320 < 0.6
    assert (only_rows["offloaded"]["reused_share"], only_rows["pays"]) == (0, False)
    advised = planned(*flags, "--host-gib", roomy["host_pool_bytes"] / GIB, model=rank)
    assert advised["offloaded"] == roomy["offloaded"]
