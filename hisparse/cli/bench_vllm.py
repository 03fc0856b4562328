"""`hisparse bench vllm`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs

from hisparse.bench.vllm import turns
from hisparse.bench.vllm.bench import run
from hisparse.bench.vllm.model import FLASH, preset_of
from hisparse.cli import options
from hisparse.cli.bench_turns import print_turns
from hisparse.cli.output import print_json, print_report, printable, track
from hisparse.cli.plots import PlotFile, check_plot, writing
from hisparse.errors import ConfigError
from hisparse.layout.builder import load_layout
from hisparse.results.turns import TurnSettings
from hisparse.results.vllm import ACCEPTANCE, Point, VllmResult, VllmSettings
from hisparse.units import GIB, format_bytes, format_tokens

_H100_GIB = 79.6
_LIKE_H100_GIB = 77  # vLLM leaves a margin free only on a whole card.
_ONLY_DECODE = (
    "context",
    "batch",
    "gpu_bytes",
    "steps",
    "first_token",
    "speculative_tokens",
    "acceptance",
    "plot",
)
_ONLY_REPLAY = ("pool_bytes", "seconds", "stock_offload")


def vllm(
    command: typer.Context,
    flags: Annotated[
        list[str] | None, typer.Argument(help="After --: flags of vllm serve, for both sides.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="A folder or hub name, or a preset for one rank with dummy weights.", show_default=FLASH
        ),
    ] = None,
    context: Annotated[
        list[int] | None,
        options.token_option("May be repeated. The middle one gets every measurement.", "32K 128K 512K"),
    ] = None,
    batch: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A batch to time on both sides. May be repeated.", show_default="1 16 48"),
    ] = None,
    trace: Annotated[
        list[str] | None,
        typer.Option(help="Recorded selections. May be repeated.", show_default="code legal manual"),
    ] = None,
    gpu_bytes: Annotated[
        int | None,
        typer.Option(
            "--gpu-gib",
            parser=options.parse_gib,
            metavar="GIB",
            help=f"Use only so much of the card; {_LIKE_H100_GIB} leaves the pool of a whole H100.",
        ),
    ] = None,
    host_bytes: options.HostBytes = None,
    steps: Annotated[
        int, typer.Option(min=2, max=64, help="Timed steps of a point. Twice as many come first.")
    ] = 32,
    first_token: Annotated[bool, typer.Option(help="Also time the prefill of a whole context.")] = True,
    speculative_tokens: Annotated[
        int, typer.Option(min=0, max=3, help="Drafts for each step, by MTP on both sides.")
    ] = 0,
    acceptance: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The chance that a draft is accepted.", show_default=str(ACCEPTANCE)),
    ] = None,
    workload: Annotated[
        Path | None, typer.Option(help="Instead replay these turns, in Mooncake's trace format.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Instead replay agents' traffic, generated from this seed.")
    ] = None,
    layers: Annotated[
        int | None,
        typer.Option(
            min=2,
            help="Of a replay, whose budgets shrink in proportion, or of a preset of V3.2 or GLM.",
            show_default=f"{turns.LAYERS}; as many as fit",
        ),
    ] = None,
    pool_bytes: Annotated[
        int | None,
        typer.Option(
            "--pool-gib",
            parser=options.parse_gib,
            metavar="GIB",
            help="GPU memory for a replay's cache.",
            show_default=f"{turns.POOL_GIB}; with --model, what is free",
        ),
    ] = None,
    seconds: Annotated[int, typer.Option(min=1, help="The longest replay of a side.")] = 120,
    stock_offload: Annotated[bool, typer.Option(help="Also replay on vLLM with its own offload.")] = True,
    log: Annotated[Path | None, typer.Option(help="Keep vLLM's output in this file.")] = None,
    plot: PlotFile = None,
    json: options.Json = False,
) -> None:
    """Time stock vLLM and vLLM with the connector, at the defaults of vllm serve."""
    replays = workload is not None or seed is not None
    _refuse_unused(command, replays)
    if workload and seed is not None:
        raise ConfigError("--seed generates traffic, and --workload reads it: give one")
    if replays:
        asked = TurnSettings(
            workload=str(workload) if workload else None,
            seed=seed,
            model=model,
            layers=layers,
            pool_bytes=pool_bytes,
            host_bytes=host_bytes,
            seconds=seconds,
            stock_offload=stock_offload,
            traces=tuple(trace or TurnSettings().traces),
            flags=tuple(flags or ()),
        )
        (print_json if json else print_turns)(turns.run(asked, track, log))
        return
    check_plot(plot)
    if acceptance is not None and not speculative_tokens:
        raise ConfigError("--acceptance needs --speculative-tokens")
    settings = VllmSettings(
        model=model,
        layers=layers,
        contexts=_default_contexts(model),
        gpu_bytes=gpu_bytes,
        host_bytes=host_bytes,
        first_token=first_token,
        warm_steps=2 * steps,
        timed_steps=steps,
        speculative_tokens=speculative_tokens,
        acceptance=ACCEPTANCE if acceptance is None else acceptance,
        flags=tuple(flags or ()),
    )
    given = {"contexts": sorted(set(context or ())), "batches": sorted(set(batch or ())), "traces": trace}
    result = run(
        structs.replace(settings, **{key: tuple(own) for key, own in given.items() if own}), track, log
    )
    print_json(result) if json else print_result(result)
    if plot:
        from hisparse.bench.vllm.plot import plot_vllm

        with writing(plot):
            plot_vllm(result, plot)


def _default_contexts(model: str | None) -> tuple[int, ...]:
    preset, usual = preset_of(model), VllmSettings().contexts
    return tuple(size for size in usual if not preset or size < load_layout(preset).max_tokens)


def _refuse_unused(command: typer.Context, replays: bool) -> None:
    unused, why = (_ONLY_DECODE, "does not go with") if replays else (_ONLY_REPLAY, "needs")
    for option in command.command.params:
        source = command.get_parameter_source(option.name or "")
        if option.name in unused and source and source.name != "DEFAULT":
            raise ConfigError(f"{'/'.join(option.opts + option.secondary_opts)} {why} --workload or --seed")


def print_result(result: VllmResult) -> None:
    stock, ours, settings = result.stock, result.offloaded, result.settings
    notes = [
        "Pairs are stock / with hisparse. Times are medians.",
        f"The weights take {format_bytes(stock.weights_bytes)}, and leave a pool of "
        f"{format_bytes(stock.pool_bytes)} / {format_bytes(ours.pool_bytes)}. "
        f"The host pool has {format_bytes(settings.host_bytes or 0)}.",
        f"{sum(point.checked_rows for point in ours.points):,} rows that were read equal their host copies.",
        printable(f"Both sides ran with the defaults of vllm serve, and {shlex.join(result.flags)}"),
    ]
    if result.environment:
        variables = shlex.join(f"{name}={value}" for name, value in result.environment.items())
        notes.append(printable(f"Their environment had {variables}"))
    if seconds := ours.first_token_seconds:
        notes.insert(
            1,
            f"First token of {format_tokens(settings.main_context)} tokens: "
            f"{stock.first_token_seconds['roomy']:.2f} / {seconds['roomy']:.2f} s, "
            f"and {seconds['spilled']:.2f} s with every row spilled.",
        )
    if not settings.gpu_bytes and stock.card_bytes > (_H100_GIB + 1) * GIB:
        notes.append(
            f"The gain depends on what the weights leave. For an H100's pool, add --gpu-gib {_LIKE_H100_GIB}."
        )
    if settings.layers:
        notes.append(f"The model is the first {settings.layers} layers of one rank of {settings.model}.")
    if result.builtin_failure:
        notes.append(printable(result.builtin_failure))
    per = "step" if settings.speculative_tokens else "token"
    columns = ("Tokens", "Batch", "Limit", f"ms/{per}", "Tokens/s", "Gain", "Misses")
    print_report(result.title, columns, [_row(*pair) for pair in result.pairs()], notes)
    if result.builtin:
        rows = [_row(*pair) for pair in result.pairs(result.builtin)]
        print_report("Against vLLM's own HiSparse", columns, rows, ["Pairs are that / with hisparse."])


def _row(stock: Point, ours: Point) -> tuple[str, ...]:
    limit = "/".join(dict.fromkeys((stock.limited_by, ours.limited_by)))
    return (
        format_tokens(ours.context),
        f"{stock.batch}/{ours.batch}",
        "all spilled" if ours.spilled else "-" if ours.asked else limit,
        f"{stock.step.median / 1000:.1f}/{ours.step.median / 1000:.1f}",
        f"{stock.tokens_per_second:.0f}/{ours.tokens_per_second:.0f}",
        f"{ours.tokens_per_second / stock.tokens_per_second:.2f}x",
        f"{ours.miss_rate:.1%}",
    )
