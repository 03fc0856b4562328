"""What an engine reports about itself."""

from msgspec import Struct

from hisparse.cache.stats import PoolUsage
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
