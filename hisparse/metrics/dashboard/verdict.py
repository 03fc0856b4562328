"""One sentence on what limits a worker. The first rule that applies gives it."""

from typing import Literal, NamedTuple

from hisparse.metrics.dashboard.alarms import faults
from hisparse.metrics.dashboard.point import Point
from hisparse.metrics.dashboard.reading import Reading
from hisparse.units import format_bytes

State = Literal["starting", "idle", "ok", "busy", "limited", "failing", "unreachable"]
BUSY_SHARE = 0.5  # Of all time.
PREFILL_SHARE = 0.5  # Of the time in steps, from which it is the limit.
FETCH_SHARE = 0.2
STUCK_SECONDS = 120
FULL = 0.9  # Of a pool.
_POOLS = {
    "gpu": "The GPU pool is full",
    "host": "The host pool is full",
    "requests": "All request slots are taken",
}


class Verdict(NamedTuple):
    state: State
    sentence: str


STARTING = Verdict("starting", "Taking the first readings.")


class Pace(NamedTuple):
    step_seconds: float  # For which the step under way has run, or 0.
    silent_seconds: float  # Less than that if the "step" is a prompt in vLLM, whose chunks do end.
    usual_seconds: float  # Between the last two readings at which a step had ended.
    rested: bool  # Whether a reading in the window found no request running.

    @property
    def unusual(self) -> bool:
        return self.step_seconds > 2.5 * self.usual_seconds

    @property
    def stuck(self) -> bool:
        return self.unusual and self.silent_seconds > STUCK_SECONDS


def judge(rates: Reading, point: Point, pace: Pace) -> Verdict:
    now = {name: value or 0 for name, value in point.values.items()}
    if fault := next((sentence for sentence, rate in faults(rates).items() if rate), None):
        return Verdict("failing", fault)
    if pace.stuck:
        return Verdict(
            "failing", f"No step has ended in {pace.silent_seconds:.0f} s: the engine may be stuck."
        )
    if full := _what_is_full(rates, now):
        return Verdict("limited", f"{full}, with {_requests(now['waiting'] or now['importing'])} waiting.")
    if now["importing"] > now["running"]:
        return Verdict("limited", f"Transfers are the limit: {_requests(now['importing'])} still arriving.")
    if not any(now[name] for name in ("running", "waiting", "generated_tokens", "prefill_tokens")):
        return Verdict("idle", "Nothing limits it: there are no requests.")
    if pace.step_seconds and not (now["generated_tokens"] or now["prefill_tokens"]):
        what = "a prefill" if pace.silent_seconds < pace.step_seconds else "a step"
        return Verdict(
            "busy", f"Compute is the limit: {what} has been running for {pace.step_seconds:.0f} s."
        )
    busy = rates.total("step_seconds_total")
    if busy is not None and busy < BUSY_SHARE and pace.rested and not (pace.step_seconds or now["waiting"]):
        return Verdict("ok", f"Demand is the limit: steps take only {busy:.0%} of the time.")
    if now["prefill_share"] and not now["decode_share"]:
        return Verdict("busy", "Compute is the limit: all steps are prefill.")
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
            "busy",
            f"Compute is the limit: waiting for rows takes only {now['fetch_share']:.0%} of the step time.",
        )
    if now["waiting"]:
        return Verdict(
            "limited",
            f"The scheduler is the limit: no pool is full, with {_requests(now['waiting'])} waiting.",
        )
    return Verdict("ok", "No request waits, so the speed of a step is the limit.")


def _what_is_full(rates: Reading, now: dict[str, float]) -> str | None:
    if blocked := rates.by_label("admission_blocked"):
        return next((words for pool, words in _POOLS.items() if blocked.get(pool)), None)
    # vLLM does not say. A pool is short if it has no room for one more request like those that run.
    fullest = max(("gpu", "host"), key=lambda pool: now[f"{pool}_held"])
    held = now[f"{fullest}_held"]
    short = held >= FULL or (now["running"] and held + held / now["running"] > 1)
    return _POOLS[fullest] if now["waiting"] and short else None


def _requests(count: float) -> str:
    return "1 request" if count == 1 else f"{count:,.0f} requests"
