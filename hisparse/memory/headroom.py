"""How much host memory this process may still take."""

import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _Version(NamedTuple):
    """Where one version of cgroups keeps a group's figures."""

    controller: str  # As /proc/self/cgroup names it.
    mount: str
    limits: tuple[str, ...]
    used: str
    page_cache: tuple[str, ...]  # Of memory.stat. Shared memory is not in these, and cannot be reclaimed.


_VERSIONS = (
    # Above memory.high, a group that cannot give its pages back is slowed to a crawl.
    _Version(
        "",
        "/sys/fs/cgroup",
        ("memory.max", "memory.high"),
        "memory.current",
        ("inactive_file", "active_file"),
    ),
    _Version(
        "memory",
        "/sys/fs/cgroup/memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


def available_host_bytes(root: Path = Path("/")) -> int:
    """What the system can give without swapping, within ulimit and every enclosing cgroup's limit."""
    rooms = [_counters(root / "proc/meminfo")["MemAvailable:"] * 1024]
    for version in _VERSIONS:
        for group in _groups(root, version):
            rooms += _rooms(group, version)
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - process_bytes(used, root=root))
    return max(min(rooms), 0)


def process_bytes(field: str, process: int | str = "self", root: Path = Path("/")) -> int:
    """A size from the process's status, such as VmRSS. It is 0 for one that has ended."""
    return _counters(root / f"proc/{process}/status").get(f"{field}:", 0) * 1024


def _groups(root: Path, version: _Version) -> Iterator[Path]:
    """The folders of this process's group and of those above it, as far up as is mounted."""
    own = top = Path("/")
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if version.controller in controllers.split(","):
            own = Path(path)
    for words in map(str.split, _lines(root / "proc/self/mountinfo")):
        if words[4] == version.mount:  # A container may have only its own group there.
            top = Path(words[3])
    below = own.relative_to(top) if own.is_relative_to(top) else Path()
    return (root / version.mount.lstrip("/") / group for group in (below, *below.parents))


def _rooms(group: Path, version: _Version) -> list[int]:
    """What each limit of a group leaves. One that is "max" is no limit."""
    if not (used := _numbers(group / version.used)):
        return []
    stat = _counters(group / "memory.stat")
    limits = [limit for name in version.limits for limit in _numbers(group / name)]
    if "hierarchical_memory_limit" in stat:  # Version 1 also shows the limits of groups that are not mounted.
        limits.append(stat["hierarchical_memory_limit"])
    held = max(used[0] - sum(stat.get(name, 0) for name in version.page_cache), 0)
    return [limit - held for limit in limits]


def _numbers(path: Path) -> list[int]:
    return [int(line) for line in _lines(path) if line.isdecimal()]


def _counters(path: Path) -> dict[str, int]:
    rows = map(str.split, _lines(path))
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
