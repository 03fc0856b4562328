"""Runs the real launch sites with every launch turned into a compilation for sm_90. Needs no GPU.

Prints each kernel's largest need of shared memory as JSON.
"""

import json
import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hisparse import CacheSettings, KVManager, load_layout
from hisparse.bench.synthetic import AttentionStack
from hisparse.kernels.attention.rope import Norm
from hisparse.kernels.backend import TRITON
from hisparse.kernels.body.matmul import grouped_triton
from hisparse.kernels.body.matrices import Matrices
from hisparse.kernels.body.route import Router
from hisparse.kernels.body.streams import Mixer
from hisparse.kernels.bytes.checksum import hash_tiles_triton
from hisparse.kernels.bytes.extents import copy_extents_triton
from hisparse.kernels.rows.stopwatch import press_triton
from hisparse.layout.builder import build_layout
from hisparse.layout.config import load_config
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.models.deepseek_v4.weights import RandomWeights

CPU = torch.device("cpu")


def compile_instead_of_launching(shared_bytes):
    hopper = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(hopper)
    launch = triton.JITFunction.run

    def run(self, *arguments, warmup, **options):
        if "CHAINED" in options:  # As on Hopper.
            options |= {"CHAINED": True, "launch_pdl": True}
        kernel = launch(self, *arguments, warmup=True, **options)
        assert kernel.asm["cubin"]
        # The assembler that Triton 3.6 ships can drop half of a constant in these, with no error.
        assert not re.search(r"\.[su]16x2", kernel.asm["ptx"]), (
            f"{self.__name__} has paired 16-bit arithmetic"
        )
        shared_bytes[self.__name__] = max(kernel.metadata.shared, shared_bytes.get(self.__name__, 0))

    triton.JITFunction.run = run


def run_v4(kv_format, dtype, offload, batches, layers=(0, 2, 3)):
    config = load_config("deepseek-v4-flash").replace(hidden_size=64, q_lora_rank=64, o_lora_rank=16)
    layout, attention = build_layout(config, kv_format).only(layers), AttentionConfig.of(config)
    model = AttentionStack(
        attention, layout, RandomWeights(dtype, CPU), RopeTables.build(attention, 1024, CPU)
    )
    settings = CacheSettings(max_requests=1, max_tokens=1024, offload=offload, max_queries=8, verify_rows=0.1)
    cache = KVManager(layout, settings, CPU, TRITON)
    cache.admit(0, 1024)
    for tokens in batches:
        step = cache.begin_step({0: tokens})
        model(torch.zeros(tokens, 64, dtype=dtype), step, cache)


def run_shared_selection():
    layout = load_layout("glm-5.2").only(range(2, 6))
    cache = KVManager(layout, CacheSettings(max_requests=1, max_tokens=64, offload="always"), CPU, TRITON)
    cache.admit(0, 64)
    step = cache.begin_step({0: 1})
    cache.layer(2).append(step, torch.zeros(1, 576))
    cache.layer(2).select_top_k(step, torch.zeros(1, 32, 128), torch.zeros(1, 32))


def run_body(dtype):
    """The kernels round the attention layer, at V4-Flash's widths."""
    fp8 = Matrices(torch.zeros(1, 256, 4096, dtype=torch.float8_e4m3fn), torch.ones(1, 2, 32), (128, 128))
    mxfp4 = Matrices.mxfp4(*(torch.zeros(2, 256, size, dtype=torch.uint8) for size in (2048, 128)))
    for tokens in (1, 64, 180, 1024):
        x, dispatch = (
            torch.zeros(tokens, 4096, dtype=dtype),
            TRITON.dispatch(torch.zeros(tokens, 2, dtype=torch.int32), 2),
        )
        TRITON.linear(x, fp8)
        grouped_triton(x, mxfp4, dispatch)
    grouped_triton(x, Matrices(torch.zeros(2, 256, 4096, dtype=dtype)), dispatch)
    TRITON.combine(TRITON.swiglu(x, x, 10), torch.ones(512, 2), x[:512])
    ids = torch.zeros(1, dtype=torch.int64)
    for scoring, bias, table in (
        ("sqrtsoftplus", None, ids.int()),
        ("sigmoid", x[0].float(), None),
        ("softmax", x[0].float(), None),
    ):
        TRITON.route(torch.zeros(1, 384), ids, Router(scoring, 6, 1.5, bias, table))
    streams = torch.zeros(1, 4, 4096, dtype=dtype)
    for size in (4, 24):
        mixer = Mixer(
            torch.zeros(size, 16384), torch.zeros(size), torch.ones(3), 1e-6, 20, Norm(1e-6, torch.ones(4096))
        )
        _, mixing = TRITON.read_streams(streams, mixer)
    TRITON.write_streams(streams, x[:1], mixing)


if __name__ == "__main__":
    results = {}
    compile_instead_of_launching(results)
    run_v4("fp8", torch.bfloat16, "always", [1])
    run_v4("fp8", torch.bfloat16, "always", [8], layers=[2])
    run_v4("fp8", torch.bfloat16, "never", [64], layers=[2, 3])
    run_v4("bfloat16", torch.bfloat16, "always", [1], layers=[2])
    run_v4("float32", torch.float32, "always", [1], layers=[2])
    run_shared_selection()
    run_body(torch.bfloat16)
    run_body(torch.float32)
    data, words = torch.zeros(64, dtype=torch.uint8), torch.zeros(2, 3, dtype=torch.int64)
    copy_extents_triton(data, data, words)
    hash_tiles_triton(words[0], words[1, :1])
    for stop in (False, True):
        press_triton(torch.zeros(2, dtype=torch.int64), stop)
    print(json.dumps(results))
