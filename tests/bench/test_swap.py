"""The benchmarks' workloads and checks. Nothing here depends on a time."""

import json

import pytest

from hisparse import HisparseError
from hisparse.bench.swap.bench import SwapSettings, bench_swap
from tests.support import assert_one_line


def test_swap_misses_at_the_stated_rates_and_draws_a_plot(run, tmp_path, device):
    flags = [
        "--pool-gib",
        0.05,
        "--batch",
        2,
        "--batch",
        1,
        "--device",
        device,
        "--plot",
        tmp_path / "swap.svg",
    ]
    status, out, error = run("bench", "swap", *flags, "--json")
    assert status == 0, error
    points = json.loads(out)["points"]
    assert [point["miss_rate"] for point in points] == pytest.approx([0.05, 0.12] * 6, abs=0.005)
    assert [(point["top_k"], point["group_layers"]) for point in points[::4]] == [
        (512, 1),
        (2048, 1),
        (2048, 4),
    ]
    assert all(point["pool_bytes"] >= 0.05 * 2**30 for point in points)
    assert "torch gather" in (tmp_path / "swap.svg").read_text()


def test_swap_fails_if_the_fetch_is_broken(broken_fetch):
    with pytest.raises(HisparseError, match="ours gathered wrong bytes"):
        bench_swap(
            SwapSettings(models=("glm-5.2",), batches=(1,), miss_rates=(0.5,), pool_bytes=1, device="cpu")
        )


def test_bad_swap_flags_get_one_line(run):
    assert_one_line(run("bench", "swap", "--plot", "swap.doc"), "--plot")
    assert_one_line(run("bench", "swap", "--peer", "x.so", "--device", "cpu"), "needs a GPU")
