"""`hisparse plan`."""

from typing import Annotated

import typer

from hisparse.analysis.plan import make_plan
from hisparse.cache.settings import CacheSettings
from hisparse.cli import options
from hisparse.cli.output import print_json, print_report
from hisparse.layout.builder import load_layout
from hisparse.units import format_bytes


def plan(
    model: Annotated[str, typer.Argument(help=options.MODEL_HELP)],
    context: Annotated[
        int,
        typer.Option(parser=options.parse_tokens, metavar="TOKENS", help="Tokens per request, such as 128K."),
    ],
    gpu_bytes: options.GpuBytes = None,
    host_bytes: options.HostBytes = None,
    hot_rows: options.HotRows = None,
    kv_format: options.Format = "fp8",
    json: options.Json = False,
) -> None:
    """Show the memory that a request needs, and how many fit a budget."""
    settings = CacheSettings(
        max_requests=1, max_tokens=context, gpu_bytes=gpu_bytes, host_bytes=host_bytes, hot_rows=hot_rows
    )
    result = make_plan(load_layout(model, kv_format), settings)
    if json:
        return print_json(result)
    sizes = {
        "GPU per request": (result.gpu_bytes_resident, result.gpu_bytes_offloaded),
        "Host per request": (0, result.host_bytes),
        "GPU shared by all": (result.shared_gpu_bytes_resident, result.shared_gpu_bytes_offloaded),
    }
    rows = [(name, *map(format_bytes, pair)) for name, pair in sizes.items()]
    gain = result.gpu_bytes_resident / result.gpu_bytes_offloaded
    notes = [
        f"Resident takes {gain:.2f}x the GPU memory."
        if gain > 1
        else "Offload saves no GPU memory at this length."
    ]
    if result.limited_by:
        counts = (result.max_requests_resident, result.max_requests_offloaded)
        rows.append(("Requests that fit", *("-" if count is None else f"{count:,}" for count in counts)))
        notes.append(f"The {result.limited_by} pool limits the offloaded requests.")
    if result.limited_by == "host":
        notes.append("In mode auto, GPU memory that is left over admits further requests as resident.")
    title = f"{result.model}: {context:,} tokens, {kv_format} rows, {result.hot_rows:,} hot rows"
    print_report(title, ("", "Resident", "Offloaded"), rows, notes)
