"""Runs the decode benchmark."""

import gc
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hisparse.analysis.decode import overheads
from hisparse.analysis.decode.floor import Ceilings, Part, against_floor
from hisparse.analysis.decode.rank import RankWeights
from hisparse.analysis.decode.result import Comparison, DecodePoint, DecodeResult, DecodeSettings, Selections
from hisparse.analysis.decode.rig import SPARE_TOKENS, Rig
from hisparse.analysis.selections import at_rate, check_trace, from_traces
from hisparse.analysis.timing import Timing
from hisparse.analysis.trace import load_trace
from hisparse.cache.geometry import Geometry
from hisparse.cache.memory import available_host_bytes, require_memory
from hisparse.cache.settings import CacheSettings, Offload
from hisparse.cache.sizing import Sizing
from hisparse.errors import CapacityError
from hisparse.kernels.backend import choose_device
from hisparse.layout.builder import build_layout
from hisparse.layout.config import load_config
from hisparse.models.deepseek_v4.config import AttentionConfig, BodyConfig
from hisparse.models.deepseek_v4.model import Model
from hisparse.progress import Track, silent
from hisparse.units import GIB, format_bytes

_WARM_UP_STEPS, _UNTIMED_STEPS = 64, 2
_LIGHT_BATCHES, _SCHEDULER_REQUESTS, _PINNED_BYTES = (1, 16), 256, 64 * GIB


class DecodeBench:
    """All input is checked before the model is built."""

    def __init__(self, settings: DecodeSettings, track: Track = silent) -> None:
        self.settings, self._track, self.device = settings, track, choose_device(settings.device)
        config = load_config(settings.model).replace(n_routed_experts=settings.experts)
        body, self._attention, self.layout = (
            BodyConfig.of(config),
            AttentionConfig.of(config),
            build_layout(config),
        )
        if not self.layout.groups:
            raise config.error("it has no ratio-4 layer, so nothing to offload")
        self._host_bytes = settings.host_bytes or available_host_bytes() * 4 // 5
        self._steps = _WARM_UP_STEPS + _UNTIMED_STEPS + settings.samples
        self._traces = [load_trace(name) for name in settings.traces]
        for name, trace in zip(settings.traces, self._traces, strict=True):
            check_trace(
                name, trace, self.layout.top_k, min(settings.contexts) // self.layout.ratio, self._steps
            )
        for context in settings.contexts:
            self.largest_batch(context, "never"), self.largest_batch(context, "always")
        experts = (
            body.num_hidden_layers * settings.experts * 3 * body.hidden_size * body.moe_intermediate_size // 2
        )
        caches = max(settings.gpu_bytes, 2 * self._light_sizes(settings.main_context)[1])
        require_memory(caches + experts, self.device, "the cache with the experts", "gpu")
        self._weights = RankWeights(
            torch.bfloat16 if self.device.type == "cuda" else torch.float32, self.device
        )
        self.model = Model(config, self._weights, max(settings.contexts) + SPARE_TOKENS, track=track)
        self._ceilings = Ceilings.measure(self._weights.dtype, self.device)
        self._resident_step: list[Part] = []
        self.points: list[DecodePoint] = []

    def run(self) -> DecodeResult:
        settings, context = self.settings, self.settings.main_context
        pinned_bytes = min(_PINNED_BYTES, self._host_bytes)
        pinning = overheads.pinning_seconds(pinned_bytes, self.device)
        comparisons = [self.compare(context) for context in settings.contexts]
        modes: tuple[Offload, ...] = ("always", "never") if settings.first_token else ()
        light_load = self.light_load(context)
        gc.collect()
        return DecodeResult(
            device=torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU",
            settings=settings,
            comparisons=comparisons,
            points=self.points,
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
        most, _ = self.largest_batch(context, "never")
        with self.rig(context, "never", most) as rig:
            resident = self._sweep(rig, {1, most // 3, most})
            if context == self.settings.main_context:
                rows = next(self.selections(rig, most, "traces"))
                self._resident_step = against_floor(
                    rig, rows, resident.step.median, self._weights, self._attention, self._ceilings
                )
        del rig
        batch, limited_by = self.largest_batch(context, "always")
        with self.rig(context, "always", batch) as rig:
            offloaded = self._sweep(rig, {1, most // 3, most, (most + batch) // 2, batch})
            self.measure(rig, batch, "15% misses")
            self.measure(rig, batch, "no reuse")
            no_fetch = self.measure(rig, batch, fetching=False)  # Last, since it spoils the hot buffers.
        return Comparison(
            context=context,
            resident=resident,
            offloaded=offloaded,
            limited_by=limited_by,
            speedup=offloaded.tokens_per_second / resident.tokens_per_second,
            share_of_no_fetch=offloaded.tokens_per_second / no_fetch.tokens_per_second,
        )

    def light_load(self, context: int) -> dict[int, float]:
        """The two modes take turns, so that a drift in the clock rate meets both."""
        most, whole = self._light_sizes(context)
        ratios = {}
        with self.rig(context, "auto", most, whole) as auto, self.rig(context, "never", most) as never:
            for batch in sorted({min(batch, most) for batch in _LIGHT_BATCHES}):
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

    def _light_sizes(self, context: int) -> tuple[int, int]:
        """The largest light batch, and a budget in which "auto" keeps it resident beside its own tables."""
        most = min(max(_LIGHT_BATCHES), self.largest_batch(context, "never")[0])
        resident = self._sizing(context, "never", most).least_gpu_bytes
        return most, resident * 9 // 8 + self._sizing(context, "auto", most).shared_bytes

    def largest_batch(self, context: int, offload: Offload) -> tuple[int, str]:
        """And the pool that sets it."""
        sizing = self._sizing(context, offload, 1)
        limits = {"gpu": sizing.requests_on_gpu(self.settings.gpu_bytes)}
        if sizing.request_host_bytes:
            limits["host"] = self._host_bytes // sizing.request_host_bytes
        if not limits[pool := min(limits, key=limits.__getitem__)]:
            size = format_bytes(sizing.least_gpu_bytes if pool == "gpu" else sizing.request_host_bytes)
            raise CapacityError(
                f"one request of {context:,} tokens needs {size} of the {pool} pool", pool, True
            )
        return limits[pool], pool

    @contextmanager
    def rig(self, context: int, offload: Offload, batch: int, gpu_bytes: int | None = None) -> Iterator[Rig]:
        gc.collect()  # The last rig's pools must go first, and its kernels refer back to it.
        settings = self._settings(
            context, offload, batch, gpu_bytes or (self.settings.gpu_bytes if offload == "always" else None)
        )
        rig = Rig(self.model, self.layout, settings, context, self.device)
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
        self.points.append(
            DecodePoint(
                context=cache.settings.max_tokens - SPARE_TOKENS,
                offload=cache.settings.offload,
                batch=batch,
                selections=kind,
                hot_rows=cache.pools.geometry.hot_rows,
                fetching=fetching,
                miss_rate=(cache.stats().total_reads - before).miss_rate,
                step=timing,
                tokens_per_second=1e6 * batch / timing.median,
            )
        )
        return self.points[-1]

    def _sweep(self, rig: Rig, sizes: set[int]) -> DecodePoint:
        """Measures these batches, as far as the rig holds them, and returns the largest."""
        settings = rig.cache.settings
        batches = sorted({min(max(size, 1), settings.max_requests) for size in sizes})
        label = f"{settings.max_tokens - SPARE_TOKENS:,} tokens, offload {settings.offload}"
        return [self.measure(rig, batches[i]) for i in self._track(range(len(batches)), label)][-1]

    def _settings(
        self, context: int, offload: Offload, batch: int, gpu_bytes: int | None = None
    ) -> CacheSettings:
        return CacheSettings(
            max_requests=batch,
            max_tokens=context + SPARE_TOKENS,
            offload=offload,
            gpu_bytes=gpu_bytes,
            policy=self.settings.policy,
        )

    def _sizing(self, context: int, offload: Offload, batch: int) -> Sizing:
        return Sizing.of(Geometry.of(self.layout, self._settings(context, offload, batch)))
