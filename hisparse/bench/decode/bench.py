"""Runs the decode benchmark."""

import gc
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from msgspec import structs
from torch import Tensor

from hisparse.bench.decode import overheads
from hisparse.bench.decode.budget import LIGHT_BATCHES, Budget
from hisparse.bench.decode.equal_time import at_equal_time
from hisparse.bench.decode.floor import against_floor, measure_ceilings
from hisparse.bench.decode.rank import RankWeights
from hisparse.bench.decode.rig import SPARE_TOKENS, Rig
from hisparse.errors import CapacityError
from hisparse.layout.builder import build_layout
from hisparse.layout.config import load_config
from hisparse.memory.device import available_bytes, choose_device, require_memory
from hisparse.models.deepseek_v4.config import AttentionConfig, BodyConfig
from hisparse.models.deepseek_v4.model import Model
from hisparse.offload.settings import CacheSettings, Offload
from hisparse.progress import Track, silent
from hisparse.results.decode import (
    FP4_VERSION,
    Comparison,
    DecodePoint,
    DecodeResult,
    DecodeSettings,
    Selections,
)
from hisparse.results.floor import Part
from hisparse.results.timing import Timing
from hisparse.traces.selections import at_rate, check_trace, from_traces
from hisparse.traces.trace import load_trace
from hisparse.units import GIB

_WARM_UP_STEPS, _UNTIMED_STEPS = 64, 2
_SCHEDULER_REQUESTS, _PINNED_BYTES = 256, 64 * GIB


def free_card_bytes(device: torch.device) -> int | None:
    return available_bytes(device) if device.type == "cuda" else None


class DecodeBench:
    """All input is checked before the model is built, and a whole card's budget once more after."""

    def __init__(self, settings: DecodeSettings, track: Track = silent) -> None:
        self.settings, self._track, self.device = settings, track, choose_device(settings.device)
        config = load_config(settings.model).replace(n_routed_experts=settings.experts)
        body, self._attention, self.layout = (
            BodyConfig.of(config),
            AttentionConfig.of(config),
            build_layout(config, key_format=settings.key_format),
        )
        if not self.layout.groups:
            raise config.error("it has no ratio-4 layer, so nothing to offload")
        self._steps = _WARM_UP_STEPS + _UNTIMED_STEPS + settings.samples
        self._traces = [load_trace(name) for name in settings.traces]
        for name, trace in zip(settings.traces, self._traces, strict=True):
            check_trace(
                name, trace, self.layout.top_k, min(settings.contexts) // self.layout.ratio, self._steps
            )
        experts = (
            body.num_hidden_layers * settings.experts * 3 * body.hidden_size * body.moe_intermediate_size // 2
        )
        self._budget = self._checked_budget(experts)
        self._weights = RankWeights(
            torch.bfloat16 if self.device.type == "cuda" else torch.float32, self.device
        )
        self.model = Model(config, self._weights, max(settings.contexts) + SPARE_TOKENS, track=track)
        self._ceilings = measure_ceilings(self._weights.dtype, self.device)
        if self._budget.whole_card:  # Only now is it known what all the weights take.
            self._budget = self._checked_budget(0)
        self._resident_step: list[Part] = []
        self.points: list[DecodePoint] = []

    def run(self) -> DecodeResult:
        settings, context = self.settings, self.settings.main_context
        pinned_bytes = min(_PINNED_BYTES, self._budget.host_bytes)
        pinning = overheads.pinning_seconds(pinned_bytes, self.device)
        comparisons = [self.compare(context) for context in settings.contexts]
        modes: tuple[Offload, ...] = ("always", "never") if settings.first_token else ()
        lru = None if settings.policy == "lru" else self.under_lru(context)
        light_load = self.light_load(context)
        gc.collect()
        return DecodeResult(
            version=FP4_VERSION if settings.key_format == "fp4" else 1,
            device=torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU",
            settings=self._budget.applied_to(settings),
            comparisons=comparisons,
            points=self.points,
            lru=lru,
            auto_over_never=light_load,
            ceilings=self._ceilings,
            resident_step=self._resident_step,
            first_token_seconds={
                modes[i]: overheads.first_token_seconds(
                    self.model, self.layout, context, modes[i], self.device
                )
                for i in self._track(range(len(modes)), "Prefilling")
            },
            scheduler_requests=_SCHEDULER_REQUESTS,
            scheduler_step=overheads.scheduler_time(
                self.layout, _SCHEDULER_REQUESTS, 5 * settings.samples, self.device
            ),
            pinned_bytes=pinned_bytes,
            pinning_seconds=pinning,
        )

    def compare(self, context: int) -> Comparison:
        settings, _ = self._budget.largest(context, "never")
        most = settings.max_requests
        with self.rig(settings) as rig:
            resident = self._sweep(rig, {1, most // 3, most})[-1]
            if context == self.settings.main_context:
                rows = next(self.selections(rig, most, "traces"))
                self._resident_step = against_floor(
                    rig, rows, resident.step.median, self._weights, self._attention, self._ceilings
                )
        del rig
        settings, limited_by = self._budget.largest(context, "always")
        batch = settings.max_requests
        with self.rig(settings) as rig:
            sweep = self._sweep(rig, {1, most // 3, most, (most + batch) // 2, batch})
            offloaded = sweep[-1]
            self.points += [self.measure(rig, batch, "15% misses"), self.measure(rig, batch, "no reuse")]
            no_fetch = self.measure(rig, batch, fetching=False)  # Last, since it spoils the hot buffers.
            self.points.append(no_fetch)
        return Comparison(
            context=context,
            resident=resident,
            offloaded=offloaded,
            limited_by=limited_by,
            speedup=offloaded.tokens_per_second / resident.tokens_per_second,
            share_of_no_fetch=offloaded.tokens_per_second / no_fetch.tokens_per_second,
            equal_time=at_equal_time(resident, sweep),
        )

    def light_load(self, context: int) -> dict[int, float]:
        """The two modes take turns, so that a drift in the clock rate meets both."""
        caches, ratios = self._budget.light(context), {}
        with self.rig(caches[0]) as auto, self.rig(caches[1]) as never:
            for batch in sorted({min(batch, caches[0].max_requests) for batch in LIGHT_BATCHES}):
                for rig in (auto, never):
                    rig.begin(batch, ())
                steps = itertools.islice(
                    self.selections(auto, batch, "traces"), _UNTIMED_STEPS + 4 * self.settings.samples
                )
                times = [(auto.step(rows), never.step(rows)) for rows in steps][_UNTIMED_STEPS:]
                ratios[batch] = Timing.of([first / second for first, second in times]).median
            if (reads := auto.cache.stats().total_reads).hits + reads.misses:
                raise CapacityError("the light load did not stay resident", "gpu", permanent=True)
        return ratios

    def under_lru(self, context: int) -> DecodePoint:
        """The largest offloaded batch again, with nothing changed but the policy."""
        settings = structs.replace(self._budget.largest(context, "always")[0], policy="lru")
        with self.rig(settings) as rig:
            return self.measure(rig, settings.max_requests)

    @contextmanager
    def rig(self, settings: CacheSettings) -> Iterator[Rig]:
        gc.collect()  # The last rig's pools must go first, and its kernels refer back to it.
        torch.cuda.empty_cache()  # Or a small tensor may settle in their place, and no second pool fits.
        rig = Rig(self.model, self.layout, settings, self.device)
        with rig.cache:
            yield rig

    def selections(self, rig: Rig, batch: int, kind: Selections) -> Iterator[Tensor]:
        shape = rig.shape(batch)
        if kind == "traces":
            return from_traces(self._traces, shape, self._steps)
        misses = shape.k if kind == "no reuse" else max(round(0.15 * shape.k), 1)
        return (rows for rows, _ in itertools.islice(at_rate(misses, shape), self._steps))

    def measure(
        self, rig: Rig, batch: int, kind: Selections = "traces", fetching: bool = True
    ) -> DecodePoint:
        steps, cache = self.selections(rig, batch, kind), rig.cache
        rig.begin(batch, itertools.islice(steps, _WARM_UP_STEPS), fetching)
        for rows in itertools.islice(steps, _UNTIMED_STEPS):
            rig.step(rows)
        before, times = cache.stats().total_reads, []
        for rows in itertools.islice(steps, self.settings.samples):
            times.append(rig.step(rows))
        if fetching and cache.settings.offload == "always":
            rig.check(rows)
        timing = Timing.of(times)
        return DecodePoint(
            context=rig.context,
            offload=cache.settings.offload,
            batch=batch,
            selections=kind,
            hot_rows=cache.geometry.hot_rows,
            fetching=fetching,
            miss_rate=(cache.stats().total_reads - before).miss_rate,
            step=timing,
            tokens_per_second=1e6 * batch / timing.median,
        )

    def _checked_budget(self, unbuilt_bytes: int) -> Budget:
        """Raises unless every cache fits beside so many bytes of weights that are still to come."""
        settings = self.settings
        free = free_card_bytes(self.device) if settings.whole_card else None
        budget = Budget.of(self.layout, settings, None if free is None else free - unbuilt_bytes)
        for context in settings.contexts:
            budget.largest(context, "never"), budget.largest(context, "always")
        caches = max(budget.gpu_bytes, 2 * (budget.light(settings.main_context)[0].gpu_bytes or 0))
        require_memory(caches + unbuilt_bytes, self.device, "the cache with the experts", "gpu")
        return budget

    def _sweep(self, rig: Rig, sizes: set[int]) -> list[DecodePoint]:
        """Measures these batches, as far as the rig holds them, from the smallest up."""
        settings = rig.cache.settings
        batches = sorted({min(max(size, 1), settings.max_requests) for size in sizes})
        label = f"{rig.context:,} tokens, offload {settings.offload}"
        self.points += [self.measure(rig, batches[i]) for i in self._track(range(len(batches)), label)]
        return self.points[-len(batches) :]
