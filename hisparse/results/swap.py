"""The result of the swap benchmark."""

from msgspec import Struct

from hisparse.results.timing import Timing


class SwapPoint(Struct, frozen=True, kw_only=True):
    """Times are for one selection group."""

    model: str
    top_k: int
    group_layers: int
    pool_bytes: int
    batch: int
    miss_rate: float  # As our cache counted it.
    ours: Timing
    torch_gather: Timing
    sglang: Timing | None
    gb_per_second: float  # Fetched bytes over our whole time, resolve included.


class SwapResult(Struct, frozen=True, kw_only=True):
    version: int = 1
    device: str
    policy: str
    bulk_gb_per_second: float
    speedup_over_sglang: float | None  # The geometric mean.
    points: list[SwapPoint]
