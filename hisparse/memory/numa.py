"""On which NUMA nodes a host pool lies."""

import ctypes
import platform
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MBIND = {"x86_64": 237, "aarch64": 235}  # glibc has no wrapper, and libnuma may not be installed.
_MPOL_PREFERRED, _MPOL_INTERLEAVE = 1, 3
_MASK_BITS = 1024  # The most nodes that Linux has.


class Placement(NamedTuple):
    """Pages take turns among the `nodes`, or prefer the only one. A full node overflows to the others."""

    nodes: tuple[int, ...] = ()  # With none, the process's own policy holds.
    interleaved: bool = False

    def apply(self, memory: Tensor) -> bool:
        """Governs pages that are not touched yet. False if Linux refuses, as it does in many containers."""
        if not self.nodes:
            return True
        if (number := _MBIND.get(platform.machine())) is None:
            return False
        mask = sum(1 << node for node in self.nodes).to_bytes(_MASK_BITS // 8, "little")
        mode = _MPOL_INTERLEAVE if self.interleaved else _MPOL_PREFERRED
        call = ctypes.CDLL(None).syscall
        call.argtypes = [*[ctypes.c_ulong] * 4, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]
        return call(number, memory.data_ptr(), len(memory), mode, mask, _MASK_BITS + 1, 0) == 0


def private_placement(device: torch.device, root: Path = Path("/")) -> Placement:
    """The GPU's node, unless the cpuset forbids it or the process has a policy, such as numactl's."""
    if device.type != "cuda" or _first_line(root / "proc/self/numa_maps").split()[1:2] != ["default"]:
        return Placement()
    gpu: Any = torch.cuda.get_device_properties(device)  # Torch's stubs lack the PCI fields.
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    node = _first_line(root / "sys/bus/pci/devices" / address / "numa_node")  # -1 if it is not known.
    return Placement((int(node),)) if node.isdecimal() and int(node) in _allowed(root) else Placement()


def shared_placement(root: Path = Path("/")) -> Placement:
    """Every GPU reads a shared pool. A node without CPUs is slow memory, or a GPU's own."""
    with_cpus = _numbers(_first_line(root / "sys/devices/system/node/has_cpu"))
    return Placement(tuple(sorted(_allowed(root) & with_cpus)), interleaved=True)


def _allowed(root: Path) -> set[int]:
    """The cpuset's nodes."""
    try:
        status = (root / "proc/self/status").read_text(errors="replace")
    except OSError:
        return set()
    return _numbers(status.partition("Mems_allowed_list:")[2].partition("\n")[0].strip())


def _numbers(listing: str) -> set[int]:
    """Those of a list such as 0-1,4."""
    ranges = (part.split("-") for part in listing.split(",") if part)
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _first_line(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.readline().strip()
    except OSError:
        return ""
