"""The planner's costs against measured results, and its advice against arithmetic and the real cache."""

import json
import re
import runpy

import msgspec
import numpy as np
import pytest
from msgspec.structs import astuple

from hisparse import CacheSettings, KVManager, load_layout
from hisparse.planner import defaults
from hisparse.planner.fetch import FetchCost
from hisparse.planner.step import StepCost
from hisparse.results.decode import DecodeResult
from hisparse.results.swap import SwapResult
from hisparse.results.vllm import VllmResult
from hisparse.units import GIB
from scripts import fit_planner
from scripts.fit_planner import DECODE, SWAP, VLLM
from tests.caches import admit_until_refused
from tests.support import SMALL_V4, assert_one_line

FLASH = "deepseek-v4-flash"


def test_fetch_times_are_within_a_quarter_at_points_that_were_left_out_of_the_fit():
    errors = fit_planner.fetch_errors(fit_planner.read(SWAP, SwapResult).points)
    assert max(errors.point_left_out, errors.batch_left_out) < 0.25


def test_step_times_are_within_15_percent_at_a_context_that_was_left_out_of_the_fit():
    decode = fit_planner.read(DECODE, DecodeResult)
    assert fit_planner.step_errors(decode.points, load_layout(FLASH), defaults.FETCH).usual < 0.15


def test_the_default_costs_are_the_fit_to_the_published_results(tmp_path):
    """If not, run scripts/fit_planner.py."""
    source = fit_planner.defaults_source(
        fit_planner.read(SWAP, SwapResult),
        fit_planner.read(DECODE, DecodeResult),
        fit_planner.read(VLLM, VllmResult),
    )
    (tmp_path / "fitted.py").write_text(source)
    fitted = runpy.run_path(tmp_path / "fitted.py")
    assert (fitted["MOST_REQUESTS"], fitted["CONTEXTS"]) == (defaults.MOST_REQUESTS, defaults.CONTEXTS)
    costs = [*defaults.FETCH, defaults.STEP, defaults.VLLM]
    for kept, found in zip(costs, [*fitted["FETCH"], fitted["STEP"], fitted["VLLM"]], strict=True):
        assert [*astuple(kept)] == [
            x if isinstance(x, str) else pytest.approx(x, 0.02) for x in astuple(found)
        ]


@pytest.fixture
def plan(run, tmp_path, monkeypatch):
    """Plans with round default costs, and a trace in which every step brings 1 row in 8 that is new."""
    fetch = FetchCost(top_k=512, row_bytes=584, latency_us=6, select_ns=0.5, link_gb_per_second=30)
    monkeypatch.setattr(defaults, "FETCH", [fetch])
    monkeypatch.setattr(defaults, "STEP", StepCost(11, 0.7, 7, 0.06, 0.5, overlap=0.2, exposed=0.4))
    np.savez(tmp_path / "t.npz", topk=np.arange(96)[:, None, None] + np.arange(8), rows=np.full(96, 900))

    def plan(*flags, model=FLASH):
        return run("plan", model, "--trace", tmp_path / "t.npz", *flags)

    return plan


def forecast_of(outcome):
    assert outcome[0] == 0, outcome[2]
    return json.loads(outcome[1])["forecast"]


BUDGET = ["--context", "128K", "--gpu-gib", 24]
STEP_COSTS = ["--step-ms", 10, "--request-ms", 0.1]


def test_the_forecast_follows_from_given_costs_by_hand(plan, run):
    costs = ["--step-ms", 10, "--request-ms", 0.1, "--link-gb-per-second", 2, "--overlap", 0]
    result = json.loads(plan(*BUDGET, *costs, "--json")[1])
    forecast = result.pop("forecast")
    assert result == json.loads(run("plan", FLASH, *BUDGET, "--json")[1])
    option = next(option for option in forecast["curve"] if option["hot_rows"] == 1024)
    load, token_bytes = option["load"], 21 * 64 * 584
    assert option["miss_rate"] == {"decayed": 1 / 8, "lru": 1 / 8, "belady": 1 / 8}
    assert (load["requests"], option["fetched_bytes_per_token"]) == (188, token_bytes)
    assert option["host_pool_bytes"] == 188 * 21 * 32768 * 592
    assert load["fetch_ms"] == pytest.approx(188 * token_bytes / 2e6, rel=0.03)  # Resolving adds the rest.
    assert load["step_ms"] == pytest.approx(10 + 18.8 + load["fetch_ms"])
    assert load["host_to_device_gb_per_second"] == pytest.approx(
        load["tokens_per_second"] * token_bytes / 1e9
    )
    assert load["device_to_host_gb_per_second"] == pytest.approx(load["tokens_per_second"] * 21 * 146 / 1e9)
    assert forecast["resident"]["tokens_per_second"] == pytest.approx(49 / 0.0149)
    assert not forecast["pays"] and option["pays_from_requests"] is None
    assert "does not pay. At best it gives 0.5" in plan(*BUDGET, *costs)[1]
    # With the fetch hidden, n / (10 + 0.1 n) first passes 1.05 x 49 / 14.9 at n = 53.
    forecast = forecast_of(plan(*BUDGET, *costs[:4], "--overlap", 1, "--json"))
    assert forecast["pays"] and forecast["best"]["pays_from_requests"] == 53
    assert not any("Step costs" in sentence for sentence in forecast["assumed"])


def test_the_sample_trace_gets_the_speedup_that_the_benchmark_measured(run, tmp_path):
    measured = msgspec.json.decode(DECODE.read_bytes(), type=DecodeResult)
    (comparison,) = [item for item in measured.comparisons if item.context == 1 << 17]
    flags = [
        "--context",
        "128K",
        "--gpu-gib",
        measured.settings.gpu_bytes / GIB,
        "--plot",
        tmp_path / "p.svg",
    ]
    flags += ["--max-requests", comparison.offloaded.batch, "--costs", DECODE, "--costs", SWAP]
    status, out, _ = run("plan", FLASH, "--trace", "sample", *flags)
    assert status == 0 and float(re.search(r"reaches (\S+)x", out)[1]) == pytest.approx(
        comparison.speedup, 0.1
    )
    assert f"fitted to {SWAP}" in out and "Assumed: Step" not in out and "Assumed: Requests miss" in out
    assert all(words in (tmp_path / "p.svg").read_text() for words in ("Belady", "pays from", "GB/s"))


@pytest.mark.parametrize("host", [[], ["--host-gib", 0.02]])
def test_the_real_cache_admits_the_recommended_load_and_no_more(plan, tmp_path, host):
    (model := tmp_path / "config.json").write_text(json.dumps(SMALL_V4))
    out = plan("--context", "64K", "--gpu-gib", 0.03, *host, *STEP_COSTS, model=model)[1]
    flags = r"--max-context 65536 --gpu-gib 0.03 --hot-rows (\d+) --host-gib (\S+) --max-requests (\d+)"
    hot_rows, gib, requests = re.search(flags, " ".join(out.split())).groups()
    settings = CacheSettings(
        max_requests=int(requests),
        max_tokens=1 << 16,
        gpu_bytes=int(0.03 * GIB),
        host_bytes=int(float(gib) * GIB),
        hot_rows=int(hot_rows),
    )
    with KVManager(load_layout(model), settings, "cpu") as cache:
        for request in range(int(requests)):
            cache.admit(request, 1 << 16)
    settings = msgspec.structs.replace(settings, max_requests=int(requests) + 1)
    with KVManager(load_layout(model), settings, "cpu") as cache:
        admitted, refusal = admit_until_refused(cache, 1 << 16)
        # The spare line's own tables may take the place of one request.
        assert int(requests) - 1 <= admitted <= int(requests) and refusal.pool != "requests"
        assert f"the {'host' if host else 'GPU'} pool allows" in out


def test_requests_beyond_the_host_pool_are_priced_with_their_tables(plan):
    flags = ("--context", 8192, "--gpu-gib", 4, "--host-gib", 1, "--hot-rows", 4096, "--json")
    curve = json.loads(plan(*flags, model="deepseek-v3.2")[1])["forecast"]["curve"]
    (requests,) = [option["load"]["requests"] for option in curve if option["hot_rows"] == 4096]
    budgets = {"gpu_bytes": 4 * GIB, "host_bytes": GIB, "hot_rows": 4096}
    settings = CacheSettings(max_requests=requests, max_tokens=8192, **budgets)
    with KVManager(load_layout("deepseek-v3.2"), settings, "cpu") as cache:
        assert admit_until_refused(cache, 8192)[0] == requests


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--context", "2K"], "does not pay"),
        ([*BUDGET, "--max-requests", 40], "Within --max-requests, no more"),
        ([*BUDGET, "--host-gib", 0.1], "Within the host pool, no more"),
        (["--context", "128K", "--gpu-gib", 0.3], "pays from the first request"),
        (["--context", "128K"], "Assumed: The GPU has 24.0 GiB"),
        ([*BUDGET, "--hot-rows", 1111], "1,111  "),
        ([*BUDGET, "--kv-format", "bfloat16"], "1,024-byte rows was not timed"),
    ],
)
def test_the_verdict_names_its_reason(plan, flags, words):
    assert words in plan(*flags)[1]


@pytest.mark.parametrize(
    ("rows", "context", "conclusive"), [(8, "128K", False), (8, 32, True), (65, "128K", True)]
)
def test_a_history_that_fits_the_hot_buffer_says_nothing_of_a_longer_one(
    run, tmp_path, rows, context, conclusive
):
    np.savez(trace := tmp_path / "t.npz", topk=np.tile(np.arange(8), (200, 1, 1)), rows=np.full(200, rows))
    forecast = forecast_of(run("plan", FLASH, "--trace", trace, "--context", context, "--json"))
    assert forecast["conclusive"] == conclusive


@pytest.mark.parametrize("steps", [1, 95])
def test_a_short_trace_gets_figures_but_no_verdict(plan, run, tmp_path, steps):
    short = tmp_path / "short.npz"
    np.savez(short, topk=np.tile(np.arange(8), (steps, 1, 1)), rows=np.full(steps, 900))
    status, out, _ = run("plan", FLASH, "--trace", short, *BUDGET)
    assert status == 0 and "No verdict" in out and "Belady" in out
    assert not re.search("Offload (pays|does not)|Recommended", out)
    assert not forecast_of(run("plan", FLASH, "--trace", short, "--json"))["conclusive"]
    assert forecast_of(plan("--trace", short, "--json"))["conclusive"]


def test_a_plot_needs_no_request_to_fit_without_offload_and_keeps_a_name_as_text(plan, tmp_path):
    (model := tmp_path / "$\\a{$.json").write_text(json.dumps(SMALL_V4))
    assert plan("--context", "64K", "--gpu-gib", 0.002, "--plot", tmp_path / "p.svg", model=model)[0] == 0
    assert "$\\a{$" in (drawn := (tmp_path / "p.svg").read_text()) and "from the first request" in drawn


def test_another_model_fetches_by_its_own_groups_and_is_told_whose_steps_are_assumed(plan):
    forecast = forecast_of(plan(*BUDGET, "--link-gb-per-second", 1, "--json", model="glm-5.2"))
    load = forecast["best"]["load"]
    assert load["fetch_ms"] == pytest.approx(load["requests"] * 78 * 256 * 656 / 1e6, rel=0.02)
    assert "another model" in " ".join(forecast["assumed"])


def test_v41_fetches_for_each_of_its_selections_and_writes_its_shared_rows_once(plan):
    best = forecast_of(plan(*BUDGET, "--json", model="deepseek-v4.1-flash"))["best"]
    load = best["load"]
    assert best["fetched_bytes_per_token"] == 8 * 64 * 584
    assert load["device_to_host_gb_per_second"] == pytest.approx(load["tokens_per_second"] * 2.5 * 584 / 1e9)


def test_another_models_step_times_give_no_verdict(plan):
    out = plan(*BUDGET, model="glm-5.2")[1]
    assert "No verdict: the step times are another model's" in out
    assert not re.search("Offload (pays|does not)|Recommended|would pay", out)
    assert "Offload pays" in plan(*BUDGET, *STEP_COSTS, model="glm-5.2")[1]


def test_a_batch_beyond_those_timed_is_called_an_extrapolation(plan):
    out = plan("--context", "128K", "--gpu-gib", 64)[1]
    assert "by extrapolation" in out and f"Extrapolated: Batches of up to {defaults.MOST_REQUESTS}" in out
    assert "xtrapolat" not in plan(*BUDGET)[1]


@pytest.mark.parametrize(("context", "tokens"), [("1M", "1,048,576"), ("31K", "31,744")])
def test_a_context_beyond_those_timed_is_called_an_extrapolation(plan, context, tokens):
    out = plan("--context", context, "--gpu-gib", 12)[1]
    assert f"Extrapolated: Requests of 32K to 512K tokens were timed, and these have {tokens}." in out
    assert "by extrapolation" in out
    assert "xtrapolat" not in plan("--context", context, "--gpu-gib", 12, *STEP_COSTS)[1]


def test_one_output_has_one_capacity_when_the_host_is_the_limit(plan):
    """32 GiB hold 10 requests of 3.04 GiB. They leave 15.8 GiB of the GPU, for 4 whole ones of 3.8 GiB."""
    flags = ("--context", "1M", "--host-gib", 32)
    assert re.search(r"Requests that fit +6 +14 ", plan(*flags)[1])
    result = json.loads(plan(*flags, "--json")[1])
    assert (result["max_requests_offloaded"], result["max_requests_auto"]) == (10, 14)
    assert {option["load"]["requests"] for option in result["forecast"]["curve"]} == {14}


def test_each_context_gets_its_plan(plan, run):
    singles = [json.loads(plan("--context", context, "--json")[1]) for context in ("32K", "128K")]
    assert json.loads(plan("--context", "32K", "--context", "128K", "--json")[1]) == singles
    out = run("plan", FLASH, "--context", "32K", "--context", "128K")[1]
    assert "32,768 tokens" in out and "131,072 tokens" in out
    assert_one_line(plan("--context", "32K", "--context", "1M", "--plot", "p.png"), "one --context")


def test_advised_hot_buffers_have_room_for_drafts(plan):
    curve = forecast_of(plan(*BUDGET, "--speculative-tokens", 3, "--json"))["curve"]
    assert min(option["hot_rows"] for option in curve) == (4 + 1) * 512
    assert_one_line(plan(*BUDGET, "--speculative-tokens", 3, "--hot-rows", 1024), "can select 2,048")


@pytest.mark.parametrize("model", [FLASH, pytest.param("deepseek-v4.1-flash", marks=pytest.mark.long)])
def test_the_contexts_from_which_offload_saves_and_pays_are_the_first_that_do(plan, model):
    def at(tokens):
        return json.loads(plan("--context", tokens, *STEP_COSTS, "--json", model=model)[1])

    result = at("128K")
    saves, pays = result["saves_from_tokens"], result["forecast"]["pays_from_tokens"]
    below, above = at(saves - load_layout(model).page_tokens), at(saves)
    assert below["gpu_bytes_offloaded"] >= below["gpu_bytes_resident"]
    assert above["gpu_bytes_offloaded"] < above["gpu_bytes_resident"]
    assert at(pays)["forecast"]["pays"] and not at(pays // 2)["forecast"]["pays"]


def test_a_slower_saved_benchmark_gives_a_slower_fetch(plan, tmp_path):
    result = json.loads(SWAP.read_text())
    for point in result["points"]:
        point["ours"]["median"] *= 3
        point["gb_per_second"] /= 3
    (tmp_path / "slow.json").write_text(json.dumps(result, indent=1), "utf-16", newline="\r\n")
    slow, usual = (
        forecast_of(plan(*BUDGET, "--costs", path, "--json"))["curve"][0]["load"]["fetch_ms"]
        for path in (tmp_path / "slow.json", SWAP)
    )
    assert slow == pytest.approx(3 * usual)


@pytest.mark.parametrize(
    ("source", "change", "cause"),
    [
        (SWAP, lambda result: result.update(version=2), "version 2"),
        (SWAP, lambda result: result.pop("points"), "bench swap --json"),
        (SWAP, lambda result: result.update(points=result["points"][:2]), "two batch sizes"),
        (SWAP, lambda result: result["points"][3]["ours"].update(median=0), "above 0"),
        (SWAP, lambda result: result["points"][3]["ours"].update(median=float("nan")), "holds nan"),
        (DECODE, lambda result: result["points"][0].pop("batch"), "batch"),
        (DECODE, lambda result: result.update(points=[]), "offloaded steps"),
    ],
)
def test_a_bad_benchmark_result_gets_one_line(plan, tmp_path, source, change, cause):
    change(result := json.loads(source.read_text()))
    (tmp_path / "bad.json").write_text(json.dumps(result))
    assert_one_line(plan("--costs", tmp_path / "bad.json"), "bad.json", cause)


def test_bad_planner_flags_get_one_line(plan, run):
    assert_one_line(plan("--costs", SWAP, "--costs", SWAP), "a second")
    assert_one_line(plan("--costs", "missing.json"), "No such file")
    assert_one_line(plan("--step-ms", "nan"), "--step-ms")
    assert_one_line(plan("--overlap", 30), "from 0 to 1")
    assert_one_line(plan("--warmup", 96), "96 steps")
    assert_one_line(plan("--plot", "plan.doc"), "--plot")
    assert_one_line(plan("--context", "128K", "--gpu-gib", 0.1), "no request fits", "gpu pool")
    assert_one_line(plan("--context", "128K", "--gpu-gib", 0.3, "--host-gib", 0.1), "388.5 MiB of the host")
    assert_one_line(run("plan", FLASH, "--context", "1K", "--overlap", 0), "need --trace")
