"""One scrape of a worker, ours or vLLM's, and the difference between two."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from prometheus_client.core import Metric

from hisparse.errors import HisparseError

MAX_LABEL_CHARACTERS = 80
MAX_LABEL_VALUES = 256  # Of one metric.
MAX_RANKS = 256
_LARGEST = 1e30
_COUNTERS = ("_total", "_bucket")
_PREFIX = "hisparse_"
# What vLLM counts itself. Our connector adds its own metrics under our names.
_FROM_VLLM = {
    "vllm:num_requests_running": "requests_running",
    "vllm:num_requests_waiting": "requests_waiting",
    "vllm:num_requests_kv_fetch_by_stage": "requests_importing",
    "vllm:kv_cache_usage_perc": "kv_cache_share",
    "vllm:num_preemptions_total": "preemptions_total",
    "vllm:generation_tokens_total": "generated_tokens_total",
    "vllm:prompt_tokens_by_source_total": "prefill_tokens_total",
    "vllm:time_to_first_token_seconds_bucket": "time_to_first_token_seconds_bucket",
    "vllm:inter_token_latency_seconds_bucket": "time_per_token_seconds_bucket",
}
# Of the sources of vLLM's prompt tokens, the one that is prefill. Imports at other stages wait for memory.
_COUNTED = {"source": "local_compute", "stage": "in_progress"}
# A metric is kept by the first of these labels that it has, and summed over all others.
_KEYS = ("le", "layer", "pool", "kind", "fault", "path", "direction")


class Unreadable(HisparseError):
    """A worker gave no usable metrics."""


class Reading(NamedTuple):
    """`values` is by metric, without our prefix, and then by label; "" if it has none."""

    clock: float
    about: str
    values: dict[str, dict[str, float]]
    offload: str = ""  # The mode, or "on" if the worker does not say which.

    @classmethod
    def by_rank(cls, families: Iterable[Metric], clock: float) -> dict[str, "Reading"]:
        """vLLM labels each data-parallel rank as an `engine`. Our own worker is one rank, named ""."""
        ranks: dict[str, Metric] = defaultdict(lambda: Metric("rank", "", "untyped"))
        samples = [sample for family in families for sample in family.samples]
        # Our own server repeats some of its gauges under vLLM's names, for routers.
        is_vllm = all(sample.name != "hisparse_requests_running" for sample in samples)
        for sample in samples:
            if sample.name.startswith(_PREFIX) or (is_vllm and sample.name in _FROM_VLLM):
                ranks[_short(sample.labels.get("engine", ""))].samples.append(sample)
        if not ranks:
            raise Unreadable("it has no metrics of hisparse or vLLM")
        return {rank: cls.of([family], clock) for rank, family in ranks.items()}

    @classmethod
    def of(cls, families: Iterable[Metric], clock: float) -> "Reading":
        values: dict[str, dict[str, float]] = defaultdict(dict)
        about, mode, ours, from_vllm = "", "", False, False
        for sample in (sample for family in families for sample in family.samples):
            name, labels = sample.name, sample.labels
            ours |= name.startswith(_PREFIX)
            if name == "hisparse_worker_info":
                about = about or " · ".join(_short(labels.get(key, "?")) for key in ("role", "device"))
                mode = _short(labels.get("offload", ""))
            elif name in _FROM_VLLM:
                about, from_vllm = f"vLLM · {_short(labels.get('model_name', '?'))}", True
                if any(labels.get(key, counted) != counted for key, counted in _COUNTED.items()):
                    continue
            if (name.startswith(_PREFIX) or name in _FROM_VLLM) and 0 <= sample.value < _LARGEST:
                own = values[_FROM_VLLM.get(name) or name.removeprefix(_PREFIX)]
                key = _short(next((labels[key] for key in _KEYS if key in labels), ""))
                own[key] = own.get(key, 0) + sample.value
                if len(own) > MAX_LABEL_VALUES:
                    raise Unreadable(f"{_short(name)} has more than {MAX_LABEL_VALUES} label values")
        if from_vllm and "requests_importing" in values:  # It counts them as waiting too.
            others = sum(values["requests_waiting"].values()) - sum(values["requests_importing"].values())
            values["requests_waiting"] = {"": max(others, 0)}
        return cls(clock, about, dict(values), mode or ("on" if ours else "off"))

    def by_label(self, name: str) -> dict[str, float]:
        return self.values.get(name, {})

    def total(self, name: str) -> float | None:
        return sum(self.values[name].values()) if name in self.values else None

    def follows(self, earlier: "Reading") -> bool:
        """False if the worker has restarted in between."""
        return all(
            self.by_label(name).get(key, 0) >= value
            for name, own in earlier.values.items()
            if name.endswith(_COUNTERS)
            for key, value in own.items()
        )

    def since(self, earlier: "Reading") -> "Reading":
        """Each counter's increase per second, and each gauge as it is now."""
        seconds, values = self.clock - earlier.clock, dict(self.values)
        for name, own in self.values.items():
            if name.endswith(_COUNTERS):
                before = earlier.by_label(name)
                values[name] = {key: (value - before.get(key, 0)) / seconds for key, value in own.items()}
        return self._replace(clock=seconds, values=values)

    def gauges(self) -> "Reading":
        return self._replace(
            values={name: own for name, own in self.values.items() if not name.endswith(_COUNTERS)}
        )

    def quantile(self, name: str, share: float) -> float | None:
        """Interpolated within a bucket, as Prometheus does. None if the histogram is empty."""
        buckets = sorted((_bound(key), count) for key, count in self.by_label(f"{name}_bucket").items())
        if not buckets or buckets[-1][1] <= 0:
            return None
        rank, low, below = share * buckets[-1][1], 0.0, 0.0
        for bound, count in buckets:
            if count >= rank and count > below and bound < math.inf:
                return low + (bound - low) * (rank - below) / (count - below)
            if bound < math.inf:
                low, below = bound, count
        return low


def _short(label: str) -> str:
    return label if len(label) <= MAX_LABEL_CHARACTERS else label[: MAX_LABEL_CHARACTERS - 1] + "…"


def _bound(label: str) -> float:
    with suppress(ValueError):
        if abs(bound := float(label)) < _LARGEST or bound == math.inf:
            return bound
    raise Unreadable(f"a histogram has the bound {label!r}")
