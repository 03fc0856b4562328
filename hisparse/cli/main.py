"""The entry point. Bad input ends in one line on standard error and a non-zero exit."""

import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import torch
import typer

from hisparse.cli.bench_decode import decode
from hisparse.cli.bench_swap import swap
from hisparse.cli.bench_transfer import transfer
from hisparse.cli.bench_vllm import vllm
from hisparse.cli.dashboard import dashboard
from hisparse.cli.demo import demo
from hisparse.cli.doctor import doctor
from hisparse.cli.generate import generate
from hisparse.cli.output import drop_unwritten_output, print_error, use_utf8
from hisparse.cli.plan import plan
from hisparse.cli.random_checkpoint import random_checkpoint
from hisparse.cli.replay import replay
from hisparse.cli.serve import serve
from hisparse.errors import HisparseError


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hisparse {metadata.version('hisparse')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    """Hierarchical sparse KV offload."""


def main(arguments: Sequence[str] | None = None) -> int:
    use_utf8()
    app = typer.Typer(callback=_options, add_completion=False)
    for command in (dashboard, demo, doctor, generate, plan, random_checkpoint, replay, serve):
        app.command()(command)
    benchmarks = typer.Typer(help="Measure speed.")
    for benchmark in (swap, decode, transfer, vllm):
        benchmarks.command()(benchmark)
    app.add_typer(benchmarks, name="bench")
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        status = typer.main.get_command(app).main(words, "hisparse", standalone_mode=False)
        sys.stdout.flush()
        return status or 0
    except HisparseError as error:
        print_error(str(error))
    except OSError as error:  # Such as a full disk under the output.
        print_error(str(error))
        drop_unwritten_output()
    except torch.OutOfMemoryError as error:
        print_error(f"the GPU is out of memory: {'. '.join(str(error).split('. ')[1:3])}")
    except Exception as error:
        # Usage errors are click's in some releases of typer and its own in others; all have this method.
        if not hasattr(error, "format_message"):
            raise
        print_error(" ".join(error.format_message().split()))
        return 2
    return 1
