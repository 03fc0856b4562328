"""The result of `hisparse bench vllm`."""

from msgspec import Struct

from hisparse.results.timing import Timing
from hisparse.units import format_bytes

MOST_STEPS = 400  # Of one point, with admission and repeats. A trace must have so many.
RATIO = 4  # Tokens for each of V4's rows that can be selected.
ACCEPTANCE = 0.7  # The chance that a draft is right, if those before it are.
_ADMISSION_STEPS = 40


class VllmSettings(Struct, frozen=True, kw_only=True):
    model: str | None = None  # A preset is one data-parallel rank with dummy weights, and None is V4-Flash.
    layers: int | None = None  # The first so many, of a preset of V3.2's family.
    contexts: tuple[int, ...] = (32 << 10, 128 << 10, 512 << 10)
    batches: tuple[int, ...] = (1, 16, 48)  # At the main context.
    traces: tuple[str, ...] = ("code", "legal", "manual")
    gpu_bytes: int | None = None  # Of the card, weights included. None is all of it.
    host_bytes: int | None = None
    first_token: bool = True
    warm_steps: int = 64
    timed_steps: int = 32
    speculative_tokens: int = 0  # By MTP.
    acceptance: float = ACCEPTANCE
    flags: tuple[str, ...] = ()  # The user's, for both sides.

    @property
    def tries(self) -> int:
        """How often a point can be timed before the traces end. Every query takes a step of them."""
        steps = (MOST_STEPS - self.warm_steps) // (1 + self.speculative_tokens) - _ADMISSION_STEPS
        return steps // (self.timed_steps + 2)

    @property
    def main_context(self) -> int:
        return self.contexts[len(self.contexts) // 2]


class Point(Struct, frozen=True):
    context: int
    asked: int | None  # The batch, or None for the most that run at once.
    spilled: bool  # No page was left on the GPU, though there was room.
    batch: int
    limited_by: str  # "gpu", "host" or "requests"
    step: Timing
    tokens_per_second: float
    miss_rate: float
    checked_rows: int


class Side(Struct, frozen=True):
    device: str
    card_bytes: int
    weights_bytes: int
    pool_bytes: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    points: list[Point]
    first_token_seconds: dict[str, float]  # "roomy", and with the connector also "spilled".


class VllmResult(Struct, frozen=True, kw_only=True):
    version: int = 1
    vllm_version: str
    settings: VllmSettings
    flags: list[str]  # All that both sides got beside `vllm serve`'s defaults.
    environment: dict[str, str]  # vLLM's variables that were set.
    stock: Side
    offloaded: Side
    builtin: Side | None = None  # vLLM's own HiSparse, which takes no V4. It counts no misses here.
    builtin_failure: str | None = None

    @property
    def title(self) -> str:
        held = f", held to {format_bytes(self.settings.gpu_bytes)}" if self.settings.gpu_bytes else ""
        return f"Decode in vLLM {self.vllm_version} on {self.stock.device}{held}"

    def pairs(self, other: Side | None = None) -> list[tuple[Point, Point]]:
        """Each point with the connector, after stock's or the `other` for its context and asked batch."""
        theirs = {(point.context, point.asked): point for point in (other or self.stock).points}
        return [(theirs[point.context, point.asked], point) for point in self.offloaded.points]
