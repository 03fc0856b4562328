"""Fits the planner's default costs to docs/results, and renews the errors and plot of docs/planning.md."""

import functools
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from hisparse import Layout, load_layout
from hisparse.bench.vllm.model import rank_config
from hisparse.layout.builder import build_layout
from hisparse.layout.config import ModelConfig, normalise
from hisparse.planner.fetch import FetchCost, fetch_ms, fit_fetch, nearest
from hisparse.planner.node.costs import VllmCosts, fit_vllm, gpu_of
from hisparse.planner.node.hardware import GPUS, Node
from hisparse.planner.node.plan import NodePlanner
from hisparse.planner.node.sides import Service
from hisparse.planner.node.traffic import Traffic
from hisparse.planner.node.weights import Weights
from hisparse.planner.step import StepCost, fit_step
from hisparse.results.decode import DecodePoint, DecodeResult
from hisparse.results.swap import SwapPoint, SwapResult
from hisparse.results.vllm import VllmResult

ROOT = Path(__file__).resolve().parent.parent
SWAP, DECODE, VLLM = (ROOT / f"docs/results/{name}.json" for name in ("swap", "decode", "vllm-h100"))
UNFITTED = [ROOT / f"docs/results/{name}.json" for name in ("vllm", "vllm-h200")]
DEFAULTS, PAGE = ROOT / "hisparse/planner/defaults.py", ROOT / "docs/planning.md"
PLOT = "plan deepseek-v4-flash --context 128K --gpu-gib 24 --trace sample --plot docs/plan.png"
T = TypeVar("T")


class FetchErrors(NamedTuple):
    """The worst relative errors."""

    point_left_out: float
    batch_left_out: float  # Above 1. Batch 1 alone shows the latency, so a fit cannot do without it.
    model_left_out: float


class StepErrors(NamedTuple):
    """The worst relative errors, each with its context left out of the fit."""

    usual: float
    all_missing: float


def read(path: Path, kind: type[T]) -> T:
    return msgspec.json.decode(path.read_bytes(), type=kind)


def fetch_errors(points: Sequence[SwapPoint]) -> FetchErrors:
    fit = functools.cache(fit_fetch)

    def error(point: SwapPoint, known: list[SwapPoint]) -> float:
        row_bytes = point.group_layers * load_layout(point.model).row_format.row_bytes
        cost, selected = nearest(fit(tuple(known)), point.top_k, row_bytes), point.batch * point.top_k
        return abs(
            cost.microseconds(selected, selected * point.miss_rate * row_bytes) / point.ours.median - 1
        )

    def own(point: SwapPoint) -> list[SwapPoint]:
        return [other for other in points if other.model == point.model]

    return FetchErrors(
        max(error(p, [other for other in own(p) if other is not p]) for p in points),
        max(error(p, [other for other in own(p) if other.batch != p.batch]) for p in points if p.batch > 1),
        max(error(p, [other for other in points if other.model != p.model]) for p in points),
    )


def step_errors(points: Sequence[DecodePoint], layout: Layout, fetch: Sequence[FetchCost]) -> StepErrors:
    def error(point: DecodePoint) -> float:
        cost = fit_step([other for other in points if other.context != point.context], layout, fetch)
        fetches = point.offload == "always" and point.fetching
        wait = fetches * fetch_ms(fetch, layout, point.batch * layout.top_k, point.miss_rate)
        return abs(1000 * cost.milliseconds(layout, point.context, point.batch, wait) / point.step.median - 1)

    return StepErrors(
        max(error(point) for point in points if point.selections != "no reuse"),
        max(error(point) for point in points if point.selections == "no reuse"),
    )


class NodeErrors(NamedTuple):
    """The worst relative errors at the points that fill the card."""

    requests: float
    tokens_per_second: float


def bench_rank() -> ModelConfig:
    return normalise("rank", rank_config())


def fit_node(result: VllmResult) -> VllmCosts:
    if result.settings.model:
        sys.exit("The vLLM result must be of the benchmark's own model.")
    layout = build_layout(bench_rank())
    return fit_vllm(result, layout, Weights.of(bench_rank(), layout, Node(gpu=GPUS["h100"])))


def node_errors(costs: VllmCosts, results: Sequence[VllmResult]) -> NodeErrors:
    """A run on part of a card is planned with the pool that it had."""
    errors = []
    for result in results:
        pool = result.stock.pool_bytes if result.settings.gpu_bytes else None
        node = Node(gpu=gpu_of(result), cache_bytes=pool, host_bytes=result.settings.host_bytes)
        planner = NodePlanner(bench_rank(), node, Service(), costs)
        pairs = [pair for pair in result.pairs() if pair[0].asked is None]
        plans = planner.plans([Traffic(p.context, p.context) for p, _ in pairs], 2 * planner.layout.top_k)
        errors += [
            (side.requests / point.batch - 1, side.tokens_per_second / point.tokens_per_second - 1)
            for plan, pair in zip(plans, pairs, strict=True)
            for side, point in zip((plan.stock, plan.offloaded), pair, strict=True)
        ]
    return NodeErrors(*np.abs(errors).max(axis=0))


def defaults_source(swap: SwapResult, decode: DecodeResult, vllm: VllmResult) -> str:
    def rounded(cost: FetchCost | StepCost | VllmCosts) -> str:
        fields = msgspec.structs.asdict(cost).items()
        values = (
            f"{name}={float(f'{value:.3g}') if isinstance(value, float) else value!r}"
            for name, value in fields
        )
        return f"{type(cost).__name__}({', '.join(values)})"

    fetch = fit_fetch(swap.points)
    step = fit_step(
        decode.points, load_layout(decode.settings.model, "fp8", decode.settings.key_format), fetch
    )
    return f'''\
"""The costs that are assumed without others. scripts/fit_planner.py writes this file from docs/results."""

from hisparse.planner.fetch import FetchCost
from hisparse.planner.node.costs import VllmCosts
from hisparse.planner.step import StepCost

DEVICE = "an {decode.device}"
MODEL = "{decode.settings.model}"
FETCH = ({", ".join(map(rounded, fetch))},)
STEP = {rounded(step)}
MOST_REQUESTS = {max(point.batch for point in decode.points)}  # That were timed in a step.
CONTEXTS = {sorted({point.context for point in decode.points})}
VLLM = {rounded(fit_node(vllm))}
'''


def error_table(swap: SwapResult, decode: DecodeResult, vllm: VllmResult) -> str:
    node = node_errors(fit_node(vllm), [read(path, VllmResult) for path in UNFITTED])
    fetch = fetch_errors(swap.points)
    timed = load_layout(decode.settings.model, "fp8", decode.settings.key_format)
    step = step_errors(decode.points, timed, fit_fetch(swap.points))
    most_misses = max(point.miss_rate for point in decode.points if point.selections != "no reuse")
    return f"""| Prediction | Compared with | Worst error |
|---|---|---|
| Requests that fit in vLLM | [Two runs of `bench vllm`](vllm.md#speed): H100, H200 | {node.requests:.0%} |
| Tokens per second in vLLM | the same, to which nothing was fitted | {node.tokens_per_second:.0%} |
| Fetch time, each point | `bench swap`, with that point left out of the fit | {fetch.point_left_out:.0%} |
| Fetch time at a batch above 1 | `bench swap`, with that batch size left out | {fetch.batch_left_out:.0%} |
| Fetch time of an untimed model | `bench swap`, with that model left out | {fetch.model_left_out:.0%} |
| Step time, up to {most_misses:.0%} misses | `bench decode`, with that context left out | {step.usual:.0%} |
| Step time when every row misses | the same | {step.all_missing:.0%} |
"""


def main() -> None:
    swap, decode, vllm = read(SWAP, SwapResult), read(DECODE, DecodeResult), read(VLLM, VllmResult)
    if swap.device != decode.device:
        sys.exit(f"The results are from two devices: {swap.device} and {decode.device}.")
    DEFAULTS.write_text(defaults_source(swap, decode, vllm))
    print(table := error_table(swap, decode, vllm), flush=True)
    PAGE.write_text(re.sub(r"\| Prediction \|.*\n(\|.*\n)+", table, PAGE.read_text()))
    for command in (["ruff", "format", "--quiet", str(DEFAULTS)], ["hisparse", *PLOT.split()]):
        subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
