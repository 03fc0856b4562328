"""What metrics add to a decode step, and what reading them costs. Usage: bench_metrics.py [REQUESTS] [STEPS]

A step here is V4-Flash's 21 selections over random rows and nothing else, so no other work hides the cost.
Steps with and without metrics take turns.
"""

import random
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from typing import NoReturn

import torch
from prometheus_client import CollectorRegistry, generate_latest
from torch import Tensor

from hisparse import CacheSettings, Completion, EngineSettings, KVManager, Sampling, Step, load_layout
from hisparse.analysis.synthetic import fill_pools
from hisparse.engine.exports import Exports
from hisparse.engine.graphs import GraphRunner
from hisparse.engine.imports import Imports
from hisparse.engine.recorder import Recorder
from hisparse.engine.scheduler import Scheduler
from hisparse.engine.sequence import Sequence
from hisparse.metrics.collector import EngineCollector
from hisparse.metrics.dashboard.watch import Watch

CONTEXT, HEADS, WARM_UP_STEPS = 16384, 64, 4


def no_peer() -> NoReturn:
    raise NotImplementedError


def microseconds(work: Callable[[], object]) -> float:
    return 1e6 * statistics.median(timeit.repeat(work, number=1, repeat=51))


def main(requests: int = 64, steps: int = 200) -> None:
    layout = load_layout("deepseek-v4-flash")
    room = CONTEXT + 4 * (steps + WARM_UP_STEPS)
    cache = KVManager(layout, CacheSettings(max_requests=requests, max_tokens=room, offload="always"))
    scheduler, meter = Scheduler(cache, 1, 0), cache.pools.meter
    ends = Exports(cache, scheduler.reuse, no_peer), Imports(cache, scheduler, 1, no_peer)
    recorder = Recorder(EngineSettings(), cache, scheduler, *ends)
    results = [Completion(id=number, prompt_tokens=CONTEXT) for number in range(requests)]
    batch = {Sequence(result, [], Sampling(), 0, random.Random()): 1 for result in results}
    for result in results:
        cache.admit(result.id, room)
        cache.begin_step({result.id: CONTEXT})
    fill_pools(cache, torch.Generator(cache.device).manual_seed(0))
    queries = torch.randn((requests, HEADS, layout.key_format.elements), device=cache.device).bfloat16()
    weights = torch.rand((requests, HEADS), device=cache.device)

    def forward(queries: Tensor, step: Step) -> Tensor:
        for layer in map(cache.layer, layout.groups):
            (part,) = layer.read(layer.select_top_k(step, queries, weights, background=True))
            result = part.slots[:, 0] + 1  # Stands for the attention.
        return result

    runners = {metered: GraphRunner(forward) for metered in (False, True)}

    def step(metered: bool) -> float:
        """The calls are those of `Engine.step`."""
        meter.times_fetches, began = metered, time.perf_counter()
        if metered:
            prefill_tokens = sum(0 for sequence in batch if not sequence.decodes)
            # `begin_step` always counts these, so doing it again gives the cost.
            cache._residency.rows_written_through([*cache._requests.values()], [1] * requests)
        output = runners[metered](queries, cache.begin_step(dict.fromkeys(range(requests), 1)))
        if metered:
            meter.publish()
        output.tolist()
        if metered:
            recorder.fetched(batch)
            recorder.stepped(began, prefill_tokens)
            recorder.extended(batch)
        return 1e6 * (time.perf_counter() - began)

    print(f"{recorder.snapshot().device}, {requests} requests; microseconds")
    for name, fresh in (("No misses", False), ("New queries at every step", True)):
        pairs: list[tuple[float, float]] = []
        for number in range(-WARM_UP_STEPS, steps):
            if not number:
                pairs, before = [], cache.stats()
            times = {}
            for metered in random.sample([False, True], 2):
                if fresh:
                    queries.normal_()[0, 0, 0].item()
                times[metered] = step(metered)
            pairs.append((times[False], times[True] - times[False]))
        plain, extra = (statistics.quantiles(column) for column in zip(*pairs, strict=True))
        after = cache.stats()
        waited = 1e6 * (after.link.fetch_wait_seconds - before.link.fetch_wait_seconds) / steps
        print(
            f"{name}: {(after.total_reads - before.total_reads).miss_rate:.1%} misses, step {plain[1]:.0f}, "
            f"reported wait {waited:.0f}; metrics add {extra[1]:.0f} "
            f"(quartiles {extra[0]:.0f}, {extra[2]:.0f})"
        )
    registry, collector = CollectorRegistry(), EngineCollector(recorder.snapshot)
    registry.register(collector)
    print(f"Engine.metrics(): {microseconds(recorder.snapshot):.0f}")
    print(f"A scrape: {microseconds(lambda: generate_latest(registry)):.0f}")
    print(f"The dashboard's reading: {microseconds(Watch('', collector.collect).poll):.0f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
