"""Draws a swap benchmark: time against batch size, one panel for each model."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from hisparse.results.swap import SwapResult

_SERIES = {"ours": "hisparse", "sglang": "SGLang", "torch_gather": "torch gather, no resolve"}


def plot_swap(result: SwapResult, path: Path) -> None:
    models = list(dict.fromkeys(point.model for point in result.points))
    figure = Figure(figsize=(4.2 * len(models), 4), layout="constrained")
    figure.suptitle(f"Resolve and fetch on {result.device}")
    for model, axes in zip(models, figure.subplots(1, len(models), squeeze=False)[0], strict=True):
        points = [point for point in result.points if point.model == model]
        batches = list(dict.fromkeys(point.batch for point in points))
        rates = len(points) // len(batches)
        for colour, (field, name) in enumerate(_SERIES.items()):
            for rate in range(rates) if getattr(points[0], field) else ():
                line, style = points[rate::rates], "o-" if rate == rates - 1 else "o--"
                times = [getattr(point, field).median for point in line]
                axes.loglog(
                    batches,
                    times,
                    style,
                    color=f"C{colour}",
                    label=f"{name}, {line[-1].miss_rate:.0%} misses",
                )
        axes.set(
            title=f"{model}, k = {points[0].top_k}", xlabel="Batch", ylabel="Microseconds per selection group"
        )
        axes.set_xticks(batches, map(str, batches))
        axes.yaxis.set_major_formatter(ScalarFormatter())
        axes.legend(fontsize="x-small", handlelength=4)
    figure.savefig(path, dpi=110)
