"""What a user chooses about a cache."""

from numbers import Real
from typing import Literal, get_args

from msgspec import Struct

from hisparse.errors import ConfigError, check_range

Offload = Literal["auto", "always", "never"]
Policy = Literal["decayed", "lru"]
SpillTransport = Literal["local", "nixl"]

MAX_QUERIES = 8
MAX_HOT_ROWS = 18432  # One program resolves a whole hot buffer. This is the default for 8 queries of 2,048.
MAX_TOKENS = 1 << 24
MAX_REQUESTS = 1 << 20


class CacheSettings(Struct, frozen=True, kw_only=True):
    """Sizes and modes of a `KVManager`.

    max_requests: requests admitted at once.
    max_tokens: the longest request, prompt and reply together.
    offload: "auto" keeps pages on the GPU while there is room, "always" keeps none, "never" all.
    gpu_bytes, host_bytes: the size of its pools there. The default is the least that holds
        `max_requests` requests of `max_tokens`.
    hot_rows: rows in a request's hot buffer, for each layer. Default: (`max_queries` + 1) x top-k.
    max_queries: the most tokens of one request in a decode batch; above 1 for speculative decoding.
    policy: evict the hot row with the lowest "decayed" count of selections, or by "lru".
    staging_rows: size of the one buffer through which other batches read spilled rows.
    promote_pages: about how many spilled pages a step may bring back under "auto". With 0, spare
        memory does not enlarge hot buffers either.
    spill_transport: under "local" every row is written through to the host as it is appended. Under
        "nixl" resident pages are not, and NIXL moves them when they are spilled or saved.
    verify_rows: the fraction of a decode step's selected rows that are compared with their host copies.
    """

    max_requests: int
    max_tokens: int
    offload: Offload = "auto"
    gpu_bytes: int | None = None
    host_bytes: int | None = None
    hot_rows: int | None = None
    max_queries: int = 1
    policy: Policy = "decayed"
    staging_rows: int | None = None
    promote_pages: int = 32
    spill_transport: SpillTransport = "local"
    verify_rows: float = 0

    def __post_init__(self) -> None:
        for name, kind in (("offload", Offload), ("policy", Policy), ("spill_transport", SpillTransport)):
            if getattr(self, name) not in get_args(kind):
                raise ConfigError(
                    f"{name} must be one of {', '.join(get_args(kind))}, not {getattr(self, name)!r}"
                )
        if not (isinstance(self.verify_rows, Real) and 0 <= self.verify_rows <= 1):
            raise ConfigError(f"verify_rows must be a fraction from 0 to 1, not {self.verify_rows!r}")
        for name, low, high, optional in (
            ("max_requests", 1, MAX_REQUESTS, False),
            ("max_tokens", 1, MAX_TOKENS, False),
            ("max_queries", 1, MAX_QUERIES, False),
            ("promote_pages", 0, 1 << 20, False),
            ("gpu_bytes", 0, 1 << 50, True),
            ("host_bytes", 0, 1 << 50, True),
            ("hot_rows", 1, MAX_HOT_ROWS, True),
            ("staging_rows", 1, 1 << 22, True),
        ):
            if not (optional and getattr(self, name) is None):
                check_range(name, getattr(self, name), low, high)
