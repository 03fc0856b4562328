"""Joins a miss curve, memory budgets and costs: which hot buffer is best, and whether offload pays."""

from collections.abc import Sequence

from msgspec import Struct, structs

from hisparse.cache.sizing import Sizing
from hisparse.errors import CapacityError
from hisparse.layout.layout import Layout
from hisparse.offload.settings import MAX_HOT_ROWS, CacheSettings
from hisparse.planner.capacity import fit_under_auto
from hisparse.planner.costs import Costs
from hisparse.planner.fetch import fetch_ms
from hisparse.planner.misses import MOST_STEPS, MissRates, miss_rates
from hisparse.progress import Track, silent
from hisparse.traces.trace import WARMUP_STEPS, Trace
from hisparse.units import GIB, format_bytes

LEAST_GAIN = 1.05  # A smaller one is within the error of the costs.
LEAST_STEPS = WARMUP_STEPS + 32  # Of a trace. The misses of a shorter one are a cold start's, or noise.
MOST_REQUESTS = 4096
DEFAULT_GPU_BYTES = 24 * GIB
_SELECTIONS = (1, 1.5, 2, 3, 4, 6, 8)  # That the hot buffers of the curve hold.
_AS_GOOD = 0.99  # Of the best throughput.


class Load(Struct, frozen=True, kw_only=True):
    """Decode at one concurrency."""

    requests: int
    step_ms: float = 0
    tokens_per_second: float = 0
    fetch_ms: float = 0  # All resolves and fetches of a step, whether or not they hide.
    host_to_device_gb_per_second: float = 0
    device_to_host_gb_per_second: float = 0


class Option(Struct, frozen=True, kw_only=True):
    """One size of hot buffer under the default policy, with as many requests as fit."""

    hot_rows: int
    miss_rate: MissRates
    fetched_bytes_per_token: float
    host_pool_bytes: int
    limited_by: str  # "gpu", "host" or "requests"
    load: Load
    pays_from_requests: int | None


class Forecast(Struct, frozen=True, kw_only=True):
    gpu_bytes: int
    curve: list[Option]
    resident: Load
    best: Option
    conclusive: bool  # If not, `best`, `pays` and `speedup` mean little, and `doubt` says why.
    doubt: str | None
    pays: bool
    speedup: float | None  # None if no request fits without offload.
    pays_from_tokens: int | None  # The shortest context, in powers of two, with these misses and costs.
    costs: Costs
    extrapolated: list[str]  # A sentence for each way in which the curve goes beyond what was timed.
    assumed: list[str]  # All that neither a flag, a file nor the trace gave.


class Planner:
    """For requests of `settings.max_tokens` in mode "auto", and at most `settings.max_requests` at once."""

    def __init__(self, layout: Layout, settings: CacheSettings, costs: Costs) -> None:
        self._layout, self._settings, self._costs = layout, settings, costs
        self._gpu_bytes = DEFAULT_GPU_BYTES if settings.gpu_bytes is None else settings.gpu_bytes
        self._selected_rows = min(layout.top_k, settings.max_tokens // layout.ratio)
        whole = Sizing.of(layout, structs.replace(settings, offload="never")).limits(self._gpu_bytes)["gpu"]
        self._resident = self._load(min(whole, settings.max_requests), 0, 0)

    def forecast(self, traces: Sequence[Trace], warmup: int | None = None, track: Track = silent) -> Forecast:
        layout, settings, resident = self._layout, self._settings, self._resident
        # Beside each draft's selection, a hot buffer needs the room that it has without drafts.
        drafts = settings.max_queries - 1
        usual = {
            min(int((drafts + more) * layout.top_k), MAX_HOT_ROWS) for more in _SELECTIONS[2 * bool(drafts) :]
        }
        sizes = sorted(usual | {settings.hot_rows or min(usual)})
        rates = miss_rates(traces, layout.top_k, sizes, warmup, track)
        curve = [self._option(*pair) for pair in zip(sizes, rates, strict=True)]
        most = max(option.load.tokens_per_second for option in curve)
        if not most and not resident.requests:
            least = min(self._sizing(size).least_gpu_bytes for size in sizes)
            pool = "gpu" if least > self._gpu_bytes else "host"
            size = format_bytes(least if pool == "gpu" else self._sizing(sizes[0]).request_host_bytes)
            raise CapacityError(f"no request fits: one needs {size} of the {pool} pool", pool, permanent=True)
        # Of those that are about as fast, the largest is the safest against traffic that misses more.
        good = [option for option in curve if option.load.tokens_per_second >= _AS_GOOD * most]
        best = max(good, key=lambda option: (bool(option.pays_from_requests), option.hot_rows))
        return Forecast(
            gpu_bytes=self._gpu_bytes,
            curve=curve,
            resident=resident,
            best=best,
            conclusive=not (doubt := self._doubt(traces, best)),
            doubt=doubt,
            pays=best.pays_from_requests is not None,
            speedup=best.load.tokens_per_second / resident.tokens_per_second if resident.requests else None,
            pays_from_tokens=self._pays_from_tokens(best),
            costs=self._costs,
            extrapolated=self._costs.extrapolations(max(o.load.requests for o in curve), settings.max_tokens),
            assumed=[*self._costs.assumed, *self._assumptions(traces)],
        )

    def loads(self, hot_rows: int, miss_rate: float) -> list[Load]:
        """At every concurrency that fits. Once some must spill, all that can are taken to spill whole."""
        requests, offloaded, _ = self._capacity(self._sizing(hot_rows))
        return self._loads(requests, offloaded, miss_rate)

    def _doubt(self, traces: Sequence[Trace], best: Option) -> str | None:
        if not any(self._long_enough(trace, best.hot_rows) for trace in traces):
            return f"a trace needs {LEAST_STEPS} steps, and more rows than the hot buffer"
        # Where only one way runs anything, or both run the same batch, no step time can change the verdict.
        if self._costs.borrowed and 0 < self._resident.requests < best.load.requests:
            return "the step times are another model's; give --step-ms and --request-ms"
        return None

    def _pays_from_tokens(self, best: Option) -> int | None:
        for power in range(10, self._layout.max_tokens.bit_length()):
            other = Planner(self._layout, structs.replace(self._settings, max_tokens=1 << power), self._costs)
            requests, offloaded, _ = other._capacity(other._sizing(best.hot_rows))
            rate = other._load(requests, offloaded, best.miss_rate.decayed).tokens_per_second
            if rate and rate >= LEAST_GAIN * other._resident.tokens_per_second:
                return 1 << power
        return None

    def _long_enough(self, trace: Trace, hot_rows: int) -> bool:
        """A history that fits the hot buffer hardly misses, so it says nothing of a much longer one."""
        layout, rows = self._layout, int(trace.rows[-1])
        fits = rows * layout.top_k <= hot_rows * min(trace.topk.shape[2], layout.top_k)
        return len(trace.rows) >= LEAST_STEPS and not (fits and self._much_shorter(rows * layout.ratio))

    def _much_shorter(self, tokens: int) -> bool:
        """Than the context that is planned for."""
        return 2 * tokens <= self._settings.max_tokens

    def _loads(self, requests: int, offloaded: int, miss_rate: float) -> list[Load]:
        return [
            self._load(count, min(count, offloaded) if count > self._resident.requests else 0, miss_rate)
            for count in range(1, requests + 1)
        ]

    def _option(self, hot_rows: int, rates: MissRates) -> Option:
        sizing = self._sizing(hot_rows)
        requests, offloaded, limited_by = self._capacity(sizing)
        loads = self._loads(requests, offloaded, rates.decayed)
        enough = LEAST_GAIN * self._resident.tokens_per_second
        return Option(
            hot_rows=hot_rows,
            miss_rate=rates,
            fetched_bytes_per_token=self._fetched_bytes(rates.decayed),
            host_pool_bytes=offloaded * sizing.request_host_bytes,
            limited_by=limited_by,
            load=loads[-1] if loads else Load(requests=0),
            pays_from_requests=next((x.requests for x in loads if x.tokens_per_second >= enough), None),
        )

    def _capacity(self, sizing: Sizing) -> tuple[int, int, str]:
        """The requests that fit, how many of them are offloaded, and what keeps out another."""
        most = self._settings.max_requests
        requests, offloaded, pool = fit_under_auto(sizing, self._gpu_bytes, self._settings.host_bytes)
        if requests >= most:
            requests, offloaded, pool = (
                most,
                min(offloaded, most),
                "host" if pool == "host" and offloaded < most else "requests",
            )
        if requests < self._resident.requests:  # The spill area would cost more than it gains.
            return self._resident.requests, 0, pool
        return requests, offloaded, pool

    def _load(self, requests: int, offloaded: int, miss_rate: float) -> Load:
        if not requests:
            return Load(requests=0)
        layout, costs = self._layout, self._costs
        fetch = fetch_ms(costs.fetch, layout, offloaded * self._selected_rows, miss_rate) if offloaded else 0
        step = costs.step.milliseconds(layout, self._settings.max_tokens, requests, fetch)
        appended_bytes = layout.rows_per_page * layout.row_format.row_bytes / layout.page_tokens
        return Load(
            requests=requests,
            step_ms=step,
            tokens_per_second=1000 * requests / step,
            fetch_ms=fetch,
            host_to_device_gb_per_second=offloaded * self._fetched_bytes(miss_rate) / step / 1e6,
            device_to_host_gb_per_second=offloaded * appended_bytes / step / 1e6,
        )

    def _fetched_bytes(self, miss_rate: float) -> float:
        return (
            miss_rate * self._selected_rows * self._layout.selected_layers * self._layout.row_format.row_bytes
        )

    def _sizing(self, hot_rows: int) -> Sizing:
        settings = structs.replace(self._settings, offload="auto", hot_rows=hot_rows, max_requests=1)
        return Sizing.of(self._layout, settings)

    def _assumptions(self, traces: Sequence[Trace]) -> list[str]:
        layout, settings, notes = self._layout, self._settings, []
        if settings.gpu_bytes is None:
            notes.append(f"The GPU has {format_bytes(self._gpu_bytes)} for the cache: give --gpu-gib.")
        if settings.max_queries > 1:
            notes.append("Drafts enlarge the hot buffers, but take no time and give no token.")
        if settings.host_bytes is None:
            notes.append("Host memory is no limit: give --host-gib.")
        if (k := min(trace.topk.shape[2] for trace in traces)) < layout.top_k:
            notes.append(
                f"Top-{layout.top_k} misses as the trace's top-{k} does, with hot rows in proportion."
            )
        if self._much_shorter(tokens := min(int(trace.rows[-1]) for trace in traces) * layout.ratio):
            notes.append(
                f"Requests miss no more than the trace of {tokens:,} tokens; longer ones usually do."
            )
        if (steps := min(len(trace.rows) for trace in traces)) <= 2 * WARMUP_STEPS:
            notes.append(f"A trace of only {steps} steps is typical; record a few hundred.")
        if (steps := max(len(trace.rows) for trace in traces)) > MOST_STEPS:
            notes.append(f"The first {MOST_STEPS:,} of the trace's {steps:,} steps stand for all.")
        return notes
