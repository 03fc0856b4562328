"""Options that several commands share."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from hisparse.layout.builder import KeyFormat, KVFormat
from hisparse.offload.settings import MAX_TOKENS, Policy
from hisparse.traces.trace import SAMPLE, SHIPPED
from hisparse.units import GIB

MODEL_HELP = "A preset name, a config.json, a model folder or a hub name."
BUILT_IN_TRACES = f"a built-in trace: {', '.join((SAMPLE, *SHIPPED))}"
TRACE_HELP = f"An .npz file, a saved SGLang reply, or {BUILT_IN_TRACES}."


def parse_tokens(text: str) -> int:
    match = re.fullmatch(
        r"([0-9]{1,12})([KM]?)", re.sub(r"[,_](?=[0-9]{3}(?![0-9]))", "", str(text).strip().upper())
    )
    tokens = int(match[1]) << {"": 0, "K": 10, "M": 20}[match[2]] if match else 0
    if not 0 < tokens <= MAX_TOKENS:
        raise typer.BadParameter(
            f"{text!r} is not a positive number of tokens up to 16M, such as 131072 or 128K"
        )
    return tokens


def parse_gib(text: str) -> int:
    """GiB, maybe a fraction, as bytes."""
    gib = _number(text)
    if not 0 < gib <= 1 << 20:
        raise typer.BadParameter(f"{text!r} is not a number of GiB above 0 and at most {1 << 20:,}")
    return int(gib * GIB)


def token_option(text: str, default: str | bool = True) -> Any:
    return typer.Option(parser=parse_tokens, metavar="TOKENS", help=text, show_default=default)


def between(low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        number = _number(text)
        if not low <= number <= high:
            raise typer.BadParameter(f"{text!r} is not a number from {low:g} to {high:g}")
        return number

    return parse


def _number(text: str) -> float:
    """NaN, which is in no range, if it is not one."""
    try:
        return float(text)
    except ValueError:
        return math.nan


Checkpoint = Annotated[str, typer.Argument(help="A DeepSeek-V4 folder or hub name.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Device = Annotated[str | None, typer.Option(help="cpu or cuda.", show_default="a GPU if there is one")]
Eviction = Annotated[Policy, typer.Option(help="Which hot row is evicted.")]
Format = Annotated[KVFormat, typer.Option(help="Format of the cached rows.")]
Keys = Annotated[
    KeyFormat | None,
    typer.Option(help="Format of the indexer keys. fp4 halves them.", show_default="that of the rows"),
]
HotRows = Annotated[
    int | None, typer.Option(min=1, help="Hot-buffer rows per request and layer.", show_default="2 x top-k")
]
GpuBytes = Annotated[
    int | None, typer.Option("--gpu-gib", parser=parse_gib, metavar="GIB", help="GPU memory for the cache.")
]
HostBytes = Annotated[
    int | None, typer.Option("--host-gib", parser=parse_gib, metavar="GIB", help="Host memory for the cache.")
]
Warmup = Annotated[
    int | None, typer.Option(min=0, help="Steps left out of the miss rate.", show_default="64")
]
