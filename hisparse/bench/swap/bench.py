"""Runs the contenders over a grid of models, batch sizes and miss rates."""

import ctypes
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from msgspec import Struct

from hisparse.bench.swap.contenders import Contender, Ours, SGLang, TorchGather, load_peer
from hisparse.bench.swap.workload import Workload
from hisparse.bench.timing import timer
from hisparse.errors import ConfigError, HisparseError
from hisparse.layout.builder import load_layout
from hisparse.memory.device import choose_device
from hisparse.offload.settings import Policy
from hisparse.progress import Track, silent
from hisparse.results.swap import SwapPoint, SwapResult
from hisparse.results.timing import Timing
from hisparse.traces.selections import Shape, at_rate
from hisparse.units import GIB, MIB

PEER_MODELS = ("deepseek-v4-flash", "deepseek-v3.2")


class SwapSettings(Struct, frozen=True, kw_only=True):
    models: tuple[str, ...] = (*PEER_MODELS, "glm-5.2")
    batches: tuple[int, ...] = (1, 16, 64, 256)
    miss_rates: tuple[float, ...] = (0.05, 0.12)
    rows: int = 32768
    pool_bytes: int = 48 * GIB
    samples: int = 21
    policy: Policy = "decayed"
    peer: Path | None = None
    device: str | None = None


def bench_swap(settings: SwapSettings, track: Track = silent) -> SwapResult:
    device = choose_device(settings.device)
    if settings.peer and device.type != "cuda":
        raise ConfigError("SGLang's kernel needs a GPU")
    peer = load_peer(settings.peer) if settings.peer else None
    grid, points, bulk = list(itertools.product(settings.batches, settings.miss_rates)), [], []
    for model in settings.models:
        workload = Workload(
            load_layout(model),
            max(settings.batches),
            settings.rows,
            settings.pool_bytes,
            settings.policy,
            device,
        )
        with workload.cache:
            bulk.append(_bulk_rate(workload))
            for seed in track(range(len(grid)), model):
                points.append(
                    measure(
                        workload, *grid[seed], seed, settings.samples, peer if model in PEER_MODELS else None
                    )
                )
        del workload  # The next pool needs its memory.
    ratios = [point.sglang.median / point.ours.median for point in points if point.sglang]
    return SwapResult(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        policy=settings.policy,
        bulk_gb_per_second=max(bulk),
        speedup_over_sglang=statistics.geometric_mean(ratios) if ratios else None,
        points=points,
    )


def measure(
    workload: Workload, batch: int, miss_rate: float, seed: int, samples: int, peer: ctypes.CDLL | None
) -> SwapPoint:
    cache, layout = workload.cache, workload.cache.layout
    misses = max(round(miss_rate * layout.top_k), 1)
    contenders: dict[str, Contender] = {"ours": Ours(workload, batch), "torch": TorchGather(workload, batch)}
    if peer:
        contenders["sglang"] = SGLang(workload, batch, peer)
    steps = at_rate(
        misses, Shape(len(workload.layers), batch, layout.top_k, workload.rows, cache.device), seed
    )
    selected, new = next(steps)
    runs: dict[str, Callable[[], float]] = {
        name: timer(partial(contender.run, selected, new), cache.device)
        for name, contender in contenders.items()
    }

    def step() -> dict[str, float]:
        for fixed, values in zip((selected, new), next(steps), strict=True):
            fixed.copy_(values)
        return {name: run() / len(workload.layers) for name, run in runs.items()}

    for _ in range(2 * layout.top_k // misses):  # Until every hot slot has been used.
        step()
    before = cache.stats().total_reads
    times = [step() for _ in range(samples)]
    reads = cache.stats().total_reads - before
    for name, contender in contenders.items():
        if not contender.is_right(selected, new):
            raise HisparseError(f"{name} gathered wrong bytes for {layout.name} at batch {batch}")
    timings = {name: Timing.of([sample[name] for sample in times]) for name in contenders}
    group_layers = layout.offloadable_layers // len(workload.layers)
    fetched_bytes = reads.miss_rate * batch * layout.top_k * group_layers * layout.row_format.row_bytes
    return SwapPoint(
        model=layout.name,
        top_k=layout.top_k,
        group_layers=group_layers,
        pool_bytes=len(workload.memory),
        batch=batch,
        miss_rate=reads.miss_rate,
        ours=timings["ours"],
        torch_gather=timings["torch"],
        sglang=timings.get("sglang"),
        gb_per_second=fetched_bytes / timings["ours"].median / 1000,
    )


def _bulk_rate(workload: Workload) -> float:
    source = workload.host.memory.tensor[: 512 * MIB]
    target = torch.empty_like(source, device=workload.cache.device)
    run = timer(lambda: target.copy_(source, non_blocking=True), target.device)
    return len(source) / statistics.median(run() for _ in range(7)) / 1000
