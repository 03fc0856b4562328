"""The decode benchmark's workload, arithmetic and checks. Nothing here depends on a time."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hisparse import CapacityError, HisparseError, load_layout
from hisparse.bench.decode.bench import DecodeBench
from hisparse.bench.decode.budget import Budget
from hisparse.bench.decode.equal_time import at_equal_time
from hisparse.bench.decode.rig import Rig
from hisparse.kernels import backend
from hisparse.models.deepseek_v4.random_checkpoint import SMALL_MODEL
from hisparse.results.decode import DecodeSettings
from hisparse.traces.selections import Shape, from_traces
from hisparse.traces.trace import Trace
from hisparse.units import GIB, MIB
from tests.support import TINY_MODEL, assert_one_line


@pytest.fixture
def files(tmp_path):
    """A config, and a trace in which 2 of the 16 rows of a step are new."""
    model, trace = tmp_path / "config.json", tmp_path / "trace.npz"
    model.write_text(json.dumps(SMALL_MODEL | TINY_MODEL | {"index_topk": 16, "num_experts_per_tok": 2}))
    topk = (2 * np.arange(100)[:, None, None] + np.arange(16)).repeat(2, 1)
    np.savez(trace, topk=topk, rows=np.full(100, 256))
    return model, trace


def small(files, **changes):
    given = {"experts": 4, "contexts": (4096,), "gpu_bytes": 2 << 20, "host_bytes": 1 << 26, "samples": 3}
    return DecodeSettings(model=str(files[0]), traces=(str(files[1]),), **given | changes)


@pytest.mark.long
def test_decode_reports_every_figure_and_draws_a_plot(run, files, tmp_path, device, monkeypatch):
    monkeypatch.setattr("hisparse.cli.bench_decode.DecodeSettings", partial(DecodeSettings, samples=3))
    flags = ["--trace", files[1], "--context", "2K", "--gpu-gib", 0.0008, "--host-gib", 0.02, "--experts", 4]
    status, out, error = run(
        "bench", "decode", files[0], *flags, "--device", device, "--plot", tmp_path / "d.svg"
    )
    assert status == 0, error
    for words in (
        "no reuse",
        "100.0%",
        "12.5%",
        "no fetch",
        "First token",
        "Pinning",
        "Under LRU",
        "indexer",
        "whole step",
    ):
        assert words in out
    assert "Concurrent requests" in (tmp_path / "d.svg").read_text()


@pytest.mark.long
def test_decode_runs_the_largest_batches_that_the_planner_allows(run, files):
    result = DecodeBench(small(files, host_bytes=1 << 20, first_token=False, device="cpu")).run()
    (comparison,) = result.comparisons
    flags = ["--context", 4096 + 512, "--gpu-gib", 2 / 1024, "--host-gib", 1 / 1024, "--json"]
    plan = json.loads(run("plan", files[0], *flags)[1])
    assert (comparison.resident.batch, comparison.offloaded.batch, comparison.limited_by) == (
        plan["max_requests_resident"],
        plan["max_requests_offloaded"],
        plan["limited_by"],
    )
    rates = {point.selections: point.miss_rate for point in result.points if point.offload == "always"}
    assert rates["traces"] == pytest.approx(2 / 16, abs=0.02) and rates["no reuse"] > 0.85
    assert (result.lru.batch, result.lru.miss_rate) == (comparison.offloaded.batch, 2 / 16)
    indexer, *_, whole = result.resident_step
    keys = 2 * comparison.resident.batch * 4096 // 4  # Two layers, with 16 e4m3 and a float32 a key.
    assert 20 * keys <= indexer.bytes < 21 * keys and indexer.operations == indexer.bytes // 20 * 2 * 32 * 16
    assert whole.microseconds == comparison.resident.step.median


@pytest.mark.long
def test_decode_with_fp4_keys_reads_68_bytes_a_key_and_gives_the_planner_its_costs(run, files, monkeypatch):
    monkeypatch.setattr("hisparse.cli.bench_decode.DecodeSettings", partial(DecodeSettings, samples=3))
    model, trace = files
    model.write_text(json.dumps(json.loads(model.read_text()) | {"index_head_dim": 128}))
    flags = ["--trace", trace, "--context", "2K", "--gpu-gib", 0.0012, "--key-format", "fp4"]
    more = ["--host-gib", 0.02, "--experts", 4, "--no-first-token", "--device", "cpu", "--json"]
    (saved := model.with_name("decode.json")).write_text(run("bench", "decode", model, *flags, *more)[1])
    result = json.loads(saved.read_text())
    indexer = result["resident_step"][0]
    assert result["version"] == 2 and indexer["operations"] * 68 == indexer["bytes"] * 2 * 32 * 128
    same, other = (
        " ".join(run("plan", model, *own, "--costs", saved)[1].split()) for own in (flags, flags[:-2])
    )
    assert "Step costs are fitted" in same and "keys does" not in same and "one of fp4 keys does" in other


def test_the_gains_follow_from_the_steps_and_the_offloaded_side_fetches_its_misses(files, monkeypatch):
    """The steps are real, but their times are given: 10 ms, and for each request 1, or 1.5 with a fetch."""
    real_step, real_copy, copied, fetched = Rig.step, backend.TORCH.copy_rows, [], {}

    def copy_rows(source, target, source_slots, target_slots, counts=None, **options):
        copied.append(0 if counts is None else int(counts.sum()))
        real_copy(source, target, source_slots, target_slots, counts, **options)

    def step(rig, rows):
        copied.clear()
        real_step(rig, rows)
        fetched.setdefault((rig.cache.settings.offload, batch := rows.shape[1]), sum(copied))
        return 10_000 + batch * (1500 if sum(copied) else 1000)

    monkeypatch.setattr(backend, "TORCH", backend.TORCH._replace(copy_rows=copy_rows))
    monkeypatch.setattr(Rig, "step", step)
    settings = small(files, contexts=(2048, 4096), gpu_bytes=840_000, samples=2, policy="lru", device="cpu")
    found = DecodeBench(settings).compare(2048)
    assert (found.resident.batch, found.offloaded.batch, found.limited_by) == (5, 7, "gpu")
    assert (fetched["never", 5], fetched["always", 7]) == (0, 7 * 2 * 2)  # Two new rows in two layers.
    assert found.offloaded.miss_rate == 2 / 16
    assert found.offloaded.tokens_per_second == pytest.approx(7 / 0.0205)
    assert (found.speedup, found.share_of_no_fetch) == pytest.approx((7 / 20.5 / (5 / 15), 17 / 20.5))
    equal = found.equal_time  # A fourth request would take 16 ms.
    assert (equal.batch, equal.speedup) == (3, pytest.approx(3 / 14.5 / (5 / 15)))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ({1: 11, 10: 18, 40: 30, 90: 99}, (15, 750)),
        ({1: 11, 10: 21, 40: 20, 90: 99}, (40, 2000)),
        ({1: 11, 10: 12, 40: 16}, (40, 2500)),
        ({1: 21, 10: 22}, None),
    ],
)
def test_equal_time_is_the_largest_batch_within_the_resident_step(steps, expected):
    def point(batch, ms):
        step = SimpleNamespace(median=1000 * ms)
        return SimpleNamespace(batch=batch, step=step, tokens_per_second=1000 * batch / ms)

    found = at_equal_time(point(10, 20), [point(*pair) for pair in steps.items()])
    assert (found and (found.batch, found.tokens_per_second)) == expected
    assert not found or found.speedup == expected[1] / 500


@pytest.mark.parametrize(
    ("card", "asked", "available", "expected"),
    [
        (56, None, 1000, (45, 800, "gpu")),
        (56, None, 100, (45, 80, "host")),
        (56, 500, 100, (45, 80, "host")),
        (56, 20, 100, (45, 20, "host")),
        (None, None, 100, (24, 80, "gpu")),
        (None, 500, 10, (24, 500, "gpu")),
    ],
)
def test_a_whole_card_keeps_a_margin_and_the_host_limits_it(monkeypatch, card, asked, available, expected):
    monkeypatch.setattr("hisparse.bench.decode.budget.available_host_bytes", lambda: available * GIB)
    settings = DecodeSettings(host_bytes=asked and asked * GIB)
    budget = Budget.of(load_layout("deepseek-v4-flash"), settings, card and card * GIB)
    assert (budget.gpu_bytes / GIB, budget.host_bytes / GIB, budget.largest(1 << 17, "always")[1]) == expected


def test_both_light_caches_fit_a_whole_card_and_one_without_room_is_refused():
    """A resident request of 512K tokens takes nearly 2 GiB."""
    roomy, full = (Budget.of(load_layout("deepseek-v4-flash"), DecodeSettings(), n * GIB) for n in (56, 4))
    assert [cache.max_requests for cache in roomy.light(1 << 19)] == [11, 11]
    with pytest.raises(CapacityError, match="of the gpu pool"):
        full.largest(1 << 15, "never")


@pytest.mark.long
def test_decode_fills_what_the_built_model_leaves_of_a_card_unless_given_a_size(run, files, monkeypatch):
    def report(*more):
        flags = ["--trace", files[1], "--context", "2K", "--experts", 4, "--no-first-token"]
        status, out, error = run("bench", "decode", files[0], *flags, "--device", "cpu", *more)
        assert status == 0, error
        return " ".join(out.split())

    free = iter([(4 * GIB + size) // 7 * 8 for size in (64 * MIB, MIB + 7)])  # Before the weights, and after.
    monkeypatch.setattr("hisparse.bench.decode.bench.free_card_bytes", lambda device: next(free))
    monkeypatch.setattr("hisparse.bench.decode.budget.available_host_bytes", lambda: 640 << 10)
    monkeypatch.setattr("hisparse.cli.bench_decode.DecodeSettings", partial(DecodeSettings, samples=2))
    out = report()
    assert "leaves 1.0 MiB for the cache, and the host pool may take 512.0 KiB" in out
    assert "The host pool sets the batch" in out and "Within the resident" in out
    settings = json.loads(report("--gpu-gib", 1 / 2048, "--json"))["settings"]
    assert (settings["gpu_bytes"], settings["host_bytes"], settings["whole_card"]) == (MIB // 2, None, False)


def test_a_cpu_is_no_card_to_fill(files):
    with pytest.raises(CapacityError, match="of the gpu pool"):
        DecodeBench(small(files, gpu_bytes=1000, whole_card=True, device="cpu"))


def test_decode_fails_if_the_fetch_is_broken(files, broken_fetch):
    with pytest.raises(HisparseError, match="read wrong bytes"):
        DecodeBench(small(files, device="cpu")).compare(4096)


def test_a_stretched_trace_keeps_its_repeats_and_spans_the_context():
    topk = np.stack([np.random.default_rng(step // 2).permutation(100)[:10] for step in range(6)])[:, None]
    steps = list(from_traces([Trace(topk, np.full(6, 100))], Shape(1, 1, 10, 750, torch.device("cpu")), 6))
    assert [rows[0, 0].tolist() for rows in steps] == [sorted(row * 15 // 2) for row in topk[:, 0]]


def test_bad_decode_flags_get_one_line(run, files):
    model, trace = files
    assert_one_line(run("bench", "decode", "--plot", "decode.doc"), "--plot")
    assert_one_line(run("bench", "decode", "--trace", trace), "each select 512 rows")
    assert_one_line(run("bench", "decode", "--context", "4K"), "do not fit")
    assert_one_line(run("bench", "decode", "--gpu-gib", 0.01), "of the gpu pool")
    assert_one_line(run("bench", "decode", "glm-5.2"), "only DeepSeek-V4")
    (dense := model.with_name("dense.json")).write_text(
        model.read_text().replace("[0, 4, 128, 4]", "[0, 0, 0, 0]")
    )
    assert_one_line(run("bench", "decode", dense), "nothing to offload")
    assert_one_line(run("bench", "decode", model, "--experts", 1), "takes 2 experts")
