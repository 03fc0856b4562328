"""`hisparse demo`."""

import itertools
from typing import Annotated

import torch
import typer

from hisparse.cli import options
from hisparse.cli.dashboard import DEFAULT_PORT
from hisparse.cli.output import print_json, print_report, start_logging, track
from hisparse.errors import ConfigError, HisparseError
from hisparse.memory.device import choose_device
from hisparse.offload.settings import MAX_REQUESTS
from hisparse.tools.demo import DemoResult, DemoRun, DemoSettings, run_demo
from hisparse.tools.live import LiveLoad
from hisparse.transport.exporter import listen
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
    context: Annotated[int | None, options.token_option("Tokens of history.", _BY_DEVICE)] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help="Decode steps to time.", show_default="32; endless for --dashboard"),
    ] = None,
    kv_format: options.Format = "fp8",
    device: options.Device = None,
    json: options.Json = False,
    dashboard: Annotated[
        bool,
        typer.Option("--dashboard", help="Instead, watch a small resident and an offloaded engine live."),
    ] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Of the dashboard; 0 is any.")] = DEFAULT_PORT,
) -> None:
    """Decode the same requests resident and offloaded through V4-Flash's attention layers."""
    settings = DemoSettings(
        layers=layers,
        requests=requests,
        context=context,
        steps=steps or 32,
        kv_format=kv_format,
        device=device,
    )
    if choose_device(device).type == "cpu":
        # On a busy machine, threads that wait for each other take several times longer.
        torch.set_num_threads(1)
    if dashboard:
        if json:
            raise ConfigError("--dashboard has no result to print, so it cannot be used with --json")
        return _show_live(settings, steps, port)
    result = run_demo(settings, track)
    if json:
        print_json(result)
    else:
        _print_table(result)
    if not result.identical:
        raise HisparseError("the offloaded output differs from the resident output")


def _show_live(settings: DemoSettings, steps: int | None, port: int) -> None:
    # The comparison needs no HTTP library.
    from hisparse.metrics.collector import EngineCollector
    from hisparse.metrics.dashboard.watch import Watch
    from hisparse.server.dashboard import serving

    with listen("127.0.0.1", port, "the dashboard") as listener, LiveLoad(settings, track) as load:
        watches = [
            Watch(name, EngineCollector(engine.metrics).collect) for name, engine in load.engines.items()
        ]
        start_logging()
        with serving(watches, listener) as stopped:
            for _ in range(steps) if steps else itertools.count():
                if stopped.is_set():
                    break
                load.step()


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
