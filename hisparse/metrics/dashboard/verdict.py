"""One sentence on what limits a worker. The first rule that applies gives it."""

from typing import Literal, NamedTuple

from hisparse.metrics.dashboard.point import Point
from hisparse.metrics.dashboard.reading import Reading
from hisparse.units import format_bytes

State = Literal["starting", "idle", "ok", "limited", "failing", "unreachable"]
BUSY_SHARE = 0.5  # Of all time.
PREFILL_SHARE = 0.5  # Of the time in steps, from which it is the limit.
FETCH_SHARE = 0.2
FULL = 0.9  # For a worker that does not say which pool holds up admission.
_POOLS = {
    "gpu": "The GPU pool is full",
    "host": "The host pool is full",
    "requests": "All request slots are taken",
}


class Verdict(NamedTuple):
    state: State
    sentence: str


def judge(rates: Reading, point: Point) -> Verdict:
    now = {name: value or 0 for name, value in point.values.items()}
    if rates.total("wrong_rows_total"):
        return Verdict("failing", "The self-check finds wrong rows, and fails their requests.")
    failures = rates.by_label("transfer_failures_total")
    if faults := [fault for fault, rate in failures.items() if rate and fault != "cancelled"]:
        cause = max(faults, key=failures.__getitem__)
        return Verdict("failing", f"Transfers are failing ({cause}), so their prefill is wasted.")
    if now["running"] and not (now["generated_tokens"] or now["prefill_tokens"]):
        return Verdict(
            "limited",
            f"No token in {rates.clock:.0f} s: a long prefill is under way, or the engine is stuck.",
        )
    if pool := _blocking_pool(rates, now):
        return Verdict(
            "limited", f"{_POOLS[pool]}, with {_requests(now['waiting'] or now['importing'])} waiting."
        )
    if now["importing"] > now["running"]:
        return Verdict("limited", f"Transfers are the limit: {_requests(now['importing'])} still arriving.")
    if not any(now[name] for name in ("running", "waiting", "generated_tokens", "prefill_tokens")):
        return Verdict("idle", "Nothing limits it: there are no requests.")
    if (busy := rates.total("step_seconds_total")) is not None and busy < BUSY_SHARE:
        return Verdict("ok", f"Demand is the limit: steps take only {busy:.0%} of the time.")
    if now["prefill_share"] and not now["decode_share"]:
        return Verdict("ok", "Compute is the limit: all steps are prefill.")
    if now["prefill_share"] >= PREFILL_SHARE:
        return Verdict(
            "limited", f"Prefill is the limit: it takes {now['prefill_share']:.0%} of the step time."
        )
    if now["fetch_share"] >= FETCH_SHARE and now["miss_rate"]:
        return Verdict(
            "limited",
            f"Fetches are the limit: they take {now['fetch_share']:.0%} of the step time, with "
            f"{now['miss_rate']:.1%} of rows missing and {format_bytes(now['host_to_device_bytes'])}/s read.",
        )
    if point.values["fetch_share"] is not None:
        return Verdict(
            "ok", f"Compute is the limit: waiting for rows takes {now['fetch_share']:.0%} of the step time."
        )
    if now["waiting"]:
        return Verdict(
            "limited",
            f"The scheduler is the limit: no pool is full, with {_requests(now['waiting'])} waiting.",
        )
    return Verdict("ok", "No request waits, so the speed of a step is the limit.")


def _blocking_pool(rates: Reading, now: dict[str, float]) -> str | None:
    if blocked := rates.by_label("admission_blocked"):
        return next((pool for pool in _POOLS if blocked.get(pool)), None)
    fullest = max(("gpu", "host"), key=lambda pool: now[f"{pool}_held"])
    return fullest if now["waiting"] and now[f"{fullest}_held"] >= FULL else None


def _requests(count: float) -> str:
    return "1 request" if count == 1 else f"{count:,.0f} requests"
