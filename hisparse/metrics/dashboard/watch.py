"""Reads each worker once a second, in a thread of its own, and keeps a timeline of each of its ranks."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from prometheus_client.core import Metric

from hisparse.errors import first_line
from hisparse.metrics.dashboard.point import Point
from hisparse.metrics.dashboard.reading import MAX_RANKS, Reading, Unreadable
from hisparse.metrics.dashboard.timeline import Summary, Timeline
from hisparse.metrics.dashboard.verdict import Verdict

Source = Callable[[], Iterable[Metric]]
PERIOD_SECONDS = 1
RANK = " rank "  # In a card's name, between its worker's and its rank's.
_SILENT_SECONDS = 10
_log = logging.getLogger(__name__)


class Card(NamedTuple):
    summary: Summary
    history: list[Point]


class Watch:
    """One thread calls `poll`, and any other may read."""

    def __init__(self, name: str, source: Source, clock: Callable[[], float] = time.monotonic) -> None:
        self._name, self._source, self._clock = name, source, clock
        self._ranks = {"": Timeline()}  # Replaced and never changed.
        self._polled = clock()

    def poll(self) -> None:
        try:
            self._read()
        except Exception as error:  # Whatever one worker sends, the page goes on.
            if not isinstance(error, Unreadable):
                _log.debug("Reading %s failed", self._name, exc_info=True)
            for timeline in self._ranks.values():
                timeline.add_gap(_unreachable(first_line(error)), time.time())
        self._polled = self._clock()

    def cards(self) -> list[Card]:
        """One, or one for each data-parallel rank of a vLLM."""
        ranks, silence = self._ranks, self._clock() - self._polled
        instead = _unreachable(f"no whole reply for {silence:.0f} s") if silence > _SILENT_SECONDS else None
        return [
            Card(
                own.summary(self._name + RANK + rank if len(ranks) > 1 else self._name, instead),
                own.history,
            )
            for rank, own in ranks.items()
        ]

    def _read(self) -> None:
        families = list(self._source())
        readings = Reading.by_rank(families, self._clock())
        # A rank that has gone keeps its card and its alarms. An empty card makes way.
        kept = {rank: own for rank, own in self._ranks.items() if rank or rank in readings}
        ranks = kept | {rank: Timeline() for rank in readings if rank not in kept}
        if len(ranks) > MAX_RANKS:
            raise Unreadable(f"it has had more than {MAX_RANKS} ranks")
        for rank, timeline in ranks.items():
            if rank in readings:
                timeline.add(readings[rank], time.time())
            else:
                timeline.add_gap(_unreachable("its server no longer reports this rank"), time.time())
        self._ranks = dict(sorted(ranks.items(), key=lambda item: (len(item[0]), item[0])))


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
