"""Durations, counted in fixed buckets."""

import bisect

from msgspec import Struct

# In seconds, from 1 ms to 750 s. A bucket holds the durations up to its bound, and one more holds the rest.
BOUNDS = tuple(float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5))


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
