"""Where the planner's costs come from: flags, then saved benchmark results, then defaults."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from hisparse.errors import ConfigError
from hisparse.layout.builder import KeyFormat, load_layout
from hisparse.layout.formats import key_fp8, key_rotated_fp4
from hisparse.layout.layout import Layout
from hisparse.layout.source import is_preset, read_json_object
from hisparse.planner import defaults
from hisparse.planner.fetch import FetchCost, fit_fetch, group_row_bytes, nearest
from hisparse.planner.step import StepCost, fit_step
from hisparse.results.decode import FP4_VERSION, DecodeResult
from hisparse.results.swap import SwapResult
from hisparse.units import format_tokens

RESULT_VERSION = 1
MAX_POINTS = 1024


class CostFlags(Struct, frozen=True, kw_only=True):
    link_gb_per_second: float | None = None
    step_ms: float | None = None  # All that does not grow with each request.
    request_ms: float | None = None  # At the planned context.
    overlap: float | None = None


class Costs(Struct, frozen=True, kw_only=True):
    fetch: list[FetchCost]  # Those that the model's selection groups use.
    step: StepCost
    sources: list[str]  # A sentence for each file or flag that gave costs.
    assumed: list[str]  # And for each cost that none gave.
    timed_requests: int | None = None  # The largest batch behind the step's costs, unless flags gave them.
    timed_tokens: tuple[int, int] | None = None  # And the shortest and the longest context.
    borrowed: bool = False  # Whether those are another model's.

    def extrapolations(self, requests: int, tokens: int) -> list[str]:
        found = []
        if (most := self.timed_requests) and most < requests:
            found.append(f"Batches of up to {most:,} were timed, and these reach {requests:,}.")
        if self.timed_tokens and not self.timed_tokens[0] <= tokens <= self.timed_tokens[1]:
            timed = " to ".join(map(format_tokens, dict.fromkeys(self.timed_tokens)))
            found.append(f"Requests of {timed} tokens were timed, and these have {tokens:,}.")
        return found


def gather_costs(layout: Layout, files: Sequence[Path], flags: CostFlags) -> Costs:
    swap, decode = _read_results(files)
    fetch, step, sources, assumed = list(defaults.FETCH), defaults.STEP, [], []
    if swap:
        with _in(swap[0]):
            fetch = fit_fetch(swap[1].points)
        sources.append(f"Fetch costs are fitted to {swap[0]}, from {swap[1].device}.")
    else:
        which = "Resolve" if flags.link_gb_per_second else "Resolve and link"
        assumed.append(f"{which} costs are those of {defaults.DEVICE}.")
    name = decode[1].settings.model if decode else defaults.MODEL
    keys = decode[1].settings.key_format if decode else "fp8"
    timed = load_layout(name, key_format=keys) if is_preset(name) else _with_keys(layout, keys)
    all_given = flags.step_ms is not None and flags.request_ms is not None
    if decode:
        with _in(decode[0]):
            step = fit_step(decode[1].points, timed, fetch)
        sources.append(f"Step costs are fitted to {decode[0]}, from {name} on {decode[1].device}.")
    elif not all_given:
        assumed.append(f"Step costs are those of one rank of {name} on {defaults.DEVICE}.")
    elif flags.overlap is None:
        assumed.append(
            f"Fetches hide behind {step.overlap:.0%} of a step, as in {name} on {defaults.DEVICE}."
        )
    if borrowed := _work(timed) != _work(layout) and not all_given:
        assumed.append(
            f"A step takes as long as one of {name}, another model: give --step-ms and --request-ms."
        )
    if timed.key_format.is_rotated_fp4 != layout.key_format.is_rotated_fp4 and flags.request_ms is None:
        assumed.append(f"A scan of these keys costs what one of {keys} keys does, byte for byte.")
    used = {size: nearest(fetch, layout.top_k, size) for size in group_row_bytes(layout)}
    for size, cost in used.items():
        if (cost.top_k, cost.row_bytes) != (layout.top_k, size):
            assumed.append(
                f"Top-{layout.top_k} of {size:,}-byte rows was not timed, so it costs what "
                f"top-{cost.top_k} of {cost.row_bytes:,}-byte rows does, row for row and byte for byte."
            )
    most = max(point.batch for point in decode[1].points) if decode else defaults.MOST_REQUESTS
    contexts = [point.context for point in decode[1].points] if decode else defaults.CONTEXTS
    costs = Costs(
        fetch=list(dict.fromkeys(used.values())),
        step=step,
        sources=sources,
        assumed=assumed,
        timed_requests=None if all_given else most,
        timed_tokens=None if all_given else (min(contexts), max(contexts)),
        borrowed=borrowed,
    )
    return _with_flags(costs, flags)


def _with_keys(layout: Layout, keys: KeyFormat) -> Layout:
    """A result that names no preset is taken for one of the planned model, but with its own keys."""
    if layout.key_format.is_rotated_fp4 == (keys == "fp4"):
        return layout
    return structs.replace(layout, key_format=key_rotated_fp4() if keys == "fp4" else key_fp8())


def _work(layout: Layout) -> object:
    """What tells one model's step from another's. How a compressor keeps its state does not."""
    return layout.top_k, [(layer.index, layer.ratio, layer.group, layer.store) for layer in layout.layers]


def _with_flags(costs: Costs, flags: CostFlags) -> Costs:
    fetch, step = costs.fetch, costs.step
    if flags.link_gb_per_second is not None:
        fetch = [structs.replace(cost, link_gb_per_second=flags.link_gb_per_second) for cost in fetch]
    if flags.step_ms is not None:
        step = structs.replace(step, fixed_ms=flags.step_ms, doubling_ms=0, length_ms_per_gib=0)
    if flags.request_ms is not None:
        step = structs.replace(step, request_ms=flags.request_ms, scan_ms_per_gib=0)
    if flags.overlap is not None:
        step = structs.replace(step, overlap=flags.overlap, exposed=0)
    given = [f"--{k.replace('_', '-')} {v:g}" for k, v in structs.asdict(flags).items() if v is not None]
    sources = [*costs.sources, f"Given: {', '.join(given)}."] if given else costs.sources
    return structs.replace(costs, fetch=fetch, step=step, sources=sources)


def _read_results(
    files: Sequence[Path],
) -> tuple[tuple[Path, SwapResult] | None, tuple[Path, DecodeResult] | None]:
    swap = decode = None
    for path in files:
        values = read_json_object(path)
        with _in(path):
            if "points" not in values:
                raise ConfigError("expected the output of bench swap --json or bench decode --json")
            readable = (RESULT_VERSION, FP4_VERSION) if "comparisons" in values else (RESULT_VERSION,)
            if (version := values.get("version")) not in (*readable, *map(str, readable)):
                known = " and ".join(map(str, readable))
                raise ConfigError(f"version {version} is not supported; this release reads {known}")
            if isinstance(points := values["points"], list) and len(points) > MAX_POINTS:
                raise ConfigError(f"it has {len(points):,} points; the limit is {MAX_POINTS}")
            if "comparisons" in values and not decode:
                decode = path, msgspec.convert(values, DecodeResult, strict=False)
            elif "comparisons" not in values and not swap:
                swap = path, msgspec.convert(values, SwapResult, strict=False)
            else:
                raise ConfigError("--costs takes one result of each benchmark, and this is a second")
    return swap, decode


@contextmanager
def _in(path: Path) -> Iterator[None]:
    try:
        yield
    except (ConfigError, msgspec.ValidationError, UnicodeError) as error:
        raise ConfigError(f"{path}: {error}") from error
