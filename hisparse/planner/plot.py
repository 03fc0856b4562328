"""Draws a forecast: the miss curve, the link traffic, and throughput against concurrency."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hisparse.planner.forecast import Forecast, Load

_POLICIES = {
    "decayed": ("decayed count (default)", "o-"),
    "lru": ("LRU", "s-"),
    "belady": ("Belady's bound", "^--"),
}


def plot_forecast(title: str, forecast: Forecast, loads: Sequence[Load], path: Path) -> None:
    """`loads` are those of the best hot buffer."""
    figure = Figure(figsize=(12.6, 4.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    misses, link, throughput = figure.subplots(1, 3)
    sizes = [option.hot_rows for option in forecast.curve]
    for policy, (name, style) in _POLICIES.items():
        misses.plot(
            sizes, [getattr(option.miss_rate, policy) for option in forecast.curve], style, label=name
        )
    misses.set(title="Misses", ylabel="Rows fetched of rows selected")
    misses.yaxis.set_major_formatter(PercentFormatter(1))
    rates = [option.load.host_to_device_gb_per_second for option in forecast.curve]
    link.plot(sizes, rates, "o-", label="with all the requests that fit")
    limit = max(cost.link_gb_per_second for cost in forecast.costs.fetch)
    link.axhline(limit, color="C3", linestyle="--", label="the link's rate for scattered rows")
    link.set(title="Host-to-GPU traffic", ylabel="GB/s", ylim=(0, 1.35 * max(limit, *rates)))
    for axes in (misses, link):
        axes.set(xscale="log", xlabel="Hot rows")
        axes.set_xticks(sizes, map(str, sizes))
        axes.minorticks_off()
        if forecast.pays and forecast.conclusive:
            axes.axvline(forecast.best.hot_rows, color="grey", linestyle=":", label="recommended")
    _draw_throughput(throughput, forecast, loads)
    for axes, corner in ((misses, "upper right"), (link, "upper right"), (throughput, "lower right")):
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend(loc=corner, fontsize="small")
    figure.savefig(path, dpi=110)


def _draw_throughput(axes: Axes, forecast: Forecast, loads: Sequence[Load]) -> None:
    best, resident = forecast.best, forecast.resident
    line = [(load.requests, load.tokens_per_second) for load in loads]
    axes.plot(*zip((0, 0), *line, strict=True), label=f"offload, {best.hot_rows:,} hot rows")
    if resident.requests:
        ends = [resident.requests, max(resident.requests, best.load.requests)]
        label = f"no offload: {resident.requests:,} run, the rest wait"
        axes.plot(ends, [resident.tokens_per_second] * 2, "o-", markevery=[0], color="C1", label=label)
    if start := best.pays_from_requests:
        axes.axvline(start, color="grey", linestyle=":", label=f"pays from {start:,}")
    axes.set(title="Predicted throughput", xlabel="Concurrent requests", ylabel="Tokens per second", xlim=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
