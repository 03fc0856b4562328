"""What a cache reports about itself."""

from msgspec import Struct


class PoolUsage(Struct, frozen=True):
    """`reserved` is what admission has promised. On the GPU, `used` adds the pages that could be spilled."""

    capacity: int
    reserved: int
    used: int


class ReadCounts(Struct, frozen=True):
    """Rows selected in decode steps: found in a resident page, found in the hot buffer, or fetched."""

    resident: int = 0
    hits: int = 0
    misses: int = 0

    @property
    def selected(self) -> int:
        return self.resident + self.hits + self.misses

    @property
    def miss_rate(self) -> float:
        return self.misses / max(self.selected, 1)

    def __add__(self, other: "ReadCounts") -> "ReadCounts":
        return ReadCounts(self.resident + other.resident, self.hits + other.hits, self.misses + other.misses)

    def __sub__(self, other: "ReadCounts") -> "ReadCounts":
        return ReadCounts(self.resident - other.resident, self.hits - other.hits, self.misses - other.misses)


class CheckCounts(Struct, frozen=True):
    """Rows that `verify_rows` has compared with their host copies, and those of them that differed."""

    checked: int = 0
    wrong: int = 0


class LinkStats(Struct, frozen=True):
    """What has crossed between the host pool and the device, by path, and how long decode waited for it."""

    host_to_device_bytes: dict[str, int]
    device_to_host_bytes: dict[str, int]
    fetch_wait_seconds: float


class CacheStats(Struct, frozen=True):
    """Counts since the cache was made. The "gpu" and "host" pools are in bytes, "requests" in requests."""

    pools: dict[str, PoolUsage]
    reads: dict[int, ReadCounts]  # By the layer that selects. Empty when offload is "never".
    spilled_pages: int
    promoted_pages: int
    link: LinkStats
    checks: CheckCounts = CheckCounts()

    @property
    def total_reads(self) -> ReadCounts:
        return sum(self.reads.values(), ReadCounts())
