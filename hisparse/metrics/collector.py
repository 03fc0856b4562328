"""An engine's metrics as Prometheus families. The vLLM connector uses the same names for what it reports."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from hisparse.histogram import BOUNDS, Histogram
from hisparse.metrics.snapshot import Metrics
from hisparse.transport.stats import FAILURES


class EngineCollector(Collector):
    """Register `EngineCollector(engine.metrics)` in a registry. Collecting waits for no step."""

    def __init__(self, read: Callable[[], Metrics]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        now = self._read()
        about = {(now.version, now.role, now.device, now.offload): 1}
        yield _family("worker_info", "What this worker is.", about, "version", "role", "device", "offload")
        for part in (_requests, _tokens, _pools, _reads, _transfers):
            yield from part(now)


class RouterCollector(Collector):
    """The gauges by which routers such as llm-d choose a worker, under vLLM's names."""

    def __init__(self, read: Callable[[], Metrics], model: str) -> None:
        self._read, self._model = read, model

    def collect(self) -> Iterator[Metric]:
        now = self._read()
        held = max(
            (now.pools[name].used - spare) / max(now.pools[name].capacity, 1)
            for name, spare in now.reclaimable_bytes.items()
        )
        for name, text, value in (
            ("num_requests_running", "Requests that are on the GPU.", now.running),
            ("num_requests_waiting", "Requests that wait or are importing.", now.waiting + now.importing),
            ("kv_cache_usage_perc", "The held share of the fuller pool, from 0 to 1.", max(held, 0)),
        ):
            family = GaugeMetricFamily(f"vllm:{name}", text, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family


def _requests(now: Metrics) -> Iterator[Metric]:
    yield _family("requests_running", "Requests that are on the GPU.", now.running)
    yield _family("requests_waiting", "Requests that wait for admission.", now.waiting)
    yield _family("requests_importing", "Requests whose cache is to come from a peer.", now.importing)
    yield _family("requests_capacity", "The most requests that can run.", now.pools["requests"].capacity)
    blocked = {pool: pool == now.blocked_by for pool in now.pools}
    yield _family("admission_blocked", "1 for the pool that holds up the queue.", blocked, "pool")
    yield _family("preemptions_total", "Requests moved off the GPU for others.", now.preemptions)


def _tokens(now: Metrics) -> Iterator[Metric]:
    yield _family("generated_tokens_total", "Tokens added to replies.", now.generated_tokens)
    yield _family("prefill_tokens_total", "Tokens computed other than by decoding.", now.prefill_tokens)
    yield _family("prefix_query_tokens_total", "Prompt tokens looked up for reuse.", now.prefix_query_tokens)
    yield _family("prefix_hit_tokens_total", "Prompt tokens that were reused.", now.prefix_hit_tokens)
    yield _family("import_hit_tokens_total", "Imported tokens that were here already.", now.import_hit_tokens)
    yield _family("remembered_conversations", "Texts that no other continues.", now.remembered_conversations)
    yield _family("remembered_bytes", "Their host bytes, shared with requests or not.", now.remembered_bytes)
    yield _family("resumes_total", "Requests that took blocks from the host pool.", now.resumes)
    yield _family("resume_seconds_total", "Time in which those blocks were copied.", now.resume_seconds)
    yield _family("steps_total", "Forward passes.", now.steps, "kind")
    yield _family("step_seconds_total", "Time in steps, scheduling included.", now.step_seconds, "kind")
    yield _histogram(
        "time_to_first_token_seconds", "From a request's arrival.", {(): now.time_to_first_token}
    )
    yield _histogram("time_per_token_seconds", "Between two tokens of a reply.", {(): now.time_per_token})


def _pools(now: Metrics) -> Iterator[Metric]:
    pools = {name: now.pools[name] for name in ("gpu", "host")}
    capacity = {name: pool.capacity for name, pool in pools.items()}
    yield _family("pool_capacity_bytes", "The size of a pool.", capacity, "pool")
    yield _family("pool_used_bytes", "Bytes in use.", {name: p.used for name, p in pools.items()}, "pool")
    yield _family(
        "pool_reclaimable_bytes", "Used bytes that admission may take back.", now.reclaimable_bytes, "pool"
    )
    yield _family("spilled_pages_total", "Pages that left the GPU.", now.spilled_pages)
    yield _family("promoted_pages_total", "Spilled pages that came back.", now.promoted_pages)


def _reads(now: Metrics) -> Iterator[Metric]:
    for name, field, where in (
        ("cache_resident_hits_total", "resident", "found in a resident page"),
        ("cache_hits_total", "hits", "found in a hot buffer"),
        ("cache_misses_total", "misses", "fetched from the host"),
    ):
        counts = {layer: getattr(own, field) for layer, own in now.reads.items()}
        yield _family(name, f"Rows selected in decode and {where}.", counts, "layer")
    yield _family("verified_rows_total", "Rows compared with their host copies.", now.checks.checked)
    yield _family("wrong_rows_total", "Rows that differed from their host copies.", now.checks.wrong)
    link = now.link
    yield _family("host_to_device_bytes_total", "Read from the host pool.", link.host_to_device_bytes, "path")
    yield _family(
        "device_to_host_bytes_total", "Written to the host pool.", link.device_to_host_bytes, "path"
    )
    yield _family("fetch_wait_seconds_total", "Time that decode waited for rows.", link.fetch_wait_seconds)


def _transfers(now: Metrics) -> Iterator[Metric]:
    ends = {"sent": now.exports, "received": now.imports}
    moved = {name: end.bytes for name, end in ends.items()} | {"spilled": now.nixl_spill_bytes}
    yield _family("transfer_bytes_total", "Bytes that NIXL has moved.", moved, "direction")
    latency = {(name,): end.latency for name, end in ends.items()}
    yield _histogram("transfer_seconds", "Transfers that succeeded.", latency, "direction")
    failures = {(name, fault): end.failures.get(fault, 0) for name, end in ends.items() for fault in FAILURES}
    yield _family("transfer_failures_total", "Transfers that failed.", failures, "direction", "fault")
    slots = {name: end.slots_in_use for name, end in ends.items()}
    yield _family("staging_slots_in_use", "Slots of the staging ring that hold a chunk.", slots, "direction")


def _family(name: str, text: str, values: float | Mapping[Any, float], *labels: str) -> Metric:
    """A counter if the name ends in _total, or else a gauge. With several labels, the keys are tuples."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"hisparse_{name}", text, labels=labels)
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric([*map(str, key if isinstance(key, tuple) else [key])], float(value))
    return family


def _histogram(name: str, text: str, values: Mapping[Any, Histogram], *labels: str) -> Metric:
    family = HistogramMetricFamily(f"hisparse_{name}", text, labels=labels)
    for key, histogram in values.items():
        below = itertools.accumulate(histogram.counts.get(bound, 0) for bound in BOUNDS)
        buckets = [*zip(map(str, BOUNDS), below, strict=True), ("+Inf", histogram.count)]
        family.add_metric(key, buckets, histogram.seconds)
    return family
