"""A measured time and its spread."""

import statistics

from msgspec import Struct


class Timing(Struct, frozen=True):
    """Microseconds: the median, and the quartiles round it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, low, high)
