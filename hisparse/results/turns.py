"""The result of `hisparse bench vllm --workload`."""

from msgspec import Struct

from hisparse.results.timing import Timing


class TurnSettings(Struct, frozen=True, kw_only=True):
    """The budgets are those of the whole model."""

    workload: str | None = None  # None is generated traffic.
    seed: int | None = None
    model: str | None = None  # None is the last `layers` of one rank of V4-Flash, with dummy weights.
    layers: int | None = None
    pool_bytes: int | None = None  # None is what vLLM finds free.
    host_bytes: int | None = None
    seconds: float = 120
    stock_offload: bool = True
    traces: tuple[str, ...] = ("code", "legal", "manual")
    flags: tuple[str, ...] = ()  # The user's, for all sides.


class Served(Struct, frozen=True, kw_only=True):
    """Of the turns that ended in time. The shares are of their prompts' tokens."""

    turns: int
    seconds: float
    turns_per_second: float
    first_token: Timing  # From when a turn was due.
    per_token: Timing | None  # None if no reply had a second token.
    prompt_tokens: int
    reused: float
    reused_from_host: float  # A part of `reused`.
    ideal_reuse: float  # By a cache that forgot nothing.
    longest_step_seconds: float  # It shows a kernel that was compiled on the clock.


class TurnSide(Struct, frozen=True, kw_only=True):
    device: str
    card_bytes: int
    weights_bytes: int
    pool_bytes: int
    served: Served
    preemptions: int
    miss_rate: float


class TurnResult(Struct, frozen=True, kw_only=True):
    version: int = 1
    vllm_version: str
    settings: TurnSettings
    scale: float  # Of both budgets and of the workload's times.
    turns: int
    flags: list[str]  # All that every side got beside `vllm serve`'s defaults.
    environment: dict[str, str]
    stock: TurnSide
    stock_offload: TurnSide | None
    stock_offload_failure: str | None
    offloaded: TurnSide
