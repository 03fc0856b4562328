"""One forward pass, as the layers see it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from hisparse.cache.guard import Guard
from hisparse.errors import RequestError
from hisparse.kernels.rows.batch import Segments, Tokens
from hisparse.layout.layout import Layout
from hisparse.offload.batch import Batch, new_row_fields
from hisparse.offload.geometry import Geometry
from hisparse.offload.lane import Lane
from hisparse.units import ceil_div

FIELD_WORDS = 4  # Each field of a step starts on a 16-byte boundary, so kernels compile only once.


class StepShape(NamedTuple):
    """Decode steps of one shape use the same buffers, so one CUDA graph serves them all."""

    requests: int
    tokens: int
    queries: int  # The most tokens of any request.


class WindowScratch(NamedTuple):
    """A chunk can be longer than the window's ring, so it attends over a scratch copy."""

    rows: int
    restore: tuple[Tensor, Tensor]  # Slots in the ring, and in the scratch.
    save: tuple[Tensor, Tensor]  # Slots in the scratch, and in the ring.


@dataclass(eq=False)
class Step(Batch):
    """Returned by `KVManager.begin_step`, and valid until the manager's next call that changes anything.

    Its tokens are those of its requests, in the order given, followed by any padding.
    """

    shape: StepShape
    is_decode: bool
    history_rows: int  # No token sees more offloadable rows. It is the same for all decode steps.
    block_slots: dict[int, Tensor]  # By ratio: where each token's row goes in the blocks, or -1.
    window_slots: Tensor
    window_base: Tensor
    window_scratch: WindowScratch | None
    owner: object | None
    guard: Guard
    selections: dict[int, Tensor] = field(default_factory=dict)  # The latest entries of each group.
    in_background: dict[int, bool] = field(default_factory=dict)  # Whether they are made in the fetch lanes.
    side_lane: Lane = field(default_factory=Lane)  # For a model's independent branches.
    other_lane: Lane = field(default_factory=Lane)
    fetch_lanes: tuple[Lane, ...] = ()  # One for each micro-batch of a selection made in the background.

    @property
    def positions(self) -> Tensor:
        """int32 [tokens], -1 for padding."""
        return self.tokens.position

    def end(self) -> None:
        """Pages may move after this, so whatever is still in a lane goes first."""
        self.owner = None
        self.side_lane.join()
        self.other_lane.join()
        self.await_fetches()

    def await_fetches(self) -> None:
        for lane in self.fetch_lanes:
            lane.join()

    def check(self, owner: object) -> None:
        if self.owner is not owner or self.guard.failure:
            raise RequestError(
                self.guard.failure
                or "this step is over, or is another cache's: call begin_step after any other change"
            )


def block_ratios(layout: Layout) -> list[int]:
    return sorted({layer.ratio for layer in layout.layers if layer.ratio})


def step_words(geometry: Geometry) -> int:
    """int32 words of the fixed decode buffer for each request, alignment included."""
    layout = geometry.layout
    # Per token: `Tokens`, two window fields, the block slots, and the new row with its slots.
    token_fields = len(Tokens._fields) + 2 + len(block_ratios(layout)) + new_row_fields(layout)
    token_vectors = token_fields * ceil_div(geometry.settings.max_queries, FIELD_WORDS)
    return FIELD_WORDS * (len(Segments._fields) + token_vectors)
