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
from typing import TypeVar

from hisparse.bench.vllm import sides
from hisparse.errors import HisparseError

_Result = TypeVar("_Result")
ROUND_SECONDS = 2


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
    program: list[str], flags: Mapping[str, list[str]], kind: type[_Result], log: Path
) -> dict[str, _Result | HisparseError]:
    """`sides.run` for several labels at once. None is timed before all are ready."""
    with ExitStack() as stack:
        folder, channels = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        files = {label: (folder / str(n), folder / f"{n}.log") for n, label in enumerate(flags)}
        stack.callback(lambda: _append(log, [own for _, own in files.values() if own.exists()]))
        processes = {}
        for label, (result, own_log) in files.items():
            ours, theirs = socket.socketpair()
            with theirs, own_log.open("w") as output:
                processes[label] = subprocess.Popen(
                    sides.command(program, result, flags[label]),
                    stdin=theirs.fileno(),
                    stdout=output,
                    stderr=output,
                    env=sides.quiet_environment(),
                )
            stack.enter_context(processes[label])
            stack.callback(processes[label].terminate)
            channels.append(stack.enter_context(ours))
        _go_round(channels)
        return {
            label: sides.outcome(label, processes[label].wait(), result, kind, own_log.read_bytes())
            for label, (result, own_log) in files.items()
        }


def _go_round(channels: list[socket.socket]) -> None:
    def wants_more(channel: socket.socket) -> bool:
        with suppress(ConnectionError):
            channel.send(b".")
            return bool(channel.recv(1))
        return False

    channels = [channel for channel in channels if channel.recv(1)]
    while channels:
        channels = [*filter(wants_more, channels)]


def _append(log: Path, parts: list[Path]) -> None:
    with log.open("ab") as output:
        output.writelines(part.read_bytes() for part in parts)
