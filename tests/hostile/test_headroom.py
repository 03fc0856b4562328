"""The memory that a host pool may take, in mock trees of /proc and /sys."""

import mmap
from resource import RLIM_INFINITY, RLIMIT_AS, RLIMIT_DATA

import pytest
import torch

from hisparse import CapacityError
from hisparse.memory import device
from hisparse.memory import pinned as memory
from hisparse.memory.headroom import available_host_bytes

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
UNLIMITED = 9223372036854771712


def v2(group, limit="max", used=0, stat="", high="max"):
    files = {"max": limit, "high": high, "current": used, "stat": stat}
    return {f"{V2}/{group}/memory.{name}": value for name, value in files.items() if value is not None}


def v1(group, limit=UNLIMITED, used=0, stat=""):
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"{V1}/{group}/memory.{name}": value for name, value in files.items()}


def member(groups, mounted="/", at=V2):
    mounts = f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:9 {mounted} /{at} rw shared:4 - cgroup cgroup rw"
    return {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}


CACHED = "anon 100\nfile 700\nshmem 200\ninactive_file 300\nactive_file 200"
CACHED_V1 = "cache 700\ninactive_file 1\ntotal_shmem 200\ntotal_inactive_file 300\ntotal_active_file 200"
TREES = {
    "no cgroups": ({}, 10240),
    "the machine is tighter": (member("0::/a") | v2("a", 99999, 5), 10240),
    "a job's own limit": (member("0::/a/b") | v2("a") | v2("a/b", 900, 100) | v2("a/c", 5), 800),
    "a parent that siblings fill": (member("0::/a/b") | v2("a", 2000, 1700) | v2("a/b", 900, 100), 300),
    "a group without the controller": (member("0::/a/b:c") | v2("a", 900, 100), 800),
    "a group inside a container": (member("0::/job") | v2("", 700, 300) | v2("job", 900, 100), 400),
    "a throttling limit": (member("0::/") | v2("", 900, 100, high=500), 400),
    "page cache but not shared memory": (member("0::/") | v2("", 900, 800, CACHED), 600),
    "no statistics": (member("0::/") | v2("", 900, 100, None), 800),
    "over the limit": (member("0::/") | v2("", 900, 950), 0),
    "v1 nested": (
        member("5:cpu:/x\n4:memory:/a/b\n0::/") | v1("") | v1("a", 900, 200) | v1("a/b") | v1("x", 5),
        700,
    ),
    "v1 page cache": (member("4:cpu,memory:/a") | v1("a", 900, 800, CACHED_V1), 600),
    "v1 container": (member("4:memory:/docker/id", "/docker/id", V1) | v1("", 900, 100), 800),
    "v1 inside a container": (
        member("4:memory:/docker/id/job", "/docker/id", V1) | v1("", 900, 100) | v1("job", 500, 50),
        450,
    ),
    "v1 unseen parent": (member("4:memory:/") | v1("", used=100, stat="hierarchical_memory_limit 600"), 500),
}


def write_tree(root, files):
    for path, text in (files | {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:  10 kB"}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize("name", TREES)
def test_the_tightest_limit_counts(tmp_path, name):
    files, expected = TREES[name]
    assert available_host_bytes(write_tree(tmp_path, files)) == expected


@pytest.mark.parametrize(
    ("soft_limits", "expected"),
    [
        ({RLIMIT_DATA: 3000}, 3000 - 2048),
        ({RLIMIT_DATA: 2000}, 0),
        ({RLIMIT_DATA: 99999}, 10240),
        ({RLIMIT_DATA: 9000, RLIMIT_AS: 9000}, 9000 - 5120),
    ],
)
def test_a_ulimit_counts_less_what_the_process_has_of_its_kind(tmp_path, monkeypatch, soft_limits, expected):
    monkeypatch.setattr(
        "resource.getrlimit", lambda kind: (soft_limits.get(kind, RLIM_INFINITY), RLIM_INFINITY)
    )
    status = {"proc/self/status": "Name:\tpython\nVmSize:\t5 kB\nVmRSS:\t1 kB\nVmData:\t2 kB"}
    assert available_host_bytes(write_tree(tmp_path, status)) == expected


def test_a_pool_is_refused_before_it_is_mapped_or_pinned(monkeypatch):
    monkeypatch.setattr(device, "available_host_bytes", lambda: 4096)
    assert len(memory.HostMemory(4096, torch.device("cpu")).tensor) == 4096
    monkeypatch.setattr(mmap, "mmap", lambda *_: pytest.fail("memory was mapped"))
    with pytest.raises(CapacityError, match=r"needs 8\.0 KiB, but 4\.0 KiB of host memory") as refusal:
        memory.HostMemory(8192, torch.device("cuda", 0))
    assert (refusal.value.pool, refusal.value.permanent) == ("host", True)


def test_a_pool_that_the_kernel_will_not_map_is_refused(monkeypatch):
    monkeypatch.setattr(device, "available_host_bytes", lambda: 1 << 62)
    with pytest.raises(CapacityError, match="could not be mapped"):
        memory.HostMemory(1 << 60, torch.device("cpu"))
