"""Where single requests have spent their time. Nothing here holds a prompt's or a reply's text."""

import time
from typing import Annotated, Literal, NamedTuple, get_args

from msgspec import Meta, Struct

Phase = Literal["queue", "import", "prefill", "decode", "preempted", "resume"]
PHASES: tuple[Phase, ...] = get_args(Phase)
MAX_LISTED = 256  # Of the unfinished requests, and of the finished ones.


class RequestReport(Struct, frozen=True, kw_only=True):
    """One choice of a request. docs/server.md defines the fields."""

    id: str
    choice: int
    arrived: float  # Since 1970.
    state: str  # A phase, or why it ended.
    seconds: dict[Phase, float]
    prompt_tokens: int
    cached_tokens: int = 0
    generated_tokens: int = 0
    fetched_rows: int = 0
    preemptions: int = 0
    transfer_error: str | None = None


class RequestList(Struct, frozen=True, kw_only=True):
    """The oldest unfinished requests, and then the latest finished ones, the last first."""

    version: Literal[1] = 1
    unfinished: int
    requests: Annotated[list[RequestReport], Meta(max_length=2 * MAX_LISTED)]


class _Stretch(NamedTuple):
    phase: Phase
    since: float
    earlier: dict[Phase, float]


class Timing:
    """Gives each moment since a request's arrival to one phase. One thread writes, and any may read."""

    def __init__(self, arrived: float | None = None) -> None:
        self.arrived = time.perf_counter() if arrived is None else arrived
        self._now = _Stretch("queue", self.arrived, dict.fromkeys(PHASES, 0.0))  # Replaced, never changed.
        self._ended: float | None = None
        self._reached = 0  # The most tokens that it had computed when it left the GPU.

    @property
    def phase(self) -> Phase:
        return self._now.phase

    def seconds(self) -> dict[Phase, float]:
        stretch = self._now
        return self._until(stretch, self._ended or time.perf_counter())

    def importing(self) -> None:
        self._enter("import")

    def waiting(self, computed: int) -> None:
        if self.phase in ("queue", "import"):
            return self._enter("queue")
        self._reached = max(self._reached, computed)
        self._enter("preempted")

    def admitted(self, prefilled: bool) -> None:
        self._enter("resume" if self.phase == "preempted" else "decode" if prefilled else "prefill")

    def stepped(self, computed: int, decodes: bool) -> None:
        """A resumed request is itself again once it has passed the place at which it was stopped."""
        if computed > self._reached:
            self._enter("decode" if decodes else "prefill")

    def end(self) -> None:
        self._ended = time.perf_counter()

    def _enter(self, phase: Phase) -> None:
        if phase != self._now.phase and not self._ended:
            now = time.perf_counter()
            self._now = _Stretch(phase, now, self._until(self._now, now))

    @staticmethod
    def _until(stretch: _Stretch, end: float) -> dict[Phase, float]:
        return stretch.earlier | {stretch.phase: stretch.earlier[stretch.phase] + end - stretch.since}
