"""The settings and the result of the decode benchmark."""

from typing import Literal

from msgspec import Struct

from hisparse.layout.builder import KeyFormat
from hisparse.offload.settings import Offload, Policy
from hisparse.results.floor import Ceilings, Part
from hisparse.results.timing import Timing
from hisparse.units import GIB

Selections = Literal["traces", "15% misses", "no reuse"]
FP4_VERSION = 2  # Of a result with FP4 keys, which a reader of version 1 would take for FP8.


class DecodeSettings(Struct, frozen=True, kw_only=True):
    """Every context is run at its largest batches. All else is measured at `main_context`."""

    model: str = "deepseek-v4-flash"
    experts: int = 32
    contexts: tuple[int, ...] = (1 << 15, 1 << 17, 1 << 19)
    gpu_bytes: int = 24 * GIB
    host_bytes: int | None = None  # Default: most of what is available.
    whole_card: bool = False  # On a GPU, fit both sizes to the free memory. A result has those that it used.
    traces: tuple[str, ...] = ("sample",)
    samples: int = 21
    policy: Policy = "decayed"
    key_format: KeyFormat = "fp8"
    first_token: bool = True
    device: str | None = None

    @property
    def main_context(self) -> int:
        return self.contexts[len(self.contexts) // 2]


class DecodePoint(Struct, frozen=True, kw_only=True):
    context: int
    offload: Offload
    batch: int
    selections: Selections
    hot_rows: int
    fetching: bool  # False leaves the fetch out, so the step reads wrong rows.
    miss_rate: float
    step: Timing  # The time per token of each request.
    tokens_per_second: float


class EqualTime(Struct, frozen=True, kw_only=True):
    """The largest offloaded batch whose step is no longer than that of the largest resident one."""

    batch: int
    tokens_per_second: float
    speedup: float


class Comparison(Struct, frozen=True, kw_only=True):
    """Each side at the largest batch that fits, on the traces."""

    context: int
    resident: DecodePoint
    offloaded: DecodePoint
    limited_by: str  # The pool that sets the offloaded batch.
    speedup: float
    share_of_no_fetch: float
    equal_time: EqualTime | None = None  # None if every offloaded step is longer.


class DecodeResult(Struct, frozen=True, kw_only=True):
    version: int = 1
    device: str
    settings: DecodeSettings
    comparisons: list[Comparison]
    points: list[DecodePoint]
    lru: DecodePoint | None = None  # The main context's largest offloaded batch under that policy.
    auto_over_never: dict[int, float]  # Of the time per step, by batch, while everything is resident.
    ceilings: Ceilings
    resident_step: list[Part]
    first_token_seconds: dict[Offload, float]
    scheduler_requests: int
    scheduler_step: Timing
    pinned_bytes: int
    pinning_seconds: float
