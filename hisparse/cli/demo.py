"""`hisparse demo`."""

from typing import Annotated

import typer

from hisparse.analysis.demo import DemoResult, DemoRun, DemoSettings, run_demo
from hisparse.cache.settings import MAX_REQUESTS
from hisparse.cli import options
from hisparse.cli.output import print_json, print_report, track
from hisparse.errors import HisparseError
from hisparse.units import format_bytes

_BY_DEVICE = "by device"


def demo(
    layers: Annotated[
        int | None, typer.Option(min=3, help="How many of the 43 layers.", show_default=_BY_DEVICE)
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_REQUESTS, help="Requests in the batch.", show_default=_BY_DEVICE),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            parser=options.parse_tokens, metavar="TOKENS", help="Tokens of history.", show_default=_BY_DEVICE
        ),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps to time.")] = 32,
    kv_format: options.Format = "fp8",
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Decode the same requests resident and offloaded through V4-Flash's attention layers."""
    settings = DemoSettings(
        layers=layers, requests=requests, context=context, steps=steps, kv_format=kv_format, device=device
    )
    result = run_demo(settings, track)
    if json:
        print_json(result)
    else:
        _print_table(result)
    if not result.identical:
        raise HisparseError("the offloaded output differs from the resident output")


def _print_table(result: DemoResult) -> None:
    def column(run: DemoRun) -> dict[str, str]:
        return {
            "GPU cache per request": format_bytes(run.gpu_bytes_per_request),
            "Host memory per request": format_bytes(run.host_bytes_per_request),
            "Hit rate": f"{run.hit_rate:.1%}",
            "Time per step": f"{run.step_ms:.2f} ms",
            "Tokens per second": f"{run.tokens_per_second:,.0f}",
        }

    resident, offloaded = column(result.resident), column(result.offloaded)
    notes = [
        "Outputs are identical, bit for bit." if result.identical else "OUTPUTS DIFFER.",
        "Weights, history and inputs are random, so the hit rate is not a real model's.",
    ]
    if not result.real_dimensions:
        notes.append("On a CPU the layers are narrower, and ordinary memory stands in for the GPU's.")
    print_report(
        f"{result.model} on {result.device}: {result.layers} attention layers, "
        f"{result.requests} requests of {result.context:,} tokens",
        ("", "Resident", "Offloaded"),
        [(name, resident[name], offloaded[name]) for name in resident],
        notes,
    )
