"""Records what a few requests select inside another engine, one request after the other."""

import itertools
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from hisparse.errors import TraceError
from hisparse.offload.guest.orders import Member
from hisparse.offload.guest.rows import GuestRows
from hisparse.traces.trace import Trace, check_destination, most_steps, save_trace


class Recording(Struct, frozen=True, forbid_unknown_fields=True):
    """The first `steps` decode steps of so many `requests` each become a file in `folder`."""

    folder: str
    requests: Annotated[int, Meta(ge=1, le=64)] = 4
    steps: Annotated[int, Meta(ge=1, le=4096)] = 512

    def check_folder(self) -> None:
        check_destination(Path(self.folder, "trace.npz"))


class GuestRecorder:
    """Make it before any graph is captured. A step that it records waits for the device."""

    def __init__(self, rows: GuestRows, recording: Recording, name: str, log: logging.Logger) -> None:
        layout = rows.geometry.layout
        self._rows, self._left, self._log = rows, recording.requests, log
        self._most_steps = min(recording.steps, most_steps(len(layout.groups), layout.top_k))
        self._paths = (Path(recording.folder, f"{name}-{number}.npz") for number in itertools.count(1))
        self._followed: str | None = None
        self._recorded: set[str] = set()
        self._steps: dict[int, np.ndarray] = {}  # By position: a preempted request may repeat one.
        rows.keep_selections()

    def collect(self, decodes: Mapping[str, Member]) -> None:
        """Takes a step's decodes in their order, after its forward pass and before `end`."""
        layout = self._rows.geometry.layout
        if self._left and self._followed is None:  # One that still reads all its rows would show no choice.
            choosing = (name for name, own in decodes.items() if own.end // layout.ratio > layout.top_k)
            self._followed = next((name for name in choosing if name not in self._recorded), None)
        if self._followed is not None and self._followed in decodes:
            position, selected = self._rows.selected([*decodes].index(self._followed))
            self._steps[position] = selected.cpu().numpy()
            if len(self._steps) == self._most_steps:
                self.save()

    def finished(self, requests: Collection[str]) -> None:
        if self._followed in requests:
            self.save()

    def save(self) -> None:
        """Ends the recording that is under way, if any."""
        if self._followed is None:
            return
        steps, self._steps = dict(sorted(self._steps.items())), {}
        self._recorded.add(self._followed)
        self._followed, self._left = None, self._left - 1
        rows = (np.array([*steps]) + 1) // self._rows.geometry.layout.ratio
        path = next(path for path in self._paths if not path.exists())
        try:
            save_trace(Trace(np.stack([*steps.values()]), rows, ranked=False), path)
            self._log.info("hisparse: recorded %d steps in %s", len(rows), path)
        except TraceError as error:
            self._log.warning("hisparse: a trace could not be saved: %s", error)
