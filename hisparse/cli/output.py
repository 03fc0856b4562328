"""Results go to standard output; progress and errors to standard error."""

import sys
from collections.abc import Iterable, Sequence

import msgspec
from rich import box, progress
from rich.console import Console
from rich.table import Table


def printable(text: str) -> str:
    """One line with no control characters, whatever a file or model was called."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_json(result: object) -> None:
    print(msgspec.json.encode(result).decode())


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


def track(steps: range, label: str) -> Iterable[int]:
    """A bar on a terminal; in a log, one line for each phase."""
    console = Console(stderr=True)
    if console.is_terminal:
        return progress.track(steps, label, console=console, transient=True)
    print(f"{label}...", file=sys.stderr)
    return steps
