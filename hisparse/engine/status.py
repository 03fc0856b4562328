"""What an engine reports about itself."""

from msgspec import Struct

from hisparse.metrics.snapshot import Metrics
from hisparse.offload.stats import PoolUsage
from hisparse.transport.stats import TransferStats


class EngineStatus(Struct, frozen=True, kw_only=True):
    version: int = 1
    role: str
    running: int
    waiting: int
    importing: int
    computed_tokens: int
    pools: dict[str, PoolUsage]
    prefix_bytes: int  # Of the host pool's used bytes, those that only unused prefixes hold.
    nixl_spill_bytes: int
    exports: TransferStats
    imports: TransferStats

    @classmethod
    def of(cls, metrics: Metrics, computed_tokens: int) -> "EngineStatus":
        return cls(
            role=metrics.role,
            running=metrics.running,
            waiting=metrics.waiting,
            importing=metrics.importing,
            computed_tokens=computed_tokens,
            pools=metrics.pools,
            prefix_bytes=metrics.reclaimable_bytes["host"],
            nixl_spill_bytes=metrics.nixl_spill_bytes,
            exports=metrics.exports,
            imports=metrics.imports,
        )
