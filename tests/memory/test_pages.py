"""Which pages a host pool gets, and on which nodes. What Linux lists in /proc is the oracle."""

import os
import re
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hisparse import CapacityError
from hisparse.memory import mapping
from hisparse.memory.numa import Placement, private_placement, shared_placement
from hisparse.memory.pinned import HostMemory, place_pages
from hisparse.units import MIB
from tests.memory.support import needs_huge_pages

CPU = torch.device("cpu")
SIZE = 16 * MIB + 5000


@pytest.fixture
def file():
    with open(os.memfd_create("pool-under-test"), "r+b") as opened:
        opened.truncate(SIZE)
        yield opened.fileno()


def listed(name, memory):
    return Path("/proc/self", name).read_text().split(f"\n{memory.data_ptr():x}")[1]


def filled(device, file):
    pool = HostMemory(SIZE, device, file=file)
    if device.type == "cpu":  # There, pages otherwise come as they are used.
        place_pages(pool.tensor, device, file)
    return closing(pool)


@needs_huge_pages
def test_every_rank_maps_a_shared_pool_by_huge_pages_and_keeps_its_bytes(device, file):
    os.pwrite(file, b"\7", 0)
    with filled(device, file) as first:
        first.write(SIZE - 3, torch.full((3,), 9, dtype=torch.uint8, device=device))
        with filled(device, file) as second:
            for pool in (first, second):
                assert re.search(r"ShmemPmdMapped: +(\d+)", listed("smaps", pool.tensor))[1] == "16384"
            landed = second.tensor.to(device)
            assert landed[[0, -1]].tolist() == [7, 9] and landed.count_nonzero() == 4


def test_a_shared_pool_is_unmapped_with_its_last_view(file):
    view = HostMemory(SIZE, CPU, file=file).tensor[-1:]
    view.fill_(5)
    assert os.pread(file, 1, SIZE - 1) == b"\5" and "pool-under-test" in Path("/proc/self/maps").read_text()
    del view
    assert "pool-under-test" not in Path("/proc/self/maps").read_text()


def test_a_file_that_is_too_short_or_read_only_is_refused(file):
    with pytest.raises(CapacityError, match=f"its file has only {SIZE:,} bytes"):
        HostMemory(SIZE + 1, CPU, file=file)
    with open(f"/proc/self/fd/{file}", "rb") as other, pytest.raises(CapacityError, match="Permission"):
        HostMemory(SIZE, CPU, file=other.fileno())


@pytest.mark.parametrize("nodes", [2, 3, 4, 8])
def test_the_small_pages_that_place_the_huge_ones_take_turns_among_the_nodes(file, monkeypatch, nodes):
    memory, calls = mapping.map_bytes(SIZE, file), []
    monkeypatch.setattr(mapping, "_advise", lambda *call: calls.append(call))
    mapping.populate_shared(memory, file, nodes)
    pages = [(address - memory.data_ptr()) // 4096 for address, size, _ in calls if size == 4096]
    assert [(page // 512, page % nodes) for page in pages] == [(huge, huge % nodes) for huge in range(8)]


def test_linux_takes_the_placements(device, file):
    private, nodes = mapping.map_bytes(SIZE), shared_placement().nodes
    if not nodes or not Placement(nodes[:1]).apply(private):
        pytest.skip("needs mbind")
    assert listed("numa_maps", private).split()[0] == f"prefer:{nodes[0]}"
    with filled(device, file) as pool:
        assert listed("numa_maps", pool.tensor).split()[0].startswith(f"interleave:{nodes[0]}")


@pytest.mark.parametrize(
    ("gpu_node", "cpuset", "policy", "private", "shared"),
    [
        ("1", "0-3,8", "default", (1,), (0, 1, 3)),
        ("1", "0,2", "default", (), (0,)),
        ("-1", "0-1", "default", (), (0, 1)),
        ("1", "0-1", "bind:0", (), (0, 1)),
    ],
)
def test_nodes_are_chosen_within_the_cpuset(tmp_path, monkeypatch, gpu_node, cpuset, policy, private, shared):
    gpu = SimpleNamespace(pci_domain_id=0, pci_bus_id=0xCB, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    for path, text in {
        "sys/bus/pci/devices/0000:cb:00.0/numa_node": gpu_node,
        "sys/devices/system/node/has_cpu": "0-1,3",
        "proc/self/status": f"Name:\tpython\nMems_allowed:\tff\nMems_allowed_list:\t{cpuset}\nThreads:\t1",
        "proc/self/numa_maps": f"55d0 {policy} file=/usr/bin/python mapped=2 N0=2",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert private_placement(torch.device("cuda", 0), tmp_path) == (private, False)
    assert shared_placement(tmp_path) == (shared, True)
