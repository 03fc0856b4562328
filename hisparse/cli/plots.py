"""The `--plot` option. matplotlib is optional, so a command imports its drawing module only when asked."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from hisparse.errors import ConfigError

PlotFile = Annotated[Path | None, typer.Option(help="Also draw the result, to a .png, .svg or .pdf file.")]


def check_plot(path: Path | None) -> None:
    """Call before any long work."""
    if path and (path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir()):
        raise ConfigError(f"{path}: --plot needs a .png, .svg or .pdf file in a folder that exists")
    if path and not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: pip install matplotlib")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
