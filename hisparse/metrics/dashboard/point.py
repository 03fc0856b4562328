"""What the charts show for one moment of one worker."""

from msgspec import Struct

from hisparse.metrics.dashboard.reading import Reading


class Point(Struct, frozen=True):
    """A value that is missing or None is one that the worker does not report, or had no occasion to."""

    time: float  # Unix seconds.
    values: dict[str, float | None] = {}
    miss_rate_by_layer: dict[str, float | None] = {}

    @classmethod
    def of(cls, rates: Reading, time: float) -> "Point":
        misses, hits, resident = (
            rates.by_label(f"cache_{kind}_total") for kind in ("misses", "hits", "resident_hits")
        )
        selected = {layer: misses[layer] + hits.get(layer, 0) + resident.get(layer, 0) for layer in misses}
        moved = rates.by_label("transfer_bytes_total")
        values = {name: rates.total(metric) for name, metric in _TOTALS.items()}
        values |= {f"{end}_bytes": moved.get(end) for end in ("received", "sent", "spilled")}
        values["miss_rate"] = _share(sum(misses.values()), sum(selected.values()))
        for name in ("time_per_token", "time_to_first_token", "transfer"):
            for percent in (50, 99):
                values[f"{name}_p{percent}"] = rates.quantile(f"{name}_seconds", percent / 100)
        for pool in ("gpu", "host"):
            used, spare, capacity = (
                rates.by_label(f"pool_{kind}_bytes").get(pool, 0)
                for kind in ("used", "reclaimable", "capacity")
            )
            values[f"{pool}_used"] = _share(used, capacity)
            values[f"{pool}_held"] = _share(max(used - spare, 0), capacity)
        if values["gpu_held"] is None:  # vLLM without the connector.
            values["gpu_used"] = values["gpu_held"] = rates.total("kv_cache_share")
        by_layer = {layer: _share(misses[layer], selected[layer]) for layer in misses}
        return cls(time, values | _step_shares(rates), by_layer)


_TOTALS = {
    "generated_tokens": "generated_tokens_total",
    "prefill_tokens": "prefill_tokens_total",
    "running": "requests_running",
    "waiting": "requests_waiting",
    "importing": "requests_importing",
    "host_to_device_bytes": "host_to_device_bytes_total",
    "device_to_host_bytes": "device_to_host_bytes_total",
    "spilled_pages": "spilled_pages_total",
    "promoted_pages": "promoted_pages_total",
    "preemptions": "preemptions_total",
    "transfer_failures": "transfer_failures_total",
    "staging_slots": "staging_slots_in_use",
}


def _step_shares(rates: Reading) -> dict[str, float | None]:
    """How the time in steps divides. Waits are a part of the decode steps."""
    seconds = rates.by_label("step_seconds_total")
    decode, prefill = seconds.get("decode", 0), seconds.get("prefill", 0)
    waited = min(rates.total("fetch_wait_seconds_total") or 0, decode)
    parts = {"decode_share": decode - waited, "fetch_share": waited, "prefill_share": prefill}
    return {name: _share(part, decode + prefill) for name, part in parts.items()}


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None
