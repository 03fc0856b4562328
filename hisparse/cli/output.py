"""Results go to standard output; progress and errors to standard error."""

import io
import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table


def printable(text: str) -> str:
    """One line with no control characters, whatever a file or model was called."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def use_utf8() -> None:
    """A reply may hold any character, and JSON is UTF-8 whatever the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def drop_unwritten_output() -> None:
    """Or else Python would try it again at exit, and report that too."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()


def print_json(result: object) -> None:
    print(msgspec.json.encode(result).decode(), flush=True)


def print_error(message: str) -> None:
    print(f"hisparse: error: {printable(message)}", file=sys.stderr)


def print_report(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], notes: Iterable[str]
) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for number, name in enumerate(header):
        table.add_column(name, justify="right" if number else "left")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(printable(title), style="bold", soft_wrap=True)
    console.print(table)
    for note in notes:
        console.print(note, soft_wrap=True)


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("hisparse").setLevel(logging.INFO)


def track(steps: range, label: str) -> Iterable[int]:
    """A bar on a terminal; in a log, one line for each phase."""
    console = Console(stderr=True)
    if not console.is_terminal:
        print(f"{label}...", file=sys.stderr)
        yield from steps
        return
    # Rich would take over standard output, which must stay with the results.
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(steps, description=label)
