"""`hisparse bench vllm` on a small model. Nothing here depends on a time."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import vllm

from hisparse.errors import HisparseError
from hisparse.results.vllm import VllmSettings
from hisparse_vllm_bench import queued, selections
from tests.in_vllm import v32
from tests.in_vllm.engines import ENGINE, ON_GPU, cpu_only


def decode(model, folder, *options):
    # Each step keeps three quarters of the last one's rows, and takes the others from far back.
    topk = (np.arange(400)[:, None, None] * 128 + np.arange(512)) % 1792
    np.savez(folder / "trace.npz", topk=topk, rows=np.full(400, 1792))
    flags = ["--max-model-len=8192", "--max-num-seqs=16", "--max-num-batched-tokens=64"]
    flags += ["--kv-cache-memory-bytes=33554432"]
    flags += [
        f"--{name.replace('_', '-')}={json.dumps(ENGINE[name])}"
        for name in ("kernel_config", "gpu_memory_utilization")
    ]
    flags += ["--load-format=dummy", "--max-cudagraph-capture-size=8"] if ON_GPU else ["--enforce-eager"]
    command = [sys.executable, "-m", "hisparse", "bench", "vllm", f"--model={model}", "--context=7424"]
    command += ["--batch=2", "--steps=2", f"--trace={folder / 'trace.npz'}", "--host-gib=0.1", "--json"]
    command += ["--no-first-token", f"--log={folder / 'log'}", *options]
    done = subprocess.run([*command, "--", *flags], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr + (folder / "log").read_text()[-6000:]
    result = json.loads(done.stdout)
    assert result["version"] == 1 and result["flags"][-len(flags) :] == flags
    return result


@pytest.mark.long
@cpu_only
def test_an_accepted_draft_counts_as_a_token_and_has_its_rows_checked(model, tmp_path):
    result = decode(model, tmp_path, "--speculative-tokens=1", "--acceptance=1")
    for point in result["stock"]["points"] + result["offloaded"]["points"]:
        # The median of two steps is their mean.
        assert point["tokens_per_second"] * point["step"]["median"] / 1e6 == pytest.approx(2 * point["batch"])
    assert result["offloaded"]["points"][-1]["checked_rows"] == 2 * 2 * 2 * 512


@pytest.mark.long
def test_both_sides_fill_their_pools_and_ours_reads_the_right_rows(model, tmp_path):
    result = decode(model, tmp_path)
    (stock, stock_pair), (largest, roomy, spilled) = (
        result[side]["points"] for side in ("stock", "offloaded")
    )
    assert stock["limited_by"] == largest["limited_by"] == "gpu" and 2 < stock["batch"] < largest["batch"]
    assert stock_pair["batch"] == roomy["batch"] == spilled["batch"] == 2
    assert roomy["miss_rate"] == stock["miss_rate"] == 0 and spilled["miss_rate"] == pytest.approx(
        0.25, abs=0.02
    )
    assert spilled["checked_rows"] == 2 * 2 * 512


@pytest.mark.long
def test_glm_reads_a_trace_s_rows_as_runs_of_tokens_and_has_a_third_side(tmp_path):
    topk = (np.arange(400)[:, None, None] * 32 + np.arange(128)) % 1792
    np.savez(tmp_path / "trace.npz", topk=topk, rows=np.full(400, 1792))
    flags = ["--max-model-len=8192", "--max-num-seqs=16", "--max-num-batched-tokens=64", "--block-size=64"]
    flags += ["--kv-cache-memory-bytes=67108864", "--load-format=dummy", "--gpu-memory-utilization=0.02"]
    flags += [f"--kernel-config={json.dumps(ENGINE['kernel_config'])}"]
    flags += ["--max-cudagraph-capture-size=16"] if ON_GPU else ["--enforce-eager"]
    model = v32.write(tmp_path, "glm-5.2", **v32.GLM)
    command = [sys.executable, "-m", "hisparse", "bench", "vllm", f"--model={model}", "--context=7168"]
    command += ["--batch=2", "--steps=2", f"--trace={tmp_path / 'trace.npz'}", "--host-gib=0.2", "--json"]
    command += ["--no-first-token", f"--log={tmp_path / 'log'}"]
    done = subprocess.run([*command, "--", *flags], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr + (tmp_path / "log").read_text()[-6000:]
    result = json.loads(done.stdout)
    (stock, _), (largest, roomy, spilled) = (result[side]["points"] for side in ("stock", "offloaded"))
    assert result["stock"]["pool_bytes"] == pytest.approx(64 << 20, rel=0.01)
    assert (stock["limited_by"], stock["batch"]) == ("gpu", (64 << 20) // (7300 * (4 * 656 + 2 * 132)))
    assert largest["batch"] > 2 * stock["batch"] and roomy["miss_rate"] == 0
    assert spilled["miss_rate"] == pytest.approx(0.25, abs=0.02) and spilled["checked_rows"] == 4 * 2 * 512
    if ON_GPU:
        assert result["builtin"]["points"][0]["batch"] >= stock["batch"], result["builtin_failure"]
    else:
        assert "does not support HiSparse" in result["builtin_failure"]


@pytest.mark.parametrize("cpu_ms", [30, 300])
def test_a_queued_step_takes_the_time_of_the_gpu_alone_or_is_refused(monkeypatch, cpu_ms):
    """A simulated GPU waits for 80 ms, and takes a quarter of one for each token."""
    clocks = SimpleNamespace(cpu=0, gpu=0)

    def launch(ms):
        clocks.gpu = max(clocks.gpu, clocks.cpu) + ms
        return clocks.gpu

    class Event(SimpleNamespace):
        def record(self):
            self.at = launch(0)

        def query(self):
            return self.at <= clocks.cpu

        def elapsed_time(self, later):
            return later.at - self.at

    def decode(rig, settings, context, batch):
        for tokens in [1, *[batch] * 40, 0]:
            output_of_the_last = clocks.gpu
            executor.execute_model(SimpleNamespace(total_num_scheduled_tokens=tokens))
            clocks.cpu = max(clocks.cpu, output_of_the_last) + cpu_ms
        return SimpleNamespace(batch=batch)

    executor = SimpleNamespace(execute_model=lambda step: launch(step.total_num_scheduled_tokens / 4))
    rig = SimpleNamespace(core=SimpleNamespace(model_executor=executor), count_prompts_as_imported=list)
    cuda = SimpleNamespace(Event=Event, _sleep=lambda cycles: launch(80), synchronize=list)
    monkeypatch.setattr(queued, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(queued, "decode", decode)
    if cpu_ms < 80:
        steps = queued.measure(rig, VllmSettings(batches=(8, 16)))
        assert {batch: step.median for batch, step in steps.items()} == {8: 2000, 16: 4000}
    else:
        with pytest.raises(HisparseError, match="the CPU queued only"):
            queued.measure(rig, VllmSettings(batches=(8, 16)))


def write_sliding_trace(path):
    """Each step keeps all but 8 of the last one's rows."""
    topk = (np.arange(400)[:, None, None] * 8 + np.arange(512)) % 640
    np.savez(path, topk=topk, rows=np.full(400, 640))


def test_a_token_reads_the_step_of_its_position_stretched_over_its_history(tmp_path, monkeypatch):
    indexer, top_k = torch.nn.Module(), torch.nn.Identity()
    buffer = indexer.topk_indices_buffer = torch.full((4, 512), -7, dtype=torch.int32)
    indexer.indexer_op, indexer.forward = top_k, lambda *given: top_k(given[4])
    monkeypatch.setattr(selections, "SparseIndexerTopk", torch.nn.Module())
    write_sliding_trace(tmp_path / "trace.npz")
    selections.PositionSelections([indexer], 4).follow([str(tmp_path / "trace.npz")])
    indexer(None, None, None, None, torch.tensor([2559, 2801, 8002]))
    assert buffer[0].tolist() == buffer[3].tolist() == [-7] * 512
    assert buffer[1].tolist() == [*range(8, 520)] and buffer[2].tolist() == [*range(3 * 16, 3 * 528, 3)]


@pytest.mark.long
def test_a_replay_reuses_the_whole_pages_of_the_last_prompt_on_every_side(model, tmp_path):
    write_sliding_trace(tmp_path / "trace.npz")
    first = {"timestamp": 0, "input_length": 2900, "output_length": 3, "hash_ids": [1, 2, 3, 4, 5, 6]}
    other = first | {"input_length": 300, "hash_ids": [9]}
    second = first | {"timestamp": 1, "input_length": 3000, "hash_ids": [1, 2, 3, 4, 5, 7]}
    (tmp_path / "turns").write_text("\n".join(map(json.dumps, [first, other, second])))
    flags = ["--max-num-seqs=2", "--max-num-batched-tokens=256"]
    flags += [
        f"--{name.replace('_', '-')}={json.dumps(ENGINE[name])}"
        for name in ("kernel_config", "gpu_memory_utilization")
    ]
    flags += ["--load-format=dummy", "--max-cudagraph-capture-size=8"] if ON_GPU else ["--enforce-eager"]
    command = [sys.executable, "-m", "hisparse", "bench", "vllm", f"--model={model}", "--json"]
    command += [f"--workload={tmp_path / 'turns'}", f"--trace={tmp_path / 'trace.npz'}", "--seconds=900"]
    command += ["--pool-gib=0.125", "--host-gib=0.03", f"--log={tmp_path / 'log'}"]
    done = subprocess.run([*command, "--", *flags], capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr + (tmp_path / "log").read_text()[-6000:]
    result = json.loads(done.stdout)
    assert (result["version"], result["scale"], result["flags"][-len(flags) :]) == (1, 1, flags)
    for name in ["stock", "offloaded"] + ["stock_offload"] * ON_GPU:
        served = result[name]["served"]
        assert (served["turns"], served["prompt_tokens"]) == (3, 6200)
        assert (served["reused"], served["ideal_reuse"]) == (2816 / 6200, 2900 / 6200)
        assert 0.1 < result[name]["pool_bytes"] / 2**30 <= 0.125
    cause = (
        "only supported on CUDA" if vllm.__version__.startswith("0.35.") else "not supported on this platform"
    )
    assert ON_GPU or cause in result["stock_offload_failure"]
