"""Our counters, on their way to vLLM's log and /metrics."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from prometheus_client import REGISTRY
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from hisparse.transport.stats import FAILURES


class Metric(NamedTuple):
    label: str  # "" for none, and then its one value has that key too.
    help: str


# A name that ends in _total is a counter, and is reported as its increase. Any other is a gauge.
METRICS = {
    "hisparse_cache_resident_hits_total": Metric(
        "layer", "Rows selected in decode and found in a resident page."
    ),
    "hisparse_cache_hits_total": Metric("layer", "Rows selected in decode and found in a hot buffer."),
    "hisparse_cache_misses_total": Metric("layer", "Rows selected in decode and fetched from the host."),
    "hisparse_host_to_device_bytes_total": Metric("path", "Bytes of rows that one rank read from the host."),
    "hisparse_pool_used_bytes": Metric("pool", "Bytes that requests and leases hold."),
    "hisparse_pool_capacity_bytes": Metric("pool", "The size of a pool."),
    "hisparse_pool_reclaimable_bytes": Metric("pool", "Used bytes that admission may take back."),
    "hisparse_spilled_pages_total": Metric("", "Pages that left the GPU."),
    "hisparse_promoted_pages_total": Metric("", "Spilled pages that came back."),
    "hisparse_verified_rows_total": Metric("", "Rows compared with their host copies."),
    "hisparse_wrong_rows_total": Metric("", "Rows that differed from their host copies."),
    "hisparse_transfer_bytes_total": Metric("direction", "Bytes of whole transfers between servers."),
    "hisparse_transfer_failures_total": Metric("fault", "Transfers between servers that failed."),
}


@dataclass
class Stats(KVConnectorStats):
    """`data` holds each metric's values by label."""

    def reset(self) -> None:
        self.data: dict[str, dict[str, int]] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Stats":
        merged = {name: dict(values) for name, values in self.data.items()}
        for name, values in other.data.items():
            own = merged.setdefault(name, {})
            for label, value in values.items():
                own[label] = value + (own.get(label, 0) if name.endswith("_total") else 0)
        self.data = merged
        return self

    def reduce(self) -> dict[str, int]:
        return {name: sum(values.values()) for name, values in self.data.items() if name.endswith("_total")}


class Exposition(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = {}
        for name, (label, text) in METRICS.items():
            # Before a second engine in one process, vLLM removes only the metrics with its own prefix.
            if earlier := REGISTRY._names_to_collectors.get(name):
                REGISTRY.unregister(earlier)
            labels = [*self._labelnames, *filter(None, [label])]
            if name.endswith("_total"):
                self._metrics[name] = self._counter_cls(name, text, labels)
            else:
                self._metrics[name] = self._gauge_cls(name, text, labels, multiprocess_mode="mostrecent")
        for engine in self.per_engine_labelvalues:
            self.observe({"hisparse_transfer_failures_total": dict.fromkeys(FAILURES, 0)}, engine)

    def observe(self, transfer_stats_data: dict[str, dict[str, int]], engine_idx: int = 0) -> None:
        for name, values in transfer_stats_data.items():
            for label, value in values.items():
                series = self._metrics[name].labels(
                    *self.per_engine_labelvalues[engine_idx], *filter(None, [label])
                )
                (series.inc if name.endswith("_total") else series.set)(value)
