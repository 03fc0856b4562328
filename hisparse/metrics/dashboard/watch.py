"""Reads each worker once a second, in a thread of its own, and keeps its recent history."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct
from prometheus_client.core import Metric

from hisparse.errors import first_line
from hisparse.metrics.dashboard.point import Point
from hisparse.metrics.dashboard.reading import Reading, Unreadable
from hisparse.metrics.dashboard.verdict import State, Verdict, judge

Source = Callable[[], Iterable[Metric]]
PERIOD_SECONDS = 1
WINDOW_PERIODS = 5  # Rates and quantiles are taken over so many.
HISTORY_POINTS = 300
_SILENT_SECONDS = 10
_log = logging.getLogger(__name__)


class Summary(Struct, frozen=True):
    name: str
    about: str
    state: State
    sentence: str
    values: dict[str, float | None]


class Watch:
    """One thread calls `poll`, and any other may read."""

    def __init__(self, name: str, source: Source, clock: Callable[[], float] = time.monotonic) -> None:
        self._name, self._source, self._clock = name, source, clock
        self._about = ""
        self._window: deque[Reading] = deque(maxlen=WINDOW_PERIODS + 1)
        self._history: deque[Point] = deque(maxlen=HISTORY_POINTS)
        self._latest = (clock(), Verdict("starting", "Taking the first readings."), Point(0))

    def poll(self) -> None:
        try:
            verdict, point = self._read()
        except Exception as error:  # Whatever one worker sends, the page goes on.
            if not isinstance(error, Unreadable):
                _log.debug("Reading %s failed", self._name, exc_info=True)
            self._window.clear()
            verdict, point = _unreachable(first_line(error)), Point(time.time())
        self._history.append(point)
        self._latest = (self._clock(), verdict, point)

    def summary(self) -> Summary:
        polled, verdict, point = self._latest
        if (silence := self._clock() - polled) > _SILENT_SECONDS:
            verdict, point = _unreachable(f"no whole reply for {silence:.0f} s"), Point(0)
        return Summary(self._name, self._about, *verdict, point.values)

    def history(self) -> list[Point]:
        return list(self._history)

    def _read(self) -> tuple[Verdict, Point]:
        families = list(self._source())
        reading, window = Reading.of(families, self._clock()), self._window
        if window and not reading.follows(window[-1]):
            window.clear()
        window.append(reading)
        self._about = reading.about
        if len(window) == 1:
            return Verdict("starting", "Taking the first readings."), Point(time.time())
        rates = reading.since(window[0])
        point = Point.of(rates, time.time())
        return judge(rates, point), point


@contextmanager
def polling(watches: Sequence[Watch]) -> Iterator[None]:
    """It does not wait for the threads at the end, since one may be waiting for a worker."""
    stopped = threading.Event()

    def run(watch: Watch) -> None:
        while not stopped.is_set():
            due = time.monotonic() + PERIOD_SECONDS
            watch.poll()
            stopped.wait(max(due - time.monotonic(), PERIOD_SECONDS / 10))

    for watch in watches:
        threading.Thread(target=run, args=(watch,), name="hisparse-watch", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _unreachable(reason: str) -> Verdict:
    return Verdict("unreachable", f"Unreachable: {reason[:200].rstrip('.')}.")
