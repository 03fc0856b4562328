"""`hisparse random-checkpoint`."""

from pathlib import Path
from typing import Annotated

import typer

from hisparse.cli import options
from hisparse.cli.output import print_json, print_report, printable, track
from hisparse.layout.config import load_config, normalise
from hisparse.models.deepseek_v4.random_checkpoint import SMALL_MODEL, write_random_checkpoint
from hisparse.units import format_bytes


def random_checkpoint(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    quantised: Annotated[
        bool, typer.Option("--quantised", "--quantized", help="FP8 weights and MXFP4 experts, not bf16.")
    ] = False,
    like: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Take this model's dimensions.", show_default="a small model"),
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only so many layers.")] = None,
    experts: Annotated[int | None, typer.Option(min=1, help="Routed experts in each layer.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=(1 << 32) - 1, help="Of the weights.")] = 0,
    json: options.Json = False,
) -> None:
    """Write a DeepSeek-V4 checkpoint of random weights, to try things without a download."""
    config = load_config(like) if like is not None else normalise("the small model", SMALL_MODEL)
    changes = {
        key: value for key, value in (("num_hidden_layers", layers), ("n_routed_experts", experts)) if value
    }
    result = write_random_checkpoint(folder, config.replace(**changes), quantised, seed, track)
    if json:
        return print_json(result)
    rows = [(str(result.shards), f"{result.tensors:,}", format_bytes(result.bytes))]
    notes = [f"Its output is noise. Pass {printable(result.folder)} to `hisparse generate`."]
    print_report(f"Wrote {result.folder}", ("Shards", "Tensors", "Size"), rows, notes)
