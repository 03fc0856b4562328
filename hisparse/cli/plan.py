"""`hisparse plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import structs

from hisparse.cli import options
from hisparse.cli.forecast import headline, print_forecast
from hisparse.cli.output import print_json, print_report, printable, track
from hisparse.cli.plots import PlotFile, check_plot, writing
from hisparse.layout.builder import load_layout
from hisparse.offload.settings import CacheSettings
from hisparse.planner.capacity import Plan, make_plan
from hisparse.planner.costs import CostFlags, gather_costs
from hisparse.planner.forecast import MOST_REQUESTS, Planner
from hisparse.traces.replies import load_traces
from hisparse.units import format_bytes


def _cost(low: float, high: float, help: str) -> Any:
    return typer.Option(
        parser=options.between(low, high), metavar="NUMBER", help=help, rich_help_panel="Costs"
    )


def plan(
    model: Annotated[str, typer.Argument(help=options.MODEL_HELP)],
    context: Annotated[
        int | None, options.token_option("Tokens per request, such as 128K.", "the trace's")
    ] = None,
    gpu_bytes: options.GpuBytes = None,
    host_bytes: options.HostBytes = None,
    hot_rows: options.HotRows = None,
    kv_format: options.Format = "fp8",
    trace: Annotated[
        list[str] | None,
        typer.Option(help=f"{options.TRACE_HELP} May be repeated."),
    ] = None,
    max_requests: Annotated[
        int | None, typer.Option(min=1, max=MOST_REQUESTS, help="The most requests that you expect at once.")
    ] = None,
    warmup: options.Warmup = None,
    plot: PlotFile = None,
    costs: Annotated[
        list[Path] | None,
        typer.Option(
            help="Saved JSON of bench swap or bench decode. May be repeated.", rich_help_panel="Costs"
        ),
    ] = None,
    link_gb_per_second: Annotated[
        float | None, _cost(0.001, 1e4, "The host link's rate for scattered rows: about half its bulk rate.")
    ] = None,
    step_ms: Annotated[float | None, _cost(0.001, 1e5, "The part of a step that all requests share.")] = None,
    request_ms: Annotated[float | None, _cost(0, 1e5, "What each request adds to a step.")] = None,
    overlap: Annotated[float | None, _cost(0, 1, "The share of a step behind which fetches hide.")] = None,
    json: options.Json = False,
) -> None:
    """Show the memory that a request needs and how many fit; with a trace, also whether offload pays."""
    flags = CostFlags(
        link_gb_per_second=link_gb_per_second, step_ms=step_ms, request_ms=request_ms, overlap=overlap
    )
    if not trace and context is None:
        raise typer.BadParameter("give --context TOKENS, --trace FILE or both")
    if not trace and (plot or costs or max_requests or warmup is not None or flags != CostFlags()):
        raise typer.BadParameter("--plot, --max-requests, --warmup and the costs need --trace FILE")
    check_plot(plot)
    layout = load_layout(model, kv_format)
    traces = [one for name in trace or () for one in load_traces(name, layout)]
    for one in traces:
        one.check_fits(layout)
    settings = CacheSettings(
        max_requests=max_requests or MOST_REQUESTS,
        max_tokens=context or max(int(one.rows[-1]) for one in traces) * layout.ratio,
        gpu_bytes=gpu_bytes,
        host_bytes=host_bytes,
        hot_rows=hot_rows,
    )
    memory = make_plan(layout, settings)
    if not traces:
        return print_json(memory) if json else _print_memory(memory, kv_format)
    planner = Planner(layout, settings, gather_costs(layout, costs or (), flags))
    forecast = planner.forecast(traces, warmup, track)
    if json:
        print_json(structs.asdict(memory) | {"forecast": forecast})
    else:
        _print_memory(memory, kv_format)
        print_forecast(forecast, memory.context)
    if plot:
        from hisparse.planner.plot import plot_forecast

        title = printable(f"{layout.name}, {memory.context:,} tokens. {headline(forecast)}")
        with writing(plot):
            plot_forecast(
                title, forecast, planner.loads(forecast.best.hot_rows, forecast.best.miss_rate.decayed), plot
            )


def _print_memory(result: Plan, kv_format: str) -> None:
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
    title = f"{result.model}: {result.context:,} tokens, {kv_format} rows, {result.hot_rows:,} hot rows"
    print_report(title, ("", "Resident", "Offloaded"), rows, notes)
