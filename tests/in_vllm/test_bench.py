"""`hisparse bench vllm` on a small model. Nothing here depends on a time."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.in_vllm.engines import ENGINE, ON_GPU


@pytest.mark.long
def test_both_sides_fill_their_pools_and_ours_reads_the_right_rows(model, tmp_path):
    # Each step keeps three quarters of the last one's rows, and takes the others from far back.
    topk = (np.arange(400)[:, None, None] * 128 + np.arange(512)) % 1792
    np.savez(tmp_path / "trace.npz", topk=topk, rows=np.full(400, 1792))
    flags = [
        "--max-model-len=8192",
        "--max-num-seqs=16",
        "--max-num-batched-tokens=64",
        "--kv-cache-memory-bytes=33554432",
    ]
    flags += [
        f"--{name.replace('_', '-')}={json.dumps(ENGINE[name])}"
        for name in ("kernel_config", "gpu_memory_utilization")
    ]
    flags += ["--load-format=dummy", "--max-cudagraph-capture-size=8"] if ON_GPU else ["--enforce-eager"]
    command = [
        sys.executable,
        "-m",
        "hisparse",
        "bench",
        "vllm",
        f"--model={model}",
        "--context=7424",
        "--batch=2",
        "--steps=2",
    ]
    command += [
        f"--trace={tmp_path / 'trace.npz'}",
        "--host-gib=0.1",
        "--no-first-token",
        "--json",
        f"--log={tmp_path / 'log'}",
    ]
    done = subprocess.run([*command, "--", *flags], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr + (tmp_path / "log").read_text()[-6000:]
    result = json.loads(done.stdout)
    (stock, stock_pair), (largest, roomy, spilled) = (
        result[side]["points"] for side in ("stock", "offloaded")
    )
    assert result["version"] == 1 and result["flags"][-len(flags) :] == flags
    assert stock["limited_by"] == largest["limited_by"] == "gpu" and 2 < stock["batch"] < largest["batch"]
    assert stock_pair["batch"] == roomy["batch"] == spilled["batch"] == 2
    assert roomy["miss_rate"] == stock["miss_rate"] == 0 and spilled["miss_rate"] == pytest.approx(
        0.25, abs=0.02
    )
    assert spilled["checked_rows"] == 2 * 2 * 512
