"""Draws the largest batches of a vLLM benchmark: requests at once, and tokens per second."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from hisparse.results.vllm import VllmResult
from hisparse.units import format_tokens


def plot_vllm(result: VllmResult, path: Path) -> None:
    pairs = [pair for pair in result.pairs() if pair[0].asked is None]
    figure, places = Figure(figsize=(9, 3.6), layout="constrained"), np.arange(len(pairs))
    figure.suptitle(result.title)
    panels = {"batch": "Requests at once", "tokens_per_second": "Tokens per second"}
    for axes, (field, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        stock, ours = np.array([[getattr(point, field) for point in pair] for pair in pairs]).T
        axes.bar(places - 0.2, stock, 0.4, color="C1", label="stock")
        bars = axes.bar(places + 0.2, ours, 0.4, color="C0", label="with hisparse")
        axes.bar_label(bars, [f"{gain:.2f}x" for gain in ours / stock])
        axes.set_xticks(places, [format_tokens(point.context) for point, _ in pairs])
        axes.set(title=title, xlabel="Tokens of context")
        axes.margins(y=0.1)
        axes.legend()
    figure.savefig(path, dpi=110)
