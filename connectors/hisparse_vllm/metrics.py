"""Our counters, on their way to vLLM's log and /metrics."""

from dataclasses import dataclass
from typing import Any

from prometheus_client import REGISTRY
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from hisparse.metrics.tally import METRICS, Metric, Values, merged
from hisparse.transport.stats import FAILURES
from hisparse_vllm.settings import Settings

_INFO = "hisparse_worker_info"


@dataclass
class Stats(KVConnectorStats):
    """`data` holds each metric's values by label."""

    def reset(self) -> None:
        self.data: Values = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Stats":
        self.data = merged(self.data, other.data)
        return self

    def reduce(self) -> dict[str, float]:
        return {name: sum(values.values()) for name, values in self.data.items() if name.endswith("_total")}


class Exposition(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = {}
        for name, (label, text) in (METRICS | {_INFO: Metric("offload", "What this worker is.")}).items():
            # Before a second engine in one process, vLLM removes only the metrics with its own prefix.
            if earlier := REGISTRY._names_to_collectors.get(name):
                REGISTRY.unregister(earlier)
            labels = [*self._labelnames, *filter(None, [label])]
            if name.endswith("_total"):
                self._metrics[name] = self._counter_cls(name, text, labels)
            else:
                self._metrics[name] = self._gauge_cls(name, text, labels, multiprocess_mode="mostrecent")
        mode = Settings.parse(self._kv_transfer_config.kv_connector_extra_config).offload
        first: Values = {_INFO: {mode: 1}, "hisparse_transfer_failures_total": dict.fromkeys(FAILURES, 0)}
        for engine in self.per_engine_labelvalues:
            self.observe(first, engine)

    def observe(self, transfer_stats_data: Values, engine_idx: int = 0) -> None:
        for name, values in transfer_stats_data.items():
            for label, value in values.items():
                series = self._metrics[name].labels(
                    *self.per_engine_labelvalues[engine_idx], *filter(None, [label])
                )
                (series.inc if name.endswith("_total") else series.set)(value)
