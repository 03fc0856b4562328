"""`hisparse bench decode`."""

from typing import Annotated

import typer
from msgspec import structs

from hisparse.bench.decode.bench import DecodeBench
from hisparse.cli import options
from hisparse.cli.output import print_json, print_report, track
from hisparse.cli.plots import PlotFile, check_plot, writing
from hisparse.results.decode import DecodeResult, DecodeSettings
from hisparse.units import format_bytes, format_tokens


def decode(
    model: Annotated[str, typer.Argument(help=options.MODEL_HELP)] = "deepseek-v4-flash",
    context: Annotated[
        list[int] | None,
        options.token_option("May be repeated. The middle one gets every measurement.", "32K 128K 512K"),
    ] = None,
    trace: Annotated[
        list[str] | None,
        typer.Option(
            help=f"An .npz file, or {options.BUILT_IN_TRACES}. May be repeated.", show_default="sample"
        ),
    ] = None,
    gpu_bytes: options.GpuBytes = None,
    host_bytes: options.HostBytes = None,
    experts: Annotated[int, typer.Option(min=1, help="The routed experts that this rank holds.")] = 32,
    first_token: Annotated[bool, typer.Option(help="Also time the prefill of a whole context.")] = True,
    policy: options.Eviction = "decayed",
    key_format: options.Keys = None,
    plot: PlotFile = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Time the whole model with random weights, resident and offloaded, on the whole card by default."""
    check_plot(plot)
    settings = DecodeSettings(
        model=model, experts=experts, first_token=first_token, policy=policy, device=device
    )
    given = {
        "contexts": tuple(sorted(set(context or ()))),
        "traces": tuple(trace or ()),
        "key_format": key_format,
        "gpu_bytes": gpu_bytes,
        "host_bytes": host_bytes,
        "whole_card": gpu_bytes is None,
    }
    result = DecodeBench(structs.replace(settings, **{k: v for k, v in given.items() if v}), track).run()
    if json:
        print_json(result)
    else:
        _print_throughput(result)
        _print_floor(result)
    if plot:
        from hisparse.bench.decode.plot import plot_decode

        with writing(plot):
            plot_decode(result, plot)


def _print_throughput(result: DecodeResult) -> None:
    rows = [
        (
            format_tokens(point.context),
            "GPU" if point.offload == "never" else "host" if point.fetching else "no fetch",
            point.selections,
            f"{point.batch}",
            f"{point.hot_rows or '-'}",
            f"{point.miss_rate:.1%}",
            f"{point.step.median / 1000:.2f}±{(point.step.high - point.step.low) / 2000:.2f}",
            f"{point.tokens_per_second:,.0f}",
        )
        for point in result.points
    ]
    notes = ["Times are medians, with half the distance between the quartiles."]
    if (settings := result.settings).whole_card:
        notes.append(
            f"The whole card leaves {format_bytes(settings.gpu_bytes)} for the cache, and the host pool "
            f"may take {format_bytes(settings.host_bytes or 0)}."
        )
    for item in result.comparisons:
        notes.append(
            f"{format_tokens(item.context)}: {item.speedup:.2f}x the resident tokens per second, and "
            f"{item.share_of_no_fetch:.1%} of those with no fetch. The {item.limited_by} pool sets the batch."
        )
        limit = f"Within the resident {item.resident.step.median / 1000:.2f} ms a token"
        notes.append(
            f"{limit}, offload gives {equal.tokens_per_second:,.0f} tokens per second at batch "
            f"{equal.batch}: {equal.speedup:.2f}x."
            if (equal := item.equal_time)
            else f"{limit}, no offloaded batch runs."
        )
    if lru := result.lru:
        notes.append(
            f"Under LRU, batch {lru.batch} at {format_tokens(lru.context)} misses {lru.miss_rate:.1%} "
            f"and takes {lru.step.median / 1000:.2f} ms."
        )
    for batch, ratio in result.auto_over_never.items():
        notes.append(f'All resident at batch {batch}, "auto" takes {ratio:.3f}x the time of "never".')
    if seconds := result.first_token_seconds:
        notes.append(f"First token: {seconds['never']:.2f} s resident, {seconds['always']:.2f} s offloaded.")
    notes += [
        f"Scheduling {result.scheduler_requests} short spilled requests takes "
        f"{result.scheduler_step.median:.0f} us of CPU a step.",
        f"Pinning {format_bytes(result.pinned_bytes)} took {result.pinning_seconds:.1f} s.",
    ]
    title = f"Decode on {result.device} within {format_bytes(settings.gpu_bytes)}, random weights"
    print_report(
        title + ", FP4 keys" * (settings.key_format == "fp4"),
        ("Tokens", "Rows on", "Selections", "Batch", "Hot", "Misses", "ms/token", "Tokens/s"),
        rows,
        notes,
    )


def _print_floor(result: DecodeResult) -> None:
    rows = [
        (
            part.name,
            f"{part.microseconds / 1000:.2f}",
            f"{part.floor_microseconds / 1000:.2f}",
            f"{part.microseconds / part.floor_microseconds:.2f}",
        )
        for part in result.resident_step
    ]
    ceilings = result.ceilings
    notes = [
        f"Floors are for {ceilings.bytes_per_second / 1e12:.2f} TB/s and "
        f"{ceilings.operations_per_second / 1e12:.1f} TFLOP/s, as measured here.",
        "The first four parts are timed alone; the rest is what they leave of the step.",
    ]
    title = f"The largest resident step at {format_tokens(result.settings.main_context)} tokens"
    print_report(title, ("Part", "ms", "Floor", "Ratio"), rows, notes)
