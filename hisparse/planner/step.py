"""The time of a whole decode step, and its fit to a decode benchmark."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct, structs

from hisparse.errors import ConfigError
from hisparse.layout.layout import Layout
from hisparse.planner.fetch import FetchCost, check_measured, fetch_ms
from hisparse.results.decode import DecodePoint
from hisparse.units import GIB


class StepCost(Struct, frozen=True):
    fixed_ms: float
    doubling_ms: float  # For each doubling of the batch, which wakes more experts.
    length_ms_per_gib: float  # Of one request's scan, which a small batch cannot spread over the GPU.
    request_ms: float
    scan_ms_per_gib: float  # Of what every step reads whole: indexer keys and rows that are not selected.
    overlap: float = 0  # The share of a step behind which fetches can hide.
    exposed: float = 0  # The share of a fetch that never hides.

    def milliseconds(self, layout: Layout, context: int, batch: int, fetch_ms: float = 0) -> float:
        rates = (
            self.fixed_ms,
            self.doubling_ms,
            self.length_ms_per_gib,
            self.request_ms,
            self.scan_ms_per_gib,
        )
        work = sum(
            rate * amount for rate, amount in zip(rates, _amounts(layout, context, batch), strict=True)
        )
        return work + max(self.exposed * fetch_ms, fetch_ms - self.overlap * work)


def _amounts(layout: Layout, context: int, batch: int) -> tuple[float, ...]:
    scan_gib = layout.pages(context) * layout.block_bytes() / GIB
    return 1, math.log2(batch), scan_gib, batch, batch * scan_gib


def fit_step(points: Sequence[DecodePoint], layout: Layout, fetch: Sequence[FetchCost]) -> StepCost:
    """The work comes from the steps that fetch nothing, and the overlap from the others."""
    for point in points:
        check_measured(point.context, point.batch, point.step.median, point.miss_rate or 1)
    plain = [point for point in points if point.offload == "never" or not point.fetching]
    # Rows that nearly all miss lie closer together than those of the swap benchmark, and come faster.
    fetching = [point for point in points if point not in plain and point.miss_rate < 0.5]
    if len({point.batch for point in plain}) < 2 or not fetching:
        raise ConfigError("it needs offloaded steps, and steps without a fetch at two batch sizes or more")
    shares = [np.divide(_amounts(layout, p.context, p.batch), p.step.median / 1000) for p in plain]
    cost = StepCost(*fit_to_one(np.array(shares)))
    work = np.array([cost.milliseconds(layout, point.context, point.batch) for point in fetching])
    fetches = np.array([fetch_ms(fetch, layout, p.batch * layout.top_k, p.miss_rate) for p in fetching])
    overlap, exposed = np.meshgrid(*[np.arange(101) / 100] * 2)
    waits = np.maximum(exposed[..., None] * fetches, fetches - overlap[..., None] * work)
    errors = np.log((work + waits) / [point.step.median / 1000 for point in fetching])
    best = np.square(errors).sum(2).argmin()
    return structs.replace(cost, overlap=float(overlap.flat[best]), exposed=float(exposed.flat[best]))


def fit_to_one(columns: np.ndarray) -> list[float]:
    """The weights, none negative, that bring each line's sum closest to 1. It tries every set of columns."""
    masks = np.array(list(itertools.product((0, 1), repeat=columns.shape[1])))
    fits = [mask * np.linalg.lstsq(columns * mask, np.ones(len(columns)), rcond=None)[0] for mask in masks]
    return min(np.maximum(fits, 0), key=lambda weights: np.square(columns @ weights - 1).sum()).tolist()
