"""Durations, counted in fixed buckets."""

import bisect

from msgspec import Struct

# None is more than a sixth above the last, so neither is a percentile further off.
_STEPS = (1, 1.15, 1.3, 1.5, 1.75, 2, 2.3, 2.6, 3, 3.5, 4, 4.5, 5, 5.75, 6.5, 7.5, 8.75)
# In seconds, from 1 ms to 875 s. A bucket holds the durations up to its bound, and one more holds the rest.
BOUNDS = tuple(float(f"{step}e{power}") for power in range(-3, 3) for step in _STEPS)


class Histogram(Struct):
    """One thread adds to it, and any other takes a `copy`."""

    counts: dict[float, int] = {}  # By the bound of the bucket, for those that are not empty.
    count: int = 0
    seconds: float = 0

    def add(self, seconds: float, times: int = 1) -> None:
        if (place := bisect.bisect_left(BOUNDS, seconds)) < len(BOUNDS):
            self.counts[BOUNDS[place]] = self.counts.get(BOUNDS[place], 0) + times
        self.count += times
        self.seconds += seconds * times

    def copy(self) -> "Histogram":
        counts = self.counts.copy()
        return Histogram(counts, max(self.count, sum(counts.values())), self.seconds)
