"""Runs the sides of a benchmark in rounds, so that a machine whose speed drifts slows them all alike.

Each side's standard input is a socket. It sends a byte when it is ready, and runs once it gets one back.
"""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from hisparse.bench.vllm import sides
from hisparse.errors import HisparseError

_Result = TypeVar("_Result")
ROUND_SECONDS = 2


class _Side(NamedTuple):
    result: Path
    output: Path
    process: subprocess.Popen[bytes]
    channel: socket.socket


class Clock:
    """A side's own time, which stands still while others run. `settle` waits for the side's GPU work."""

    def __init__(self, settle: Callable[[], object]) -> None:
        self._settle, self._paused, self._round_ends = settle, 0.0, 0.0

    def now(self) -> float:
        return time.perf_counter() - self._paused

    def wait_for_turn(self) -> None:
        """Call it between steps."""
        if self.now() >= self._round_ends:
            self._settle()
            stopped = self.now()
            os.write(0, b".")
            if not os.read(0, 1):
                raise HisparseError("the benchmark has ended")
            self._paused += self.now() - stopped
            self._round_ends = stopped + ROUND_SECONDS


def run(
    program: list[str], flags: Mapping[str, list[str]], kind: type[_Result], log: Path, optional: str = ""
) -> dict[str, _Result | HisparseError]:
    """`sides.run` for several labels at once. None is timed before all are ready.

    Only the `optional` one may fail. Until they end, their output is in new files beside `log`.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        started = {}
        for number, (label, own) in enumerate(flags.items(), 1):
            with tempfile.NamedTemporaryFile(prefix=f"{log.name}.", dir=log.parent, delete=False) as file:
                result, output = folder / str(number), Path(file.name)
            started[label] = _Side(
                result, output, *_start(sides.command(program, result, own), output, stack)
            )
        stack.callback(_gather, [side.output for side in started.values()], log)

        def outcome(label: str) -> _Result | HisparseError:
            result, output, process, _ = started[label]
            found = sides.outcome(label, process.wait(), result, kind, output.read_bytes())
            if isinstance(found, HisparseError) and label != optional:
                raise found
            return found

        found = {label: outcome(label) for label, side in started.items() if not side.channel.recv(1)}
        while len(found) < len(started):
            for label, side in started.items():
                if label not in found and not _take_turn(side.channel):
                    found[label] = outcome(label)
        return {label: found[label] for label in flags}


def _start(
    command: list[str], output: Path, stack: ExitStack
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs, output.open("w") as file:
        environment = sides.quiet_environment()
        process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=file, stderr=file, env=environment)
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process, stack.enter_context(ours)


def _take_turn(channel: socket.socket) -> bool:
    """Returns whether the side wants another."""
    with suppress(ConnectionError):
        channel.send(b".")
        return bool(channel.recv(1))
    return False


def _gather(parts: list[Path], log: Path) -> None:
    with log.open("ab") as output:
        for part in parts:
            output.write(part.read_bytes())
            part.unlink()
