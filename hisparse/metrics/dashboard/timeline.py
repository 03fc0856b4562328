"""The recent history of one engine, with its work drawn at the time that it happened.

An engine counts a step's work when the step ends. So a reading in the middle of a step is *open*: its rates
are unknown, not zero. When the step ends, its work is spread over the open readings.
"""

from collections import deque

from msgspec import Struct

from hisparse.metrics.dashboard.alarms import Alarm, Alarms
from hisparse.metrics.dashboard.point import Point
from hisparse.metrics.dashboard.reading import Reading
from hisparse.metrics.dashboard.verdict import STARTING, Pace, State, Verdict, judge

WINDOW_PERIODS = 5  # Rates and quantiles are taken over so many.
HISTORY_POINTS = 300
_PROGRESS = ("step_seconds_total", "generated_tokens_total", "prefill_tokens_total")
_BY_KIND = ("step_seconds_total", "host_to_device_bytes_total")  # Their label says "decode" or "prefill".
_WORK = {
    "prefill": ("prefill_tokens_total", "device_to_host_bytes_total"),
    "decode": (
        "generated_tokens_total",
        "fetch_wait_seconds_total",
        "device_to_host_bytes_total",
        "cache_resident_hits_total",
        "cache_hits_total",
        "cache_misses_total",
    ),
}


class Summary(Struct, frozen=True):
    name: str
    about: str
    offload: str
    state: State
    sentence: str
    values: dict[str, float | None]
    alarms: list[Alarm]


class Timeline:
    """One thread adds to it, and any other may read `history` and call `summary`."""

    def __init__(self) -> None:
        self.history: list[Point] = []
        self._readings: deque[Reading] = deque(maxlen=HISTORY_POINTS + WINDOW_PERIODS)
        self._last: Reading | None = None  # It outlasts a gap.
        self._open = 0  # Of the last readings.
        self._step_began = self._usual_seconds = self._chunk_ended = 0.0
        self._alarms = Alarms()
        self._latest = (STARTING, Point(0))

    def summary(self, name: str, instead: Verdict | None = None) -> Summary:
        verdict, point = (instead, Point(0)) if instead else self._latest
        about, offload = (self._last.about, self._last.offload) if self._last else ("", "")
        return Summary(name, about, offload, *verdict, point.values, [*self._alarms.raised.values()])

    def add_gap(self, verdict: Verdict, time: float) -> None:
        self._readings.clear()
        self._show([Point(time)], 0)
        self._latest = (verdict, Point(time))

    def add(self, reading: Reading, time: float) -> None:
        readings, restarted = self._readings, bool(self._last and not reading.follows(self._last))
        self._alarms.see(reading, time, restarted)
        self._last = reading
        if restarted or not readings:
            self.add_gap(STARTING, time)
            readings.append(reading)
            self._open, self._step_began, self._usual_seconds = 0, reading.clock, 0
            return
        moved = any(reading.by_label(name) != readings[-1].by_label(name) for name in _PROGRESS)
        # vLLM counts a prompt's tokens only at its end, but each chunk takes blocks.
        if reading.total("kv_cache_share") != readings[-1].total("kv_cache_share"):
            self._chunk_ended = reading.clock
        readings.append(reading)
        if reading.total("requests_running") and not moved:
            self._open = min(self._open + 1, HISTORY_POINTS - 1)
            self._show([Point.of(reading.gauges(), time)], 0)
        else:
            self._close(time)
            self._usual_seconds, self._step_began = reading.clock - self._step_began, reading.clock
        self._judge(reading, time)

    def _close(self, time: float) -> None:
        count, self._open = self._open, 0
        if count:
            self._spread(count)
        times = [*(point.time for point in self.history[len(self.history) - count :]), time]
        self._show([Point.of(self._rates(count - n), when) for n, when in enumerate(times)], count)

    def _spread(self, count: int) -> None:
        """Of the steps that have ended since the last reading, one kind has taken the time."""
        readings = self._readings
        first, last = readings[-count - 2], readings[-1]
        rates = last.since(first)
        busy = rates.by_label("step_seconds_total")
        guess = "prefill" if rates.total("prefill_tokens_total") else "decode"  # vLLM reports no step time.
        kind = max(busy, key=busy.__getitem__, default=guess)
        series = [(name, key) for name in _WORK.get(kind, ()) for key in rates.by_label(name)]
        series += [(name, kind) for name in _BY_KIND if kind in rates.by_label(name)]
        from_start = count + 2 == len(readings)  # Then the step may be older than the first reading.
        stretch = max(busy.get(kind, 1), 1) if from_start else 1
        for place in range(-count - 1 - from_start, -1):
            reading = readings[place]
            values = {name: dict(own) for name, own in reading.values.items()}
            for name, key in series:
                still_to_do = rates.values[name][key] / stretch * (last.clock - reading.clock)
                values.setdefault(name, {})[key] = last.values[name][key] - still_to_do
            readings[place] = reading._replace(values=values)

    def _judge(self, reading: Reading, time: float) -> None:
        """During a step of the usual length, the rates before it still stand."""
        seconds, window = reading.clock - self._step_began, [*self._readings][-WINDOW_PERIODS - 1 :]
        rested = any(not r.total("requests_running") for r in window)
        pace = Pace(seconds, min(seconds, reading.clock - self._chunk_ended), self._usual_seconds, rested)
        rates = reading.gauges()
        if len(self._readings) > self._open + 1 and not pace.unusual:
            rates = rates._replace(values=self._rates(self._open).values | rates.values)
        point = Point.of(rates, time)
        self._latest = (judge(rates, point, pace), point)

    def _rates(self, back: int) -> Reading:
        """Over the window that ends so many readings ago."""
        end = len(self._readings) - 1 - back
        return self._readings[end].since(self._readings[max(end - WINDOW_PERIODS, 0)])

    def _show(self, points: list[Point], replaced: int) -> None:
        self.history = [*self.history[: len(self.history) - replaced], *points][-HISTORY_POINTS:]
