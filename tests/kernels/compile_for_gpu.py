"""Runs the real launch sites with every launch turned into a compilation. Needs no GPU.

Usage: CAPABILITY SCOPE, as in `100 attention`. Prints each kernel's largest needs as JSON: bytes of shared
memory, and columns of tensor memory.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hisparse import CacheSettings, KVManager, load_layout
from hisparse.bench.synthetic import AttentionStack
from hisparse.kernels import gpu
from hisparse.kernels.attention.rope import Norm
from hisparse.kernels.attention.sparse import Window
from hisparse.kernels.backend import TRITON
from hisparse.kernels.body.matmul import grouped_triton
from hisparse.kernels.body.matrices import Matrices
from hisparse.kernels.body.route import Router
from hisparse.kernels.body.streams import Mixer, as_terms
from hisparse.kernels.bytes.checksum import hash_tiles_triton
from hisparse.kernels.bytes.extents import copy_extents_triton
from hisparse.kernels.rows.paging import ListedRows, PagedRows
from hisparse.kernels.rows.stopwatch import press_triton
from hisparse.layout.builder import build_layout
from hisparse.layout.config import load_config
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.models.deepseek_v4.weights import RandomWeights
from hisparse.offload.guest import GuestRows, GuestSettings, Plan
from tests.models.nvfp4 import random_nvfp4
from tests.support import ROW_FORMATS, ints, poisoned_store, tokens_at

CPU = torch.device("cpu")


def compile_instead_of_launching(capability, needs):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    gpu.describe = lambda tensor: gpu.Gpu(capability // 10, 16)
    launch = triton.JITFunction.run

    def run(self, *arguments, warmup, **options):
        if "CHAINED" in options and capability >= 90:
            options |= {"CHAINED": True, "launch_pdl": True}
        kernel = launch(self, *arguments, warmup=True, **options)
        assert kernel.asm["cubin"]
        # The assembler that Triton 3.6 ships can drop half of a constant in these, with no error.
        assert not re.search(r"\.[su]16x2", kernel.asm["ptx"]), (
            f"{self.__name__} has paired 16-bit arithmetic"
        )
        need = kernel.metadata.shared, kernel.metadata.tmem_size or 0
        needs[self.__name__] = list(map(max, need, needs.get(self.__name__, need)))

    triton.JITFunction.run = run


def run_v4(kv_format, dtype, offload, batches, layers=(0, 2, 3), key_format=None):
    config = load_config("deepseek-v4-flash").replace(hidden_size=64, q_lora_rank=64, o_lora_rank=16)
    layout, attention = build_layout(config, kv_format, key_format).only(layers), AttentionConfig.of(config)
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


def run_half_pages():
    layout = load_layout("deepseek-v4.1-flash")
    settings = CacheSettings(max_requests=1, max_tokens=64, offload="always", verify_rows=0.1)
    cache = KVManager(layout, settings, CPU, TRITON)
    cache.admit(0, 64)
    step = cache.begin_step({0: 1})
    cache.layer(2).append(step, torch.zeros(1, 512))
    cache.layer(2).select_top_k(step, torch.zeros(1, 32, 128), torch.zeros(1, 32))


def run_guest():
    layout = load_layout("deepseek-v4-flash").only([2])
    settings = GuestSettings(host_pool_gib=0.001, offload="always", hot_rows=513)  # Slots are divided by it.
    plan = Plan.of(layout, settings, requests=1, tokens=1024, queries=1)
    rows = GuestRows(plan.geometry, plan.host_rows(CPU), 16, CPU)
    rows.kernels = TRITON.rows
    rows.bind_pool(torch.zeros((4, layout.page_bytes), dtype=torch.uint8))
    rows.warm()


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
    grouped_triton(x, Matrices.nvfp4(*random_nvfp4(2, 256, 4096)), dispatch)
    TRITON.combine(TRITON.swiglu(x, x, 10), torch.ones(512, 2), x[:512])
    ids = torch.zeros(1, dtype=torch.int64)
    for scoring, bias, table in (
        ("sqrtsoftplus", None, ids.int()),
        ("sigmoid", x[0].float(), None),
        ("softmax", x[0].float(), None),
    ):
        TRITON.route(torch.zeros(1, 384), ids, Router(scoring, 6, 1.5, bias, table))
    for tokens, count, size in ((1, 8, 80), (1024, 4, 24), (1, 4, 4), (1, 4, 24)):
        streams = torch.zeros(tokens, count, 4096, dtype=dtype)
        projection = as_terms(torch.zeros(size, count * 4096))
        mixer = Mixer(projection, torch.zeros(size), torch.ones(3), 1e-6, 20, Norm(1e-6, torch.ones(4096)))
        _, mixing = TRITON.read_streams(streams, mixer)
    TRITON.write_streams(streams, x[:1], mixing)


def run_attention(name="v4", dtype=torch.bfloat16, heads=64, count=16, paged=False):
    format, zeros = ROW_FORMATS[name], [0] * count
    store, slots = poisoned_store(format, 128, 64, CPU), torch.zeros(count, 512, dtype=torch.int32)
    TRITON.attention(
        torch.zeros(count, heads, format.elements, dtype=dtype),
        torch.zeros(heads),
        tokens_at(zeros, zeros, CPU),
        Window(store, ints(zeros, CPU), 128, 128),
        PagedRows(store, slots, 128) if paged else ListedRows(store, slots),
    )


def run_every_kernel():
    run_v4("fp8", torch.bfloat16, "always", [1])
    run_v4("fp8", torch.bfloat16, "always", [8], layers=[2])
    run_v4("fp8", torch.bfloat16, "never", [64], layers=[2, 3])
    run_v4("fp8", torch.bfloat16, "always", [1], layers=[2, 3], key_format="fp4")
    run_shared_selection()
    run_guest()
    run_body(torch.bfloat16)
    data, words = torch.zeros(64, dtype=torch.uint8), torch.zeros(2, 3, dtype=torch.int64)
    copy_extents_triton(data, data, words)
    hash_tiles_triton(words[0], words[1, :1])
    for stop in (False, True):
        press_triton(torch.zeros(2, dtype=torch.int64), stop)


def run_every_tile():
    run_every_kernel()
    run_v4("bfloat16", torch.bfloat16, "always", [1, 8], layers=[2])
    run_v4("float32", torch.float32, "always", [1], layers=[2])
    run_v4("float32", torch.float32, "always", [1], layers=[2], key_format="fp4")
    run_half_pages()
    run_body(torch.float32)
    run_attention("v3.2", heads=128)
    run_attention(heads=128, paged=True)
    run_attention(heads=16)
    fp8 = Matrices(torch.zeros(2, 256, 4096, dtype=torch.float8_e4m3fn), torch.ones(2, 2, 32), (128, 128))
    mxfp4 = Matrices.mxfp4(*(torch.zeros(2, 256, size, dtype=torch.uint8) for size in (2048, 128)))
    nvfp4 = Matrices.nvfp4(*random_nvfp4(2, 256, 4096))
    for tokens in (4, 16, 40, 64, 100, 150, 200):  # With its margin, one in each block of tokens.
        x = torch.zeros(tokens, 4096, dtype=torch.bfloat16)
        dispatch = TRITON.dispatch(torch.zeros(tokens, 2, dtype=torch.int32), 2)
        for weights in (fp8, mxfp4, nvfp4, Matrices(torch.zeros(2, 256, 4096, dtype=torch.bfloat16))):
            grouped_triton(x, weights, dispatch)
    for tokens in (32, 128):  # A lone MXFP4 matrix has tiles of its own.
        lone = Matrices.mxfp4(*(torch.zeros(1, 256, size, dtype=torch.uint8) for size in (2048, 128)))
        TRITON.linear(x[:tokens], lone)


if __name__ == "__main__":
    results = {}
    compile_instead_of_launching(int(sys.argv[1]), results)
    {"attention": run_attention, "kernels": run_every_kernel, "tiles": run_every_tile}[sys.argv[2]]()
    print(json.dumps(results))
