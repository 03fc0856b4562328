"""What vLLM takes of a GPU's time and memory, and the fit of that to `hisparse bench vllm`."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from hisparse.layout.layout import PAGE_ROWS, Layout
from hisparse.planner.node.hardware import GPUS, Gpu
from hisparse.planner.node.pool import history_bytes
from hisparse.planner.node.weights import Weights
from hisparse.planner.step import fit_to_one
from hisparse.results.vllm import Point, VllmResult
from hisparse.units import GIB


class Work(NamedTuple):
    """Of one GPU in a decode step."""

    layers: float
    read_gib: float  # Weights, and all that the requests' scans read.
    giga_parameters: float  # Summed over its tokens.
    missed_gib: float

    @classmethod
    def of(
        cls,
        layout: Layout,
        weights: Weights,
        batch: int,
        pages: float,
        miss_rate: float,
        ranks: int = 1,
        drafts: int = 0,
    ) -> "Work":
        """A request's drafts share its scan. Each is made by a pass through one layer and the head."""
        tokens, passes = batch * (1 + drafts), 1 + drafts / weights.layers
        read = passes * weights.layer_reads_bytes(tokens * ranks) + (1 + drafts) * weights.vocabulary_bytes
        rows = tokens * layout.selected_layers * min(layout.top_k, pages * PAGE_ROWS)
        return cls(
            weights.layers + drafts,
            (read + batch * pages * history_bytes(layout)) / GIB,
            passes * tokens * weights.token_parameters / 1e9,
            rows * miss_rate * layout.row_format.row_bytes / GIB,
        )


class VllmCosts(Struct, frozen=True, kw_only=True):
    """The first four price a step's `Work`."""

    layer_ms: float
    read_ms_per_gib: float
    ms_per_giga_parameter: float
    missed_ms_per_gib: float
    prefill_ms_per_giga_parameter: float
    spilled_prefill_factor: float
    reserve_gib: float  # Of a GPU, beside weights and cache: activations, graphs, block tables.
    # What was measured.
    gpu: str
    most_requests: int
    least_tokens: int
    most_tokens: int

    def step_ms(self, work: Work, gpu: Gpu) -> float:
        """On another GPU, reads follow its memory's rate, and all else takes as long."""
        timed = GPUS[self.gpu].terabytes_per_second
        slower = timed / gpu.terabytes_per_second if timed and gpu.terabytes_per_second else 1
        rates = (
            self.layer_ms,
            self.read_ms_per_gib * slower,
            self.ms_per_giga_parameter,
            self.missed_ms_per_gib,
        )
        return sum(rate * amount for rate, amount in zip(rates, work, strict=True))

    def prefill_ms(self, weights: Weights, tokens: float, spilled: bool) -> float:
        rate = self.prefill_ms_per_giga_parameter * (self.spilled_prefill_factor if spilled else 1)
        return rate * tokens * weights.token_parameters / 1e9


def gpu_of(result: VllmResult) -> Gpu:
    return next(gpu for name, gpu in GPUS.items() if name in result.stock.device.lower().split())


def fit_vllm(result: VllmResult, layout: Layout, weights: Weights) -> VllmCosts:
    """Only the points of a fixed batch are fitted. Those that fill the card are left to check the fit."""

    def shares(point: Point) -> np.ndarray:
        work = Work.of(layout, weights, point.batch, layout.pages(point.context), point.miss_rate)
        return np.divide(work, point.step.median / 1000)

    stock, points = result.stock, [*result.stock.points, *result.offloaded.points]
    layer, read, parameter, missed = fit_to_one(np.array([shares(point) for point in points if point.asked]))
    prefill = stock.first_token_seconds["roomy"]
    return VllmCosts(
        layer_ms=layer,
        read_ms_per_gib=read,
        ms_per_giga_parameter=parameter,
        missed_ms_per_gib=missed,
        prefill_ms_per_giga_parameter=1e12
        * prefill
        / result.settings.main_context
        / weights.token_parameters,
        spilled_prefill_factor=result.offloaded.first_token_seconds["spilled"] / prefill,
        reserve_gib=(stock.card_bytes - weights.held_bytes(drafting=False) - stock.pool_bytes) / GIB,
        gpu=gpu_of(result).name,
        most_requests=max(point.batch for point in points),
        least_tokens=min(point.context for point in points),
        most_tokens=max(point.context for point in points),
    )
