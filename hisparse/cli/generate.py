"""`hisparse generate`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs

from hisparse.cli import options
from hisparse.cli.engine_flags import EngineFlags, SamplingFlags
from hisparse.cli.groups import with_groups
from hisparse.cli.output import print_json, print_report, printable, track
from hisparse.engine.engine import Engine, check_context
from hisparse.engine.prompts import read_prompts
from hisparse.engine.sequence import Completion
from hisparse.engine.source import ModelSource
from hisparse.errors import HisparseError, RequestError
from hisparse.layout.builder import build_layout
from hisparse.traces.recording import Recorder
from hisparse.traces.trace import check_destination, save_trace


@with_groups
def generate(
    model: options.Checkpoint,
    *,
    prompts: Annotated[
        Path | None, typer.Option(help='A file of lines {"prompt": text or token ids}.')
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="One prompt, as text.")] = None,
    sampling_flags: SamplingFlags,
    engine_flags: EngineFlags,
    record_trace: Annotated[
        Path | None,
        typer.Option(help="Save the rows that the first prompt's reply selects, to an .npz file."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Continue prompts with a DeepSeek-V4 checkpoint. Prompt i, from 0, draws with seed + i."""
    if (prompts is None) == (prompt is None):
        raise typer.BadParameter("give either --prompts FILE or --prompt TEXT")
    if record_trace:
        check_destination(record_trace)
    sampling = sampling_flags.sampling()
    given = list(read_prompts(prompts)) if prompts else [("--prompt", prompt or "")]
    if not given:
        raise RequestError(f"{prompts}: the file has no prompts")
    source, encoded = ModelSource.open(model), {}
    limit = build_layout(source.config).max_tokens
    for place, text in given:
        with _at(place):
            encoded[place] = source.vocabulary.encode(text)
            check_context(len(encoded[place]), sampling, limit)
    settings = engine_flags.settings(
        max_context=max(map(len, encoded.values())) + sampling.max_tokens,
        max_requests=min(engine_flags.max_requests, len(encoded)),
        cuda_graphs=record_trace is None,
    )
    with Engine(source, settings, track) as engine:
        results = []
        for number, (place, tokens) in enumerate(encoded.items()):
            with _at(place):
                own_seed = None if sampling.seed is None else (sampling.seed + number) % (1 << 64)
                results.append(engine.submit(tokens, structs.replace(sampling, seed=own_seed)))
        recorder = Recorder(engine.cache, results[0]) if record_trace else None
        finished = _finish_in_order(engine, results, sampling.max_tokens, recorder)
        for place, result in zip(encoded, finished, strict=True):
            if result.finish_reason == "error":
                raise HisparseError(f"{place}: {result.error}")
            if json:
                fields = {key: value for key, value in structs.asdict(result).items() if value is not None}
                print_json({"version": 1} | fields)
        if not json:
            _print_table(engine, results)
    if recorder and record_trace:
        save_trace(trace := recorder.trace(), record_trace)
        steps = f"{len(trace.rows):,} of the first prompt's {len(results[0].token_ids):,} steps"
        print(printable(f"Recorded {steps} in {record_trace}."), file=sys.stderr)


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except HisparseError as error:
        raise RequestError(f"{place}: {error}") from error


def _finish_in_order(
    engine: Engine, results: list[Completion], max_tokens: int, recorder: Recorder | None
) -> Iterator[Completion]:
    """Runs the engine, and yields each result as soon as it and all before it have finished."""
    total, finished = sum(result.prompt_tokens + max_tokens for result in results), 0
    for percent in track(range(1, 101), "Generating"):
        while finished < len(results) and (percent == 100 or 100 * engine.computed_tokens < percent * total):
            engine.step()
            if recorder:
                recorder.collect()
            while finished < len(results) and results[finished].finish_reason:
                yield results[finished]
                finished += 1


def _print_table(engine: Engine, results: list[Completion]) -> None:
    rows = [
        (
            str(number),
            f"{r.prompt_tokens:,}",
            f"{r.cached_tokens:,}",
            f"{len(r.token_ids):,}",
            str(r.finish_reason),
        )
        for number, r in enumerate(results, 1)
    ]
    replies = [
        f"{number}: "
        + "\n".join(map(printable, (str(r.token_ids) if r.text is None else r.text).split("\n")))
        for number, r in enumerate(results, 1)
    ]
    cache, experts = engine.cache, ", ".join(sorted(variant.name for variant in engine.model.moe_variants))
    title = f"{cache.layout.name} on {cache.device}: offload {cache.settings.offload}, experts by {experts}"
    print_report(title, ("Prompt", "Tokens", "Cached", "New", "Ended by"), rows, replies)
