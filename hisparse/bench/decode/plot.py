"""Draws a decode benchmark: throughput against concurrency, one panel for each context."""

from pathlib import Path

from matplotlib.figure import Figure

from hisparse.results.decode import DecodeResult
from hisparse.units import format_bytes, format_tokens

_SERIES = {"never": ("all on the GPU", "C1"), "always": ("hisparse", "C0")}


def plot_decode(result: DecodeResult, path: Path) -> None:
    count = len(result.comparisons)
    figure = Figure(figsize=(max(3.6 * count, 6), 3.8), layout="constrained")
    figure.suptitle(
        f"Decode within {format_bytes(result.settings.gpu_bytes)} of GPU cache on {result.device}"
    )
    for comparison, axes in zip(result.comparisons, figure.subplots(1, count, squeeze=False)[0], strict=True):
        for offload, (name, colour) in _SERIES.items():
            wanted = (comparison.context, offload, "traces", True)
            line = [p for p in result.points if (p.context, p.offload, p.selections, p.fetching) == wanted]
            axes.plot(
                [p.batch for p in line], [p.tokens_per_second for p in line], "o-", color=colour, label=name
            )
        axes.set(
            title=f"{format_tokens(comparison.context)} tokens: {comparison.speedup:.2f}x",
            xlabel="Concurrent requests",
            ylabel="Tokens per second",
            xlim=0,
            ylim=0,
        )
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
