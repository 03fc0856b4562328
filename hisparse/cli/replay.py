"""`hisparse replay`."""

from typing import Annotated

import typer

from hisparse.analysis import replay as analysis
from hisparse.analysis.trace import load_trace
from hisparse.cli import options
from hisparse.cli.output import print_json, print_report, track
from hisparse.errors import HisparseError
from hisparse.layout.builder import load_layout


def replay(
    trace: Annotated[str, typer.Argument(help="An .npz trace, or 'sample' for the one that ships.")],
    model: Annotated[str, typer.Option(help=options.MODEL_HELP)] = "deepseek-v4-flash",
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Columns of the trace to use.", show_default="all")
    ] = None,
    hot_rows: options.HotRows = None,
    policy: options.Eviction = "decayed",
    warmup: Annotated[
        int | None, typer.Option(min=0, help="Steps left out of the miss rate.", show_default="64")
    ] = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Drive the cache with recorded selections, count the misses, and check every row."""
    settings = analysis.ReplaySettings(
        top_k=top_k, hot_rows=hot_rows, policy=policy, warmup_steps=warmup, device=device
    )
    result = analysis.replay(load_trace(trace), load_layout(model), settings, track)
    if json:
        print_json(result)
    else:
        rates = [*enumerate(result.miss_rate_by_layer), ("all", result.miss_rate)]
        print_report(
            f"{trace} on {result.model}: top-{result.top_k}, {result.hot_rows:,} hot rows, {result.policy}",
            ("Trace layer", "Miss rate"),
            [(str(layer), f"{rate:.2%}") for layer, rate in rates],
            [
                f"{result.steps:,} steps on {result.device}, the first {result.warmup_steps} as warm-up.",
                f"{result.checked_rows:,} rows checked, {result.wrong_rows:,} wrong.",
            ],
        )
    if result.wrong_rows:
        raise HisparseError(f"the cache returned {result.wrong_rows:,} wrong rows")
