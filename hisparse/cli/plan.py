"""`hisparse plan`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import typer
from msgspec import structs

from hisparse.cli import options
from hisparse.cli.forecast import headline, print_forecast
from hisparse.cli.node import print_node
from hisparse.cli.output import print_json, print_report, printable, track
from hisparse.cli.plots import PlotFile, check_plot, writing
from hisparse.layout.builder import load_layout
from hisparse.layout.config import load_config
from hisparse.layout.layout import Layout
from hisparse.offload.settings import MAX_QUERIES, CacheSettings
from hisparse.planner.capacity import Plan, make_plan
from hisparse.planner.costs import CostFlags, gather_costs
from hisparse.planner.forecast import DEFAULT_GPU_BYTES, MOST_REQUESTS, Forecast, Planner
from hisparse.planner.node.hardware import GPUS, Gpu, Node
from hisparse.planner.node.plan import NodePlanner
from hisparse.planner.node.sides import MOST_SEQUENCES, Service
from hisparse.planner.node.traffic import Traffic
from hisparse.results.vllm import ACCEPTANCE
from hisparse.traces.replies import load_traces
from hisparse.traces.trace import Trace
from hisparse.traces.workload import load_workload
from hisparse.units import GIB, format_bytes

T = TypeVar("T")
_MOST_RANKS = 72
_POOL_SHARE = 0.75  # Of a node's memory. The rest is for vLLM's processes and for loading the weights.


class _Formats(NamedTuple):
    rows: str
    keys: str | None


def _cost(low: float, high: float, help: str) -> Any:
    return typer.Option(
        parser=options.between(low, high), metavar="NUMBER", help=help, rich_help_panel="Costs"
    )


def _of_node(help: str, *names: str, **others: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="A node that runs vLLM", **others)


def _parse_gpu(text: str) -> Gpu:
    if gpu := GPUS.get(text.strip().lower()):
        return gpu
    try:
        size = options.parse_gib(text.lower().removesuffix("gib"))
    except typer.BadParameter:
        raise typer.BadParameter(f"{text!r} is not a size in GiB, or one of {', '.join(GPUS)}") from None
    return Gpu(f"{size / GIB:g} GiB GPU", size)


def plan(
    model: Annotated[str, typer.Argument(help=options.MODEL_HELP)],
    context: Annotated[
        list[int] | None,
        options.token_option(
            "Tokens per request, such as 128K. Repeat it for a plan of each.", "the trace's"
        ),
    ] = None,
    gpu_bytes: options.GpuBytes = None,
    host_bytes: options.HostBytes = None,
    hot_rows: options.HotRows = None,
    kv_format: options.Format = "fp8",
    key_format: options.Keys = None,
    trace: Annotated[
        list[str] | None,
        typer.Option(help=f"{options.TRACE_HELP} May be repeated."),
    ] = None,
    max_requests: Annotated[
        int | None,
        typer.Option(
            min=1, max=_MOST_RANKS * MOST_SEQUENCES, help="The most requests that you expect at once."
        ),
    ] = None,
    warmup: options.Warmup = None,
    plot: PlotFile = None,
    speculative_tokens: Annotated[
        int,
        typer.Option(min=0, max=MAX_QUERIES - 1, help="Drafts for each step; with --gpu, by MTP."),
    ] = 0,
    gpu: Annotated[
        Gpu | None, _of_node(f"{', '.join(GPUS)}, or a size in GiB.", parser=_parse_gpu, metavar="GPU")
    ] = None,
    tensor_parallel_size: Annotated[int | None, _of_node("As in vLLM.", min=1, max=_MOST_RANKS)] = None,
    data_parallel_size: Annotated[int | None, _of_node("As in vLLM.", min=1, max=_MOST_RANKS)] = None,
    host_memory: Annotated[
        int | None,
        _of_node(
            "All the node's memory. The pool may take three quarters.",
            "--host-memory-gib",
            parser=options.parse_gib,
            metavar="GIB",
        ),
    ] = None,
    workload: Annotated[Path | None, _of_node("Requests in Mooncake's trace format.")] = None,
    max_ms_per_token: Annotated[
        float | None,
        _of_node(
            "The limit on a reply's mean time per token.", parser=options.between(0.1, 1e6), metavar="MS"
        ),
    ] = None,
    acceptance: Annotated[
        float | None,
        _of_node(
            "The chance that a draft is accepted.",
            parser=options.between(0, 1),
            metavar="NUMBER",
            show_default=str(ACCEPTANCE),
        ),
    ] = None,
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
    """Size a vLLM node with --gpu. Or show a cache's memory, and with a trace whether offload pays."""
    flags = CostFlags(
        link_gb_per_second=link_gb_per_second, step_ms=step_ms, request_ms=request_ms, overlap=overlap
    )
    contexts, timed_here = list(dict.fromkeys(context or ())), plot or costs or flags != CostFlags()
    if gpu:
        _refuse(timed_here or kv_format != "fp8", "--plot, --kv-format and the costs do not go with --gpu")
        _refuse(
            key_format == "fp4",
            "--key-format fp4 does not go with --gpu: vLLM has FP4 keys only on Blackwell, where the "
            "connector is untested with them. Without --gpu it plans for hisparse serve",
        )
        _refuse(bool(contexts) == bool(workload), "--gpu needs either --context TOKENS or --workload FILE")
        _refuse(host_bytes and host_memory, "give --host-gib or --host-memory-gib, not both")
        _refuse(acceptance is not None and not speculative_tokens, "--acceptance needs --speculative-tokens")
        node = Node(
            gpu=gpu,
            tensor_parallel_size=tensor_parallel_size or 1,
            data_parallel_size=data_parallel_size or 1,
            cache_bytes=gpu_bytes,
            host_bytes=int(host_memory * _POOL_SHARE) if host_memory else host_bytes,
        )
        service = Service(
            max_requests=max_requests,
            max_ms_per_token=max_ms_per_token,
            speculative_tokens=speculative_tokens,
            acceptance=ACCEPTANCE if acceptance is None else acceptance,
        )
        planner = NodePlanner(load_config(model), node, service)
        traffics = [Traffic.of(load_workload(workload))] if workload else [Traffic(n, n) for n in contexts]
        traces = _load(trace, planner.layout) if trace else []
        plans = planner.plans(traffics, hot_rows, traces, warmup, track)
        return _print_all(plans, print_node, json)
    for_node = (tensor_parallel_size, data_parallel_size, host_memory, workload, max_ms_per_token, acceptance)
    _refuse(
        any(value is not None for value in for_node), "the flags of a node need --gpu, such as --gpu h100"
    )
    _refuse((max_requests or 0) > MOST_REQUESTS, f"--max-requests above {MOST_REQUESTS:,} needs --gpu")
    _refuse(not trace and not contexts, "give --context TOKENS, --trace FILE or both")
    _refuse(
        not trace and (timed_here or max_requests or warmup is not None),
        "--plot, --max-requests, --warmup and the costs need --trace FILE",
    )
    _refuse(plot and len(contexts) > 1, "--plot draws one --context")
    check_plot(plot)
    layout, formats = load_layout(model, kv_format, key_format), _Formats(kv_format, key_format)
    traces = _load(trace or (), layout)
    each = [
        CacheSettings(
            max_requests=max_requests or MOST_REQUESTS,
            max_tokens=tokens,
            gpu_bytes=gpu_bytes,
            host_bytes=host_bytes,
            hot_rows=hot_rows,
            max_queries=1 + speculative_tokens,
        )
        for tokens in contexts or [max(int(one.rows[-1]) for one in traces) * layout.ratio]
    ]
    if not traces:
        return _print_all([make_plan(layout, one) for one in each], partial(_print_memory, formats), json)
    # The forecast needs a GPU budget, and the memory's figures must agree with it.
    budget = DEFAULT_GPU_BYTES if gpu_bytes is None else gpu_bytes
    memories = [make_plan(layout, structs.replace(one, gpu_bytes=budget)) for one in each]
    known = gather_costs(layout, costs or (), flags)
    planners = [Planner(layout, one, known) for one in each]
    pairs = [(m, p.forecast(traces, warmup, track)) for m, p in zip(memories, planners, strict=True)]
    if json:
        _print_all(
            [structs.asdict(memory) | {"forecast": forecast} for memory, forecast in pairs], print, True
        )
    else:
        _print_all(pairs, partial(_print_both, formats), False)
    if plot:
        from hisparse.planner.plot import plot_forecast

        ((memory, forecast),) = pairs
        title = printable(f"{layout.name}, {memory.context:,} tokens. {headline(forecast, memory.context)}")
        loads = planners[0].loads(forecast.best.hot_rows, forecast.best.miss_rate.decayed)
        with writing(plot):
            plot_forecast(title, forecast, loads, plot)


def _refuse(wrong: object, message: str) -> None:
    if wrong:
        raise typer.BadParameter(message)


def _load(names: Sequence[str], layout: Layout) -> list[Trace]:
    traces = [one for name in names for one in load_traces(name, layout)]
    for one in traces:
        one.check_fits(layout)
    return traces


def _print_all(results: Sequence[T], show: Callable[[T], None], json: bool) -> None:
    """One for each context."""
    if json:
        return print_json(results if len(results) > 1 else results[0])
    for place, result in enumerate(results):
        print(end="\n" * bool(place))
        show(result)


def _print_both(formats: _Formats, pair: tuple[Plan, Forecast]) -> None:
    _print_memory(formats, pair[0])
    flags = f" --kv-format {formats.rows}" * (formats.rows != "fp8")
    flags += f" --key-format {formats.keys}" * bool(formats.keys)
    print_forecast(pair[1], pair[0].context, flags)


def _print_memory(formats: _Formats, result: Plan) -> None:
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
    if result.saves_from_tokens:
        notes.append(f"Offload saves GPU memory from a context of {result.saves_from_tokens:,} tokens.")
    if result.limited_by:
        counts = (result.max_requests_resident, result.max_requests_auto)
        rows.append(("Requests that fit", *("-" if count is None else f"{count:,}" for count in counts)))
        notes.append(f"The {result.limited_by.replace('gpu', 'GPU')} pool limits the offloaded requests.")
    if result.limited_by == "host" and result.max_requests_resident is None:
        notes.append("In mode auto, GPU memory that is left over admits further requests: give --gpu-gib.")
    elif whole := (result.max_requests_auto or 0) - (result.max_requests_offloaded or 0):
        notes.append(
            f"Of those that fit in mode auto, {whole:,} stay resident in the GPU memory that is left."
        )
    stored = f"{formats.rows} rows" + f", {formats.keys} keys" * bool(formats.keys)
    title = f"{result.model}: {result.context:,} tokens, {stored}, {result.hot_rows:,} hot rows"
    print_report(title, ("", "Resident", "Offloaded"), rows, notes)
