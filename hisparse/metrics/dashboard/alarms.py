"""Faults that must not pass unseen. They outlast a worker's restart, and the page dismisses them."""

from msgspec import Struct

from hisparse.metrics.dashboard.reading import MAX_LABEL_VALUES, Reading


class Alarm(Struct, frozen=True):
    sentence: str
    count: int
    time: float  # Unix seconds, when it was last seen to happen.


class Alarms:
    def __init__(self) -> None:
        self._counts: dict[str, float] = {}
        self.raised: dict[str, Alarm] = {}  # Replaced and never changed, so that any thread may read it.

    def see(self, reading: Reading, time: float, restarted: bool) -> None:
        """What happened before the first reading counts too."""
        before, self._counts = {} if restarted else self._counts, faults(reading)
        for sentence, count in self._counts.items():
            earlier, more = self.raised.get(sentence), round(count - before.get(sentence, 0))
            if more > 0 and (earlier or len(self.raised) < MAX_LABEL_VALUES):
                alarm = Alarm(sentence, more + (earlier.count if earlier else 0), time)
                self.raised = self.raised | {sentence: alarm}


def faults(reading: Reading) -> dict[str, float]:
    """Counts or rates, by a sentence that names the fault."""
    failures = reading.by_label("transfer_failures_total")
    return {"The self-check found wrong rows.": reading.total("wrong_rows_total") or 0} | {
        f"A transfer failed ({fault}), so its prefill was wasted.": count
        for fault, count in failures.items()
        if fault != "cancelled"
    }
