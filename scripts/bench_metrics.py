"""What metrics and the self-check add to a decode step.

A step here is V4-Flash's 21 appends and selections over random rows, so no other work hides the cost.
The kinds of step take turns.
"""

import random
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Annotated, NoReturn

import torch
import typer
from prometheus_client import CollectorRegistry, generate_latest
from torch import Tensor

from hisparse import CacheSettings, Completion, EngineSettings, KVManager, Sampling, Step, load_layout
from hisparse.bench.synthetic import fill_pools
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


class Load:
    """A spilled batch, with the engine's own recorder."""

    def __init__(self, requests: int, steps: int, metered: bool = True, verify_rows: float = 0) -> None:
        layout, room = load_layout("deepseek-v4-flash"), CONTEXT + 2 * (steps + WARM_UP_STEPS)
        settings = CacheSettings(
            max_requests=requests, max_tokens=room, offload="always", verify_rows=verify_rows
        )
        cache = self.cache = KVManager(layout, settings)
        scheduler = Scheduler(cache, 1, 0)
        ends = Exports(cache, scheduler.reuse, no_peer), Imports(cache, scheduler, 1, no_peer)
        self.recorder = Recorder(EngineSettings(), cache, scheduler, *ends)
        self._metered = cache.meter.times_fetches = metered
        results = [Completion(id=number, prompt_tokens=CONTEXT) for number in range(requests)]
        self._batch = {Sequence(result, [], Sampling(), 0, random.Random()): 1 for result in results}
        for result in results:
            cache.admit(result.id, room)
            cache.begin_step({result.id: CONTEXT})
        fill_pools(cache, torch.Generator(cache.device).manual_seed(0))
        self._weights = torch.ones((requests, HEADS), device=cache.device)
        self._rows = torch.randn((requests, layout.row_format.elements), device=cache.device)
        self._runner = GraphRunner(self._forward)

    def step(self, queries: Tensor) -> float:
        """Microseconds. The calls are those of `Engine.step`."""
        cache, batch, began = self.cache, self._batch, time.perf_counter()
        output = self._runner(queries, cache.begin_step(dict.fromkeys(range(len(batch)), 1), len(batch)))
        if self._metered:
            self.recorder.launched(batch)
        output.tolist()
        if self._metered:
            self.recorder.fetched(batch)
            self.recorder.stepped(batch, began)
            self.recorder.extended(batch)
        if cache.corrupted():
            raise SystemExit("The self-check found a wrong row.")
        return 1e6 * (time.perf_counter() - began)

    def _forward(self, queries: Tensor, step: Step) -> Tensor:
        for layer in map(self.cache.layer, self.cache.layout.groups):
            layer.append(step, self._rows)
            for part in layer.read(layer.select_top_k(step, queries, self._weights, background=True)):
                result = part.slots[:, 0] + 1  # Stands for the attention.
        return result


def added(times: list[float], base: list[float]) -> str:
    low, median, high = statistics.quantiles(more - less for more, less in zip(times, base, strict=True))
    return f"{median:.0f} (quartiles {low:.0f}, {high:.0f})"


def main(
    requests: Annotated[int, typer.Argument(min=1)] = 64, steps: Annotated[int, typer.Argument(min=2)] = 200
) -> None:
    loads = Load(requests, steps, False), Load(requests, steps), Load(requests, steps, verify_rows=0.01)
    cache, recorder = loads[1].cache, loads[1].recorder
    queries = torch.randn((requests, HEADS, cache.layout.key_format.elements), device=cache.device).bfloat16()
    print(f"{recorder.snapshot().device}, {requests} requests; microseconds")
    for name, drift in (("No misses", 0), ("Drifting queries", 0.1)):
        times: dict[Load, list[float]] = {load: [] for load in loads}
        for number in range(-WARM_UP_STEPS, steps):
            if not number:
                times, before = {load: [] for load in loads}, cache.stats()
            queries.add_(torch.randn_like(queries), alpha=drift).div_((1 + drift**2) ** 0.5)[0, 0, 0].item()
            for load in random.sample(loads, len(loads)):
                times[load].append(load.step(queries))
        (plain, metered, checked), after = times.values(), cache.stats()
        waited = 1e6 * (after.link.fetch_wait_seconds - before.link.fetch_wait_seconds) / steps
        print(
            f"{name}: {(after.total_reads - before.total_reads).miss_rate:.1%} misses, "
            f"step {statistics.median(plain):.0f}, reported wait {waited:.0f}; "
            f"metrics add {added(metered, plain)}, and checking 1% of rows {added(checked, metered)}"
        )
    registry, collector = CollectorRegistry(), EngineCollector(recorder.snapshot)
    registry.register(collector)
    print(f"Engine.metrics(): {microseconds(recorder.snapshot):.0f}")
    print(f"A scrape: {microseconds(lambda: generate_latest(registry)):.0f}")
    print(f"The dashboard's reading: {microseconds(Watch('', collector.collect).poll):.0f}")


if __name__ == "__main__":
    typer.run(main)
