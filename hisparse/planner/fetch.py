"""The time of a resolve and fetch, and its fit to a swap benchmark."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from hisparse.errors import ConfigError
from hisparse.layout.layout import Layout
from hisparse.results.swap import SwapPoint

# Of the latency, for every model: a benchmark has too few small batches to fit one share for each.
_SERIAL_SHARE = 0.3


class FetchCost(Struct, frozen=True, kw_only=True):
    """Of a selection group that selects `top_k` rows, each `row_bytes` over all its layers."""

    top_k: int
    row_bytes: int
    latency_us: float  # The time of the smallest batch.
    select_ns: float  # For each selected row, hit or miss.
    link_gb_per_second: float  # For the missed rows, which lie scattered.

    def microseconds(self, selected_rows: float, missed_bytes: float) -> float:
        transfer_ns = selected_rows * self.select_ns + missed_bytes / self.link_gb_per_second
        return float(_joined(self.latency_us, transfer_ns / 1000))


def _joined(latency: ArrayLike, transfer: ArrayLike) -> np.ndarray:
    """No row is read until the misses are listed. The eviction then runs beside the transfer."""
    serial = np.multiply(latency, _SERIAL_SHARE)
    return serial + np.hypot(latency - serial, transfer)


def nearest(costs: Sequence[FetchCost], top_k: int, row_bytes: int) -> FetchCost:
    return min(costs, key=lambda c: abs(math.log(c.top_k / top_k)) + abs(math.log(c.row_bytes / row_bytes)))


def group_row_bytes(layout: Layout) -> Counter[int]:
    """How many selections fetch so many bytes for a miss."""
    groups = layout.groups
    return Counter(len(groups[group]) * layout.row_format.row_bytes for group in layout.selections.values())


def fetch_ms(costs: Sequence[FetchCost], layout: Layout, selected_rows: int, miss_rate: float) -> float:
    """All the fetches of a step whose requests together select so many rows in each group."""
    total = 0.0
    for row_bytes, groups in group_row_bytes(layout).items():
        cost = nearest(costs, layout.top_k, row_bytes)
        total += groups * cost.microseconds(selected_rows, selected_rows * miss_rate * row_bytes)
    return total / 1000


def check_measured(*numbers: float) -> None:
    for number in numbers:
        if not 1e-9 < number < 1e12:
            raise ConfigError(
                f"a point holds {number}, but its sizes, rates and times must be finite and above 0"
            )


def fit_fetch(points: Sequence[SwapPoint]) -> list[FetchCost]:
    """One cost for each model of the benchmark."""
    if not points:
        raise ConfigError("it has no points")
    for point in points:
        check_measured(point.top_k, point.batch, point.miss_rate, point.gb_per_second, point.ours.median)
    return [_fit([p for p in points if p.model == model]) for model in dict.fromkeys(p.model for p in points)]


def _fit(points: list[SwapPoint]) -> FetchCost:
    """Least relative error. The ratios of the three terms come from a grid, and their scale follows."""
    if len({point.batch for point in points}) < 2:
        raise ConfigError(f"it needs {points[0].model} at two batch sizes or more")
    times = np.array([point.ours.median for point in points])
    selected = np.array([point.batch * point.top_k for point in points])
    missed_bytes = 1000 * times * [point.gb_per_second for point in points]
    # Both in bytes that the link would carry in the same time.
    latency, select = np.meshgrid(np.geomspace(1e3, 1e8, 400), [0, *np.geomspace(0.1, 1e3, 100)])
    logs = np.log(times / _joined(latency[..., None], select[..., None] * selected + missed_bytes))
    best = np.unravel_index(logs.var(2).argmin(), latency.shape)
    us_per_byte = math.exp(logs[best].mean())
    return FetchCost(
        top_k=points[0].top_k,
        row_bytes=max(round(missed_bytes[0] / (selected[0] * points[0].miss_rate)), 1),
        latency_us=float(latency[best]) * us_per_byte,
        select_ns=float(select[best]) * us_per_byte * 1000,
        link_gb_per_second=1 / (us_per_byte * 1000),
    )
