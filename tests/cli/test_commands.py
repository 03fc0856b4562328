import json
import zipfile

import numpy as np
import pytest
import torch

from hisparse.traces.trace import load_trace
from hisparse.units import MIB
from tests.support import SMALL_V4, assert_one_line, run_python

SMALL_DEMO = ["demo", "--layers", 4, "--requests", 1, "--context", "8K", "--steps", 2, "--device", "cpu"]


@pytest.fixture
def run_json(run):
    def run_json(*arguments):
        status, out, error = run(*arguments, "--json")
        assert status == 0, error
        return json.loads(out)

    return run_json


def lru_miss_rates(trace, k, hot_rows):
    """A dictionary in order of use, oldest first."""
    rates = []
    for layer in trace.topk.transpose(1, 0, 2):
        hot, misses = {}, []
        for selected, rows in zip(layer[:, :k].tolist(), trace.rows.tolist(), strict=True):
            hot[rows - 1] = None
            hits, fetched = (
                [row for row in selected if row in hot],
                [row for row in selected if row not in hot],
            )
            for row in fetched + hits:
                hot[row] = hot.pop(row, None)
            hot = dict.fromkeys(list(hot)[-hot_rows:])
            misses.append(len(fetched))
        rates.append(np.mean(misses[64:]) / k)
    return rates


@pytest.mark.long_except("flash", "glm")
@pytest.mark.parametrize(
    ("model", "k", "hot_rows"),
    [
        ("deepseek-v4-flash", 512, 1024),
        ("deepseek-v4-pro", 512, 512),
        ("deepseek-v3.2", 256, 1000),
        ("glm-5.2", 512, 1024),
    ],
)
def test_replay_misses_as_a_plain_lru_does(run_json, device, model, k, hot_rows):
    result = run_json(
        "replay",
        "sample",
        "--policy",
        "lru",
        "--model",
        model,
        "--top-k",
        k,
        "--hot-rows",
        hot_rows,
        "--device",
        device,
    )
    expected = lru_miss_rates(load_trace("sample"), k, hot_rows)
    assert result["miss_rate_by_layer"] == pytest.approx(expected, abs=0.003)
    assert result["miss_rate"] == pytest.approx(np.mean(expected), abs=0.003)
    assert (result["wrong_rows"], result["checked_rows"]) == (0, 160 * 2 * k)


def test_the_default_policy_misses_less_than_lru(run_json, device):
    result = run_json("replay", "sample", "--device", device)
    assert (result["policy"], result["wrong_rows"]) == ("decayed", 0)
    assert result["miss_rate"] < 0.96 * np.mean(lru_miss_rates(load_trace("sample"), 512, 1024))


def test_replay_follows_a_trace_that_starts_empty_stalls_and_jumps(run_json, tmp_path):
    rows = np.array([0, 0, 1, 1, 3, 3, 3, 900, 901], dtype=np.uint16)
    selected = [[-1, -1], [-1, -1], [0, -1], [0, -1], [2, 1], [0, 2], [1, 0], [899, 400], [900, 400]]
    np.savez(
        tmp_path / "odd.npz", rows=rows, topk=np.asfortranarray(np.repeat(np.array(selected)[:, None], 3, 1))
    )
    for model, layers in (("deepseek-v4-flash", 3), ("glm-5.2", 6)):
        result = run_json("replay", tmp_path / "odd.npz", "--policy", "lru", "--model", model)
        assert (result["wrong_rows"], result["checked_rows"], result["miss_rate"]) == (0, 12 * layers, 1 / 12)


def test_replay_and_demo_fail_if_the_fetch_is_broken(run, broken_fetch):
    status, out, error = run("replay", "sample", "--device", "cpu", "--json")
    assert status == 1 and json.loads(out)["wrong_rows"] > 1000 and "wrong rows" in error
    status, out, error = run(*SMALL_DEMO)
    assert status == 1 and "OUTPUTS DIFFER" in out and "differs" in error


@pytest.mark.long
def test_the_demo_needs_no_arguments_and_prints_only_json():
    process = run_python("-m", "hisparse", "demo", "--json")
    result = json.loads(process.stdout)
    resident, offloaded = result["resident"], result["offloaded"]
    assert process.returncode == 0 and result["identical"] and "decoding" in process.stderr
    assert result["real_dimensions"] == torch.cuda.is_available()
    assert offloaded["gpu_bytes_per_request"] < 0.6 * resident["gpu_bytes_per_request"]
    assert 0.5 < offloaded["hit_rate"] < 1 and offloaded["tokens_per_second"] > 0


@pytest.mark.long_except("table")
@pytest.mark.parametrize("flags", [["--json"], []], ids=["json", "table"])
def test_a_full_disk_under_the_output_gets_one_line(flags):
    with open("/dev/full", "w") as full:
        done = run_python("-m", "hisparse", "plan", "glm-5.1", "--context", "1K", *flags, stdout=full)
    assert_one_line((done.returncode, "", done.stderr), "No space left")


def test_plan_gives_flashs_figures(run_json):
    result = run_json("plan", "deepseek-v4-flash", "--context", "128K", "--gpu-gib", 24, "--host-gib", 500)
    assert result["gpu_bytes_resident"] == pytest.approx(496 * MIB, rel=0.01)
    assert 124 * MIB < result["gpu_bytes_offloaded"] < 135 * MIB
    assert result["host_bytes"] == 21 * 32768 * 592
    assert (result["max_requests_resident"], result["max_requests_offloaded"], result["limited_by"]) == (
        49,
        188,
        "gpu",
    )
    result = run_json("plan", "deepseek-v4-flash", "--context", "131,072", "--host-gib", 1.5)
    assert (result["max_requests_resident"], result["max_requests_offloaded"], result["limited_by"]) == (
        None,
        3,
        "host",
    )


def test_tables_show_the_figures_and_keep_names_as_text(run, tmp_path):
    path = tmp_path / "[bold]\x1b[2J:smile:.json"
    path.write_text(json.dumps(SMALL_V4))
    assert "[bold]\\x1b[2J:smile:.json" in run("plan", path, "--context", 1000)[1]
    assert "388.5 MiB" in run("plan", "deepseek-v4-flash", "--context", "128K")[1]
    assert "163,840 rows checked, 0 wrong" in run("replay", "sample")[1]
    assert "identical" in run(*SMALL_DEMO)[1]
    status, out, _ = run()
    assert status == 0 and "replay" in out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("plan", "Missing argument"),
        ("plan glm-5.1", "--context"),
        ("plan glm-5.1 --context 0", "positive number of tokens"),
        ("plan glm-5.1 --context 1,5K", "positive number of tokens"),
        ("plan glm-5.1 --context 1,0000", "positive number of tokens"),
        ("plan glm-5.1 --context 1M", "202,752 positions"),
        ("plan glm-5.1 --context 1K --gpu-gib nan", "--gpu-gib"),
        ("plan glm-5.1 --context 1K --host-gib -1", "--host-gib"),
        ("plan glm-5.1 --context 1K --hot-rows 5", "can select 2,048"),
        ("plan nothing --context 1K --json", "'nothing' is not"),
        ("replay missing.npz", "No such file"),
        ("replay sample --policy fifo", "--policy"),
        ("replay sample --top-k 513", "512 columns"),
        ("replay sample --hot-rows 100000", "hot_rows"),
        ("replay sample --warmup 160", "160 steps"),
        ("replay sample --device tpu", "'tpu'"),
        ("replay sample --device cuda:99", "cuda:99"),
        ("demo --layers 44", "has 43"),
        ("demo --requests 1000000", "is available"),
        ("demo --fast", "--fast"),
        ("train", "train"),
    ],
)
def test_a_bad_flag_gets_one_line(run, command, cause):
    assert_one_line(run(*command.split()), cause)


GOOD = {"topk": np.array([[[0, 1]], [[2, 1]]]), "rows": np.array([2, 3])}


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"topk": GOOD["topk"]}, "no array 'rows'"),
        (GOOD | {"version": 2}, "version 2"),
        (GOOD | {"topk": GOOD["topk"] * 1.0}, "not float64"),
        (GOOD | {"topk": GOOD["topk"].astype(object)}, "not object"),
        (GOOD | {"topk": GOOD["topk"][0]}, "[steps, layers, k]"),
        (GOOD | {"topk": GOOD["topk"][:, :0]}, "non-empty"),
        (GOOD | {"rows": np.array([3])}, "2 steps, but rows has 1"),
        (GOOD | {"rows": np.array([4, 3])}, "decreases at step 1"),
        (GOOD | {"rows": np.array([2, 2])}, "step 1, layer 0 selects row 2 of 2"),
        (GOOD | {"rows": np.array([2, 1 << 40])}, "rows must lie"),
        (GOOD | {"rows": np.array([2, 1 << 20])}, "positions"),
        (GOOD | {"topk": GOOD["topk"] - 2}, "row -2"),
        (GOOD | {"topk": GOOD["topk"] * 0}, "twice"),
        (GOOD | {"topk": GOOD["topk"].repeat(22, 1)}, "22 layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_trace_gets_one_line(run, tmp_path, arrays, cause):
    np.savez(tmp_path / "trace.npz", **arrays)
    assert_one_line(run("replay", tmp_path / "trace.npz"), cause)


def test_a_damaged_or_oversized_trace_gets_one_line(run, tmp_path):
    path = tmp_path / "trace.npz"
    np.savez(path, **GOOD)
    path.write_bytes(path.read_bytes()[:-30])
    assert_one_line(run("replay", path), "not a readable .npz")
    assert_one_line(run("replay", tmp_path), "directory")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("topk.npy", b"\x93NUMPY\x01\x00\x04\x00{((\n")
    assert_one_line(run("replay", path), "header of topk")
    with zipfile.ZipFile(path, "w") as archive, archive.open("topk.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<i4", "fortran_order": False, "shape": (1 << 20,) * 3}
        )
    assert_one_line(run("replay", path), "the limit is 1.0 GiB")


@pytest.mark.parametrize("script", ["example.py", "example_connector.py"])
def test_the_examples_run(script):
    process = run_python(f"scripts/{script}")
    assert process.returncode == 0, process.stderr
    assert "every row was right" in process.stdout
