"""All that an engine has counted, at one moment."""

from msgspec import Struct

from hisparse.histogram import Histogram
from hisparse.offload.stats import CheckCounts, LinkStats, PoolUsage, ReadCounts
from hisparse.transport.stats import TransferStats


class Metrics(Struct, frozen=True, kw_only=True):
    """Counts are since the engine was made. docs/metrics.md defines each one."""

    version: int = 1
    role: str
    device: str
    offload: str

    running: int
    waiting: int
    importing: int
    blocked_by: str | None  # The pool for which the first waiting request waits.
    preemptions: int

    generated_tokens: int
    prefill_tokens: int
    prefix_query_tokens: int
    prefix_hit_tokens: int
    import_hit_tokens: int = 0
    remembered_conversations: int = 0
    remembered_bytes: int = 0
    resumes: int = 0
    resume_seconds: float = 0
    steps: dict[str, int]  # By kind: "decode", or "prefill" if the batch has part of a prompt.
    step_seconds: dict[str, float]
    time_to_first_token: Histogram
    time_per_token: Histogram

    pools: dict[str, PoolUsage]
    reclaimable_bytes: dict[str, int]  # Of each pool's used bytes, those that admission may take.
    spilled_pages: int
    promoted_pages: int
    reads: dict[int, ReadCounts]  # By the layer that selects. Empty if nothing can be offloaded.
    link: LinkStats
    checks: CheckCounts = CheckCounts()

    exports: TransferStats
    imports: TransferStats
    nixl_spill_bytes: int
