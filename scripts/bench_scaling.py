"""Measures CPU time and peak memory of usual jobs, and of ten times their context or their count.

It runs on one CPU thread with narrow rows and no model, so that the bookkeeping is what is measured.
"""

import ctypes
import gc
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from hisparse import CacheSettings, Completion, KVManager, Sampling, TransferSettings
from hisparse.cache import shipping
from hisparse.engine.identity import request_label
from hisparse.engine.imports import Imports
from hisparse.engine.scheduler import Scheduler
from hisparse.engine.sequence import Sequence
from hisparse.layout.builder import build_layout
from hisparse.layout.config import load_config
from hisparse.memory.headroom import process_bytes
from hisparse.planner.misses import miss_rates
from hisparse.traces.replay import ReplaySettings, replay
from hisparse.traces.trace import Trace, load_trace, save_trace
from hisparse.transport.exporter import Exporter
from hisparse.transport.importer import Importer
from hisparse.units import MIB

NARROW = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "index_head_dim": 16,
    "index_topk": 64,
}
LAYOUT = build_layout(load_config("deepseek-v4-flash").replace(**NARROW))
LAYER, CHUNK_TOKENS, NEW_TOKENS, REPEATS = 2, 4096, 32, 3
IMPORT_PAGES = 40_000  # Room for the largest import job, and the same for all.
# Given a context and a count, it yields the name of each phase at its end, or "" if it was only set-up.
Job = Callable[[int, int], Iterator[str]]


def cache_job(context: int, requests: int) -> Iterator[str]:
    """The GPU pool has room for half of the pages, so later admissions spill."""
    pages = requests * LAYOUT.pages(context)
    with KVManager(LAYOUT, CacheSettings(max_requests=requests, max_tokens=context), "cpu") as least:
        gpu_bytes = least.gpu_bytes + pages * LAYOUT.page_bytes // 2
    settings = CacheSettings(max_requests=requests, max_tokens=context, gpu_bytes=gpu_bytes)
    with KVManager(LAYOUT, settings, "cpu") as cache:
        layer, rows = cache.layer(LAYER), torch.ones(max(CHUNK_TOKENS, requests), LAYOUT.row_format.elements)
        yield ""
        for request in range(requests):
            cache.admit(request, context)
        yield "admit, with spills"
        for request in range(requests):
            while tokens := min(context - NEW_TOKENS - cache.length(request), CHUNK_TOKENS):
                layer.append(cache.begin_step({request: tokens}), rows[:tokens])
        yield "prefill"
        stride = (context - NEW_TOKENS) // LAYOUT.ratio // LAYOUT.top_k
        selected = (torch.arange(LAYOUT.top_k, dtype=torch.int32) * stride).repeat(requests, 1)
        for number in range(NEW_TOKENS):
            step = cache.begin_step(dict.fromkeys(range(requests), 1))
            layer.append(step, rows[:requests])
            layer.select(step, selected + number % stride)
        yield "decode"
        for request in range(requests):
            cache.release(request)
        yield "release"


def prefix_job(context: int, requests: int) -> Iterator[str]:
    """The same prompts twice. The host pool keeps all their snapshots."""
    scheduler, cache = new_scheduler(context, 4 * requests * LAYOUT.pages(context))
    prompts = [[number] * (context - 1) for number in range(requests)]
    for phase in ("schedule new prompts", "schedule known prompts"):
        sequences = [new_sequence(number, prompt) for number, prompt in enumerate(prompts)]
        yield ""
        for sequence in sequences:
            scheduler.add(sequence)
        drain(scheduler, cache)
        yield phase
    if scheduler.prefix_hit_tokens < 0.9 * requests * context:
        raise RuntimeError("the prompts were not reused")


def queue_job(context: int, requests: int) -> Iterator[str]:
    """A long queue of short prompts, in three priorities."""
    scheduler, cache = new_scheduler(context, 64 * LAYOUT.pages(context))
    sequences = [new_sequence(number, [number] * (context - 1), number % 3) for number in range(requests)]
    yield ""
    for sequence in sequences:
        scheduler.add(sequence)
    for sequence in sequences[::-2]:
        scheduler.remove(sequence)
    yield "queue, and abort half"
    drain(scheduler, cache)
    yield "schedule the rest"


def import_job(context: int, requests: int) -> Iterator[str]:
    """Real transfers within this process. All arrive before the first is admitted, as at a busy decoder."""
    (scheduler, cache), (_, sender) = new_scheduler(context, IMPORT_PAGES), new_scheduler(context, 64)
    settings, cpu = TransferSettings(path="staged", chunk_bytes=MIB, lease_seconds=3600), torch.device("cpu")
    sequences = [new_sequence(number, [number] * (context - 1)) for number in range(requests)]
    parts = shipping.parts(sender, shipping.blank(sender, context - 1).snapshot)
    with (
        closing(Exporter(settings, {}, cpu)) as exporter,
        closing(Imports(cache, scheduler, 1, lambda: Importer(settings, {}, cpu))) as imports,
    ):
        tickets = [exporter.offer(parts, request_label(s.tokens, s.sampling), bytes(4)) for s in sequences]
        imports.open()
        yield ""
        for sequence, ticket in zip(sequences, tickets, strict=True):
            imports.add(sequence, ticket)
        while len(imports):
            list(imports.advance(leases_hold_memory=False))
            time.sleep(0.005)
        yield "queue and import"
    if any(sequence.result.transfer_error for sequence in sequences):
        raise RuntimeError("an import failed")


def trace_job(context: int, steps: int) -> Iterator[str]:
    rows = context // LAYOUT.ratio + np.arange(steps) // LAYOUT.ratio
    stride = rows[0] // LAYOUT.top_k
    topk = np.arange(LAYOUT.top_k) * stride + np.random.default_rng(0).integers(
        4, size=(steps, 1, LAYOUT.top_k)
    )
    with tempfile.TemporaryDirectory() as folder:
        save_trace(Trace(topk.astype(np.int32), rows), Path(folder, "trace.npz"))
        yield ""
        trace = load_trace(Path(folder, "trace.npz"))
    replay(trace, LAYOUT, ReplaySettings(device="cpu"))
    yield "read and replay"
    miss_rates([trace], LAYOUT.top_k, [2 * LAYOUT.top_k, 8 * LAYOUT.top_k], None)
    yield "plan's miss rates"


def new_scheduler(context: int, host_pages: int) -> tuple[Scheduler, KVManager]:
    host_bytes = host_pages * LAYOUT.host_page_bytes
    settings = CacheSettings(max_requests=16, max_tokens=context, offload="always", host_bytes=host_bytes)
    cache = KVManager(LAYOUT, settings, "cpu")
    return Scheduler(cache, CHUNK_TOKENS, CHUNK_TOKENS), cache


def new_sequence(number: int, prompt: list[int], priority: int = 0) -> Sequence:
    result = Completion(id=number, prompt_tokens=len(prompt))
    return Sequence(result, prompt, Sampling(max_tokens=1), priority, random.Random(0))


def drain(scheduler: Scheduler, cache: KVManager) -> None:
    """Steps as the engine does, until every prompt has been seen."""
    while batch := scheduler.schedule():
        cache.begin_step({sequence.id: tokens for sequence, tokens in batch.items()})
        scheduler.advance(batch)
        for sequence in batch:
            if not sequence.pending:
                scheduler.remove(sequence)


def measure(job: Job, context: int, count: int) -> dict[str, float]:
    """The milliseconds of each phase, and the growth of resident memory. Run it in a fresh process."""
    list(job(min(context, CHUNK_TOKENS), 8))  # Brings in the code.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or else a small job would fit in what that run has freed.
    figures, before, began = {}, process_bytes("VmRSS"), time.process_time()
    for phase in job(context, count):
        if phase:
            figures[f"{phase}, ms"] = 1000 * (time.process_time() - began)
        began = time.process_time()
    return figures | {"peak memory, MiB": (process_bytes("VmHWM") - before) / MIB}


JOBS: dict[str, tuple[Job, int, int]] = {
    "cache": (cache_job, 32_768, 32),
    "prefixes": (prefix_job, 32_768, 16),
    "queue": (queue_job, 128, 1024),
    "imports": (import_job, 128, 200),
    "trace": (trace_job, 32_768, 256),
}


def main(
    jobs: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join(JOBS)}.", show_default="all")
    ] = None,
) -> None:
    if unknown := set(jobs or ()) - set(JOBS):
        raise typer.BadParameter(f"there is no job {min(unknown)!r}, only {', '.join(JOBS)}")
    torch.set_num_threads(1)
    print("| Job | Measure | Usual | 10x context | 10x count |\n|---|---|---|---|---|")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name in jobs or JOBS:
            job, context, count = JOBS[name]
            sizes = ((context, count), (10 * context, count), (context, 10 * count))
            rounds = [[pool.apply(measure, (job, *size)) for size in sizes] for _ in range(REPEATS)]
            runs = list(zip(*rounds, strict=True))  # Taken in turns, so that all sizes meet the same load.
            for key in runs[0][0]:
                usual, *larger = (min(run[key] for run in repeats) for repeats in runs)
                growth = " | ".join(f"{figure / usual:.1f}x" for figure in larger)
                print(f"| {name} | {key} | {usual:,.1f} | {growth} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
