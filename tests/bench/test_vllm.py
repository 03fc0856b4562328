"""The parts of `hisparse bench vllm` that need no vLLM. tests/in_vllm/test_bench.py runs it."""

import json

import msgspec
import pytest
from msgspec import structs

from hisparse.bench.vllm.model import layers_that_fit
from hisparse.cli import bench_vllm
from hisparse.layout.config import load_config
from hisparse.results.vllm import VllmResult
from tests.support import ROOT, assert_one_line

PUBLISHED = ROOT / "docs/results/vllm.json"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "needs vLLM"),  # So the default traces fit the default contexts.
        (["--context", "16K"], "do not fit a context of 4,096 rows"),
        (["--trace", "sample"], "needs 400 steps"),
        (["--", "--kv_transfer_config.kv_role=kv_both"], "cannot pass --kv_transfer_config.kv_role"),
        (["--acceptance", "0.5"], "--acceptance needs --speculative-tokens"),
        (["--speculative-tokens", "3", "--steps", "64"], "outrun a trace's 400 steps"),
        (["--plot", "gain.doc"], ".png"),
        (["--seed", "0"], "needs vLLM"),
        (["--seed", "0", "--workload", "turns"], "give one"),
        (["--workload", "missing.jsonl"], "missing.jsonl: No such file"),
        (["--seed", "0", "--steps", "32"], "--steps does not go with --workload or --seed"),
        (["--seed", "0", "--layers", "44"], "--layers is 44, but V4-Flash has 43"),
        (["--seed", "0", "--model", "glm-5.2"], "a replay takes a folder or hub name of V4"),
        (["--layers", "4"], "--layers needs --workload, --seed, or a preset of V3.2 or GLM"),
        (["--model", "deepseek-v4-pro"], "no weights for deepseek-v4-pro"),
        (["--model", "glm-5.2", "--layers", "79"], "--layers is 79, but glm-5.2 has 78"),
        (["--model", "deepseek-v3.2", "--layers", "8"], "needs vLLM"),
        (["--no-stock-offload"], "--no-stock-offload needs --workload or --seed"),
        (["--seconds", "60"], "--seconds needs --workload or --seed"),
        (["--seed", "0", "--layers", "4", "--model", "own"], "only the default model"),
        (["--seed", "0", "--", "--kv-offloading-size=4"], "cannot pass --kv-offloading-size"),
    ],
)
def test_what_cannot_run_is_refused_before_an_engine_starts(run, arguments, cause):
    assert_one_line(run("bench", "vllm", *arguments), cause)


def test_the_published_result_gives_the_table_the_plot_and_the_same_json(run, monkeypatch, tmp_path):
    monkeypatch.setattr(
        bench_vllm, "run", lambda *_: msgspec.json.decode(PUBLISHED.read_bytes(), type=VllmResult)
    )
    result = json.loads(PUBLISHED.read_text())
    assert json.loads(run("bench", "vllm", "--json")[1]) == result
    status, table, _ = run("bench", "vllm", "--plot", tmp_path / "gain.svg")
    assert status == 0 and "First token of 128K" in table and "all spilled" in table
    assert "VLLM_DEEP_GEMM_WARMUP=skip" in table
    assert "H100" in table and "held to" not in table
    for stock, ours in zip(result["stock"]["points"][:3], result["offloaded"]["points"], strict=False):
        gain = f"{ours['tokens_per_second'] / stock['tokens_per_second']:.2f}x"
        assert any(
            f"{stock['batch']}/{ours['batch']}" in line and gain in line for line in table.splitlines()
        )
        assert gain in (tmp_path / "gain.svg").read_text()
        assert gain in (ROOT / "docs/vllm.md").read_text()


def test_a_card_that_was_held_is_named_so(run, monkeypatch, tmp_path):
    result = msgspec.json.decode(PUBLISHED.read_bytes(), type=VllmResult)
    result = structs.replace(result, settings=structs.replace(result.settings, gpu_bytes=77 << 30))
    monkeypatch.setattr(bench_vllm, "run", lambda *_: result)
    table = run("bench", "vllm", "--plot", tmp_path / "gain.svg")[1]
    assert "held to 77.0 GiB" in table and "held to 77.0 GiB" in (tmp_path / "gain.svg").read_text()


def test_a_result_without_the_later_keys_opens_whole():
    text = PUBLISHED.with_stem("vllm-h100").read_text()
    stored, read = json.loads(text), msgspec.json.decode(text, type=VllmResult)
    settings = stored["settings"] | {"layers": None, "speculative_tokens": 0, "acceptance": 0.7}
    later = {"builtin": None, "builtin_failure": None, "settings": settings}
    assert "builtin" not in stored and json.loads(msgspec.json.encode(read)) == stored | later


def test_a_third_side_gets_a_table_of_its_own(run, monkeypatch):
    result = msgspec.json.decode(PUBLISHED.read_bytes(), type=VllmResult)
    halved = [
        structs.replace(p, batch=7, tokens_per_second=p.tokens_per_second / 2)
        for p in result.offloaded.points
    ]
    result = structs.replace(result, builtin=structs.replace(result.offloaded, points=halved[:6]))
    monkeypatch.setattr(bench_vllm, "run", lambda *_: result)
    _, _, table = run("bench", "vllm")[1].partition("Against vLLM's own HiSparse")
    assert any("7/171" in line and "2.00x" in line for line in table.splitlines())


@pytest.mark.parametrize(("preset", "layer_gb"), [("glm-5.2", 1.44), ("deepseek-v3.2", 1.67)])
def test_as_many_layers_fit_as_leave_half_of_the_card(preset, layer_gb):
    """A layer has 33 experts of 3 x 2,048 x 6,144 or 7,168 bytes, and about 0.2 GB of attention."""
    assert layers_that_fit(preset, 80 * 10**9) == pytest.approx(40 / layer_gb, abs=2)
    assert layers_that_fit(preset, 10**12) == load_config(preset).values["num_hidden_layers"]
