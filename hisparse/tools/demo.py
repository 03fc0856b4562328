"""Decodes the same requests resident and offloaded, and compares output, memory and speed."""

import time
from functools import partial

import torch
from msgspec import Struct
from torch import Tensor

from hisparse.bench.synthetic import AttentionStack, drifting_inputs, fill_compressor_state, fill_history
from hisparse.cache.manager import KVManager
from hisparse.cache.sizing import Sizing
from hisparse.engine.graphs import GraphRunner
from hisparse.errors import ConfigError
from hisparse.layout.builder import KVFormat, build_layout
from hisparse.layout.config import load_config
from hisparse.layout.layout import Layout
from hisparse.memory.device import available_bytes, choose_device, require_memory
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.models.deepseek_v4.weights import RandomWeights
from hisparse.offload.settings import CacheSettings, Offload
from hisparse.progress import Track, silent
from hisparse.units import GIB

MODEL = "deepseek-v4-flash"
WARMUP_STEPS = 8
# The CPU keeps the real caches, but has fewer heads and narrower projections.
_CPU_DIMENSIONS = {"hidden_size": 512, "num_attention_heads": 8, "q_lora_rank": 256, "o_lora_rank": 64}


class DemoSettings(Struct, frozen=True, kw_only=True):
    """A size left as None is chosen to suit the device."""

    layers: int | None = None
    requests: int | None = None
    context: int | None = None
    steps: int = 32
    kv_format: KVFormat = "fp8"
    device: str | None = None


class DemoRun(Struct, frozen=True, kw_only=True):
    gpu_bytes_per_request: int  # From torch's allocator; on a CPU, the size of the memory that stands in.
    peak_gpu_bytes_per_request: int | None  # With the activations and the graph's workspace.
    host_bytes_per_request: int
    hit_rate: float  # Of the selected rows, those that needed no fetch.
    step_ms: float
    tokens_per_second: float
    graph_replays: int


class DemoResult(Struct, frozen=True, kw_only=True):
    version: int = 1
    model: str
    device: str
    real_dimensions: bool
    kv_format: str
    layers: int
    requests: int
    context: int
    steps: int
    identical: bool
    resident: DemoRun
    offloaded: DemoRun


def run_demo(settings: DemoSettings, track: Track = silent) -> DemoResult:
    device = choose_device(settings.device)
    on_gpu = device.type == "cuda"
    config = load_config(MODEL) if on_gpu else load_config(MODEL).replace(**_CPU_DIMENSIONS)
    layout = build_layout(config, settings.kv_format)
    # The weights of all 43 layers take 10 GiB.
    layers = settings.layers or (len(layout.layers) if on_gpu and available_bytes(device) > 20 * GIB else 5)
    if layers > len(layout.layers):
        raise ConfigError(f"{layers} layers were asked for, but {MODEL} has {len(layout.layers)}")
    layout = layout.only(range(layers))
    requests = settings.requests or (8 if on_gpu else 2)
    context = settings.context or (131072 if on_gpu else 32768)
    total_steps = WARMUP_STEPS + settings.steps
    if context + total_steps > layout.max_tokens:
        raise ConfigError(
            f"{context:,} tokens and {total_steps:,} steps exceed the {layout.max_tokens:,} positions"
        )

    def cache_settings(offload: Offload) -> CacheSettings:
        return CacheSettings(max_requests=requests, max_tokens=context + total_steps, offload=offload)

    attention, dtype = AttentionConfig.of(config), torch.bfloat16 if on_gpu else torch.float32
    outputs_bytes = 2 * total_steps * (layers + 1) * requests * attention.hidden_size * dtype.itemsize
    resident_bytes = Sizing.of(layout, cache_settings("never")).gpu_bytes
    require_memory(resident_bytes + outputs_bytes, device, "the resident run", "gpu")
    rope = RopeTables.build(attention, context + total_steps, device)
    model = AttentionStack(attention, layout, RandomWeights(dtype, device), rope)
    inputs = drifting_inputs(
        total_steps, requests, attention.hidden_size, torch.Generator(device).manual_seed(1)
    )
    outputs = torch.empty((2, total_steps, layers, *inputs.shape[1:]), dtype=dtype, device=device)
    resident = _decode(model, layout, cache_settings("never"), inputs.to(dtype), outputs[0], track)
    offloaded = _decode(model, layout, cache_settings("always"), inputs.to(dtype), outputs[1], track)
    return DemoResult(
        model=MODEL,
        device=torch.cuda.get_device_name(device) if on_gpu else "CPU",
        real_dimensions=on_gpu,
        kv_format=settings.kv_format,
        layers=layers,
        requests=requests,
        context=context,
        steps=settings.steps,
        identical=bool(outputs.isfinite().all()) and torch.equal(*outputs.view(torch.uint8)),
        resident=resident,
        offloaded=offloaded,
    )


def _decode(
    model: AttentionStack,
    layout: Layout,
    settings: CacheSettings,
    inputs: Tensor,
    outputs: Tensor,
    track: Track,
) -> DemoRun:
    device, on_gpu, (steps, requests, _) = inputs.device, inputs.is_cuda, inputs.shape
    name = "Resident" if settings.offload == "never" else "Offloaded"
    generator = torch.Generator(device).manual_seed(2)
    allocated = torch.cuda.memory_allocated() if on_gpu else 0

    def clock() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    with KVManager(layout, settings, device) as cache:
        fill_compressor_state(cache, generator)
        for request in track(range(requests), f"{name}: filling history"):
            cache.admit(request, settings.max_tokens)
            fill_history(cache, request, settings.max_tokens - steps, generator)
        runner, batch = GraphRunner(partial(model, cache=cache)), dict.fromkeys(range(requests), 1)
        for number in track(range(steps), f"{name}: decoding"):
            step = cache.begin_step(batch)
            if number == 0 and on_gpu:
                cache_bytes = torch.cuda.memory_allocated() - allocated
                torch.cuda.reset_peak_memory_stats()
            outputs[number] = runner(inputs[number], step)
            if number == WARMUP_STEPS - 1:
                before, started = cache.stats().total_reads, clock()
        seconds = (clock() - started) / (steps - WARMUP_STEPS)
        stats = cache.stats()
    return DemoRun(
        gpu_bytes_per_request=(cache_bytes if on_gpu else cache.gpu_bytes) // requests,
        peak_gpu_bytes_per_request=(torch.cuda.max_memory_allocated() - allocated) // requests
        if on_gpu
        else None,
        host_bytes_per_request=stats.pools["host"].used // requests,
        hit_rate=1 - (stats.total_reads - before).miss_rate,
        step_ms=seconds * 1000,
        tokens_per_second=requests / seconds,
        graph_replays=runner.replays,
    )
