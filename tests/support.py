"""Small models, and helpers that several test files share."""

import base64
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

from hisparse.cache import pools
from hisparse.kernels import backend
from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.store import RowStore
from hisparse.layout import formats
from hisparse.layout.builder import build_layout
from hisparse.layout.config import normalise
from hisparse.memory.pinned import HostMemory
from hisparse.models.deepseek_v4.random_checkpoint import SMALL_MODEL, write_random_checkpoint

ROOT = Path(__file__).parent.parent
ROW_FORMATS = {
    "v4": formats.v4_fp8(),
    "v3.2": formats.v32_fp8(),
    "key": formats.key_fp8(),
    "bfloat16": formats.plain(512, 2),
    "float32": formats.plain(512, 4),
    "small-v4": formats.v4_fp8(40, 8),
    "small-v3.2": formats.v32_fp8(38, 8),
}
SMALL_V4 = {
    "model_type": "deepseek_v4",
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 16,
    "index_n_heads": 32,  # With fewer, scores tie at zero, and transformers orders ties as it likes.
    "index_head_dim": 16,
    "index_topk": 8,
    "max_position_embeddings": 65536,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 4096},
}
REAL_ROWS = {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
TINY_MODEL = SMALL_V4 | {"moe_intermediate_size": 32}
SMALL_GLM = {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 4,
    "indexer_types": ["full", "full", "shared", "shared"],
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "index_head_dim": 16,
    "index_topk": 8,
}
SMALL_V41 = {  # Two layers hold rows of ratio 2. One holds rows of ratio 1, among which two select.
    "model_type": "deepseek_v41",
    "num_hidden_layers": 7,
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3, 4],
    "index_source_layer_ids": [1, 3, 4, 5],
    "sliding_window": 16,
    "index_topk": 8,
} | REAL_ROWS


def small_layout(base=SMALL_V4, kv_format="float32", **changes):
    return build_layout(normalise("small", base | changes), kv_format)


def ints(values, device):
    return torch.as_tensor(values, dtype=torch.int32).to(device)


def tokens_at(lines, positions, device, starts=None):
    return Tokens(ints(lines, device), ints(positions, device), ints(starts or positions, device))


def poisoned_store(format, rows, page_rows, device, layers=1):
    """All bits set is NaN in every float type, so a read of unwritten memory cannot pass."""
    store = RowStore.empty(format, rows, page_rows, device, layers)
    store.pages.fill_(255)
    return store


def host_store(format, rows, device, layers=1, **options):
    """A poisoned store that `device` can reach, and its memory, which must be kept alive."""
    memory = HostMemory(rows * layers * format.page_bytes(1), device, **options)
    return RowStore(memory.tensor.fill_(255).view(rows, layers, -1), format, 1), memory


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


def run_python(*arguments, stdout=subprocess.PIPE, **environment):
    """Runs Python as a user would: without the interpreter."""
    inherited = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command,
        env=inherited | environment,
        cwd=ROOT,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        timeout=900,
    )


def assert_one_line(outcome, *causes):
    status, out, error = outcome
    *progress, last = error.splitlines()
    assert status != 0 and out == "" and all(line.endswith("...") for line in progress)
    assert last.startswith("hisparse: error: ") and all(str(cause) in last for cause in causes), last


def write_model(folder, quantised=False, seed=0, **changes):
    write_random_checkpoint(folder, normalise("small", SMALL_MODEL | changes), quantised, seed)
    return folder


def random_tokens(count, seed=0):
    return torch.randint(2, 256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def wait_until(condition, seconds=60):
    """Returns the condition's first true value. The limit is only there to end a hang."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.01)
    return value


def is_frozen(pid):
    """Threads run on for a while after SIGSTOP has been sent."""
    return all(") T " in (task / "stat").read_text() for task in Path(f"/proc/{pid}/task").iterdir())


def sglang_reply(layers=2, prompt=40, new=6, **changes):
    """A reply and its array. Prompt tokens hold zeros, as after a dense prefill."""
    random = np.random.default_rng(prompt)
    topk = np.zeros((prompt + new - 1, layers, 8), "<i4")
    topk[prompt:] = random.random((new - 1, layers, 10)).argsort()[..., :8]
    topk[prompt:, :, -1] = -1
    text = base64.b64encode(topk.tobytes()).decode()
    meta = {"id": "a", "prompt_tokens": prompt, "completion_tokens": new, "indexer_topk": text}
    return {"text": "naïve", "output_ids": [1] * new, "meta_info": meta | changes}, topk


def without_fetches(kernels, when=lambda: True):
    """Kernels whose decode steps fetch nothing."""

    def copy_rows(source, target, source_slots, target_slots, counts=None, **options):
        if counts is None or not when():
            kernels.copy_rows(source, target, source_slots, target_slots, counts, **options)

    return kernels._replace(copy_rows=copy_rows)


def break_fetches(patch, when=lambda: True):
    """On the CPU. Pools begin as zeros, since fresh memory may hold NaN or an earlier test's right rows."""
    allocate = pools.allocate_device
    patch(pools, "allocate_device", lambda *arguments: allocate(*arguments).zero_())
    patch(backend, "TORCH", without_fetches(backend.TORCH, when))
