"""`hisparse bench swap`."""

from pathlib import Path
from typing import Annotated

import typer

from hisparse.bench.swap.bench import SwapSettings, bench_swap
from hisparse.cli import options
from hisparse.cli.output import print_json, print_report, track
from hisparse.cli.plots import PlotFile, check_plot, writing
from hisparse.results.swap import SwapResult
from hisparse.results.timing import Timing
from hisparse.units import GIB, format_bytes


def swap(
    peer: Annotated[
        Path | None, typer.Option(help="SGLang's kernel, as scripts/build-peer.sh builds it.")
    ] = None,
    pool_bytes: Annotated[
        int | None,
        typer.Option(
            "--pool-gib",
            parser=options.parse_gib,
            metavar="GIB",
            help="The least host pool.",
            show_default="48",
        ),
    ] = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="May be repeated.", show_default="1 16 64 256")
    ] = None,
    policy: options.Eviction = "decayed",
    plot: PlotFile = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Time resolve plus fetch for one selection group, beside a torch gather and SGLang's kernel."""
    check_plot(plot)
    batches = tuple(sorted(set(batch))) if batch else SwapSettings().batches
    settings = SwapSettings(
        peer=peer, pool_bytes=pool_bytes or 48 * GIB, batches=batches, policy=policy, device=device
    )
    result = bench_swap(settings, track)
    if json:
        print_json(result)
    else:
        _print_table(result)
    if plot:
        from hisparse.bench.swap.plot import plot_swap

        with writing(plot):
            plot_swap(result, plot)


def _print_table(result: SwapResult) -> None:
    def show(timing: Timing | None) -> str:
        return f"{timing.median:.1f}±{(timing.high - timing.low) / 2:.1f}" if timing else "-"

    rows = [
        (
            point.model.removeprefix("deepseek-"),
            f"{point.batch}",
            f"{point.miss_rate:.0%}",
            *map(show, (point.ours, point.sglang, point.torch_gather)),
            f"{point.gb_per_second:.1f}",
        )
        for point in result.points
    ]
    notes = [
        "Microseconds per selection group: the median, and half the distance between the quartiles.",
        f"The host pool was {format_bytes(min(point.pool_bytes for point in result.points))} or more, and a "
        f"bulk copy ran at {result.bulk_gb_per_second:.1f} GB/s.",
        "The bytes gathered in each last step were checked.",
    ]
    if result.speedup_over_sglang:
        notes.append(f"SGLang takes {result.speedup_over_sglang:.2f}x our time, as a geometric mean.")
    header = ("Model", "Batch", "Misses", "hisparse", "SGLang", "torch", "GB/s")
    print_report(f"Resolve and fetch on {result.device}, policy {result.policy}", header, rows, notes)
