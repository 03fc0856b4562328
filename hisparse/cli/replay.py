"""`hisparse replay`."""

from typing import Annotated

import torch
import typer

from hisparse.cli import options
from hisparse.cli.output import print_json, print_report, track
from hisparse.errors import HisparseError, TraceError
from hisparse.layout.builder import load_layout
from hisparse.traces import replay as replays
from hisparse.traces.replies import load_traces


def replay(
    trace: Annotated[str, typer.Argument(help=options.TRACE_HELP)],
    model: Annotated[str, typer.Option(help=options.MODEL_HELP)] = "deepseek-v4-flash",
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Columns of the trace to use.", show_default="all")
    ] = None,
    hot_rows: options.HotRows = None,
    policy: options.Eviction = "decayed",
    warmup: options.Warmup = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Drive the cache with recorded selections, count the misses, and check every row."""
    settings = replays.ReplaySettings(
        top_k=top_k, hot_rows=hot_rows, policy=policy, warmup_steps=warmup, device=device
    )
    layout = load_layout(model)
    traces = load_traces(trace, layout)
    if len(traces) > 1:
        raise TraceError(f"{trace}: it holds {len(traces)} replies, and replay takes one")
    torch.set_num_threads(1)  # The tensors are so small that waking further threads costs more than it saves.
    result = replays.replay(traces[0], layout, settings, track)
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
