"""The decode benchmark's workload, arithmetic and checks. Nothing here depends on a time."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from hisparse import HisparseError
from hisparse.bench.decode.bench import DecodeBench
from hisparse.models.deepseek_v4.random_checkpoint import SMALL_MODEL
from hisparse.results.decode import DecodeSettings
from hisparse.traces.selections import Shape, from_traces
from hisparse.traces.trace import Trace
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
