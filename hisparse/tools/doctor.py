"""Tries what hisparse needs of a machine, and says what to change."""

import os
import resource
import shutil
import statistics
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Literal

import torch
import triton
from msgspec import Struct

from hisparse.bench.timing import timer
from hisparse.errors import ConfigError, first_line
from hisparse.kernels.backend import TRITON
from hisparse.kernels.rows.store import RowStore
from hisparse.memory.device import available_bytes, choose_device
from hisparse.memory.headroom import available_host_bytes
from hisparse.memory.mapping import HUGE_PAGE_BYTES, huge_bytes, map_bytes
from hisparse.memory.numa import private_placement, shared_placement
from hisparse.memory.pinned import HostMemory, place_pages
from hisparse.tools.ucx import ucx_transports
from hisparse.transport.extents import Extents
from hisparse.transport.mover import NixlMover
from hisparse.units import MIB, format_bytes

Status = Literal["ok", "warning", "failed", "skipped"]
_TRIAL_BYTES = 256 * MIB
_PAGES_TRIAL_BYTES = max(16 * MIB, HUGE_PAGE_BYTES)
_ENOUGH_HUGE = 0.75
_SLOW_LINK_GB_PER_SECOND = 35  # Between what 16 lanes of PCIe 4 and of PCIe 5 reach.


class Finding(Struct, frozen=True):
    status: Status
    found: str
    advice: str | None = None


class Diagnosis(Struct, frozen=True, kw_only=True):
    version: int = 1
    ok: bool  # No check failed.
    device: str
    checks: dict[str, Finding]


def diagnose(device: str | None = None, root: Path = Path("/")) -> Diagnosis:
    """`root` is where /proc and /sys are."""
    chosen = choose_device(device)
    checks = {
        "gpu": _attempt(lambda: _gpu(chosen), "Check the driver with nvidia-smi."),
        "link": _attempt(lambda: _link(chosen), "Free some GPU and host memory."),
        "host_memory": _attempt(
            lambda: _host_memory(chosen, root), "Free host memory, or raise the container's limit."
        ),
        "huge_pages": _attempt(lambda: _huge_pages(chosen), "Free host memory, and make /proc readable."),
        "numa": _attempt(lambda: _numa(chosen, root), "Make /proc and /sys readable."),
        "triton": _attempt(
            lambda: _triton(chosen), "Install a C compiler, Python's headers and the Triton that torch needs."
        ),
        "nixl": _attempt(
            lambda: _nixl(chosen), "Install nixl 1.5 or later, and check UCX_TLS and UCX_NET_DEVICES."
        ),
        "rdma": _attempt(lambda: _rdma(root), "Make /sys/class/infiniband readable."),
    }
    ok = all(finding.status != "failed" for finding in checks.values())
    return Diagnosis(ok=ok, device=str(chosen), checks=checks)


def judge_link(gb_per_second: float) -> Finding:
    found = f"{gb_per_second:.1f} GB/s from pinned memory to the GPU"
    if gb_per_second >= _SLOW_LINK_GB_PER_SECOND:
        return Finding("ok", found)
    advice = (
        "The planner assumes PCIe 5 x16. Check the slot with nvidia-smi -q, run on the GPU's NUMA node, "
        "and give `hisparse plan --costs` this machine's `hisparse bench swap --json`."
    )
    return Finding("warning", found, advice)


def _attempt(check: Callable[[], Finding], advice: str) -> Finding:
    try:
        return check()
    except Exception as error:  # A broken driver or compiler can raise anything, and the rest must still run.
        return Finding("failed", first_line(error), advice)


def _gpu(device: torch.device) -> Finding:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        name, free = torch.cuda.get_device_name(device), format_bytes(available_bytes(device))
        return Finding("ok", f"{name}, compute capability {major}.{minor}, {free} free")
    if not torch.version.cuda:
        return Finding("warning", f"torch {torch.__version__} has no CUDA", "Install a CUDA build of torch.")
    try:
        choose_device("cuda")
    except ConfigError as error:
        found = str(error) if torch.cuda.is_available() else f"torch {torch.__version__} sees no GPU"
        advice = (
            "Only the CPU path will run. Provide a GPU of compute capability 8.9 or later, a driver "
            f"for CUDA {torch.version.cuda}, and a CUDA_VISIBLE_DEVICES that shows it."
        )
        return Finding("warning", found, advice)
    return Finding("skipped", "the CPU was asked for")


def _link(device: torch.device) -> Finding:
    if device.type != "cuda":
        return Finding("skipped", "needs a GPU")
    with closing(HostMemory(_TRIAL_BYTES, device)) as host:
        target = torch.empty_like(host.tensor, device=device)
        run = timer(lambda: target.copy_(host.tensor, non_blocking=True), device)
        return judge_link(_TRIAL_BYTES / statistics.median(run() for _ in range(7)) / 1000)


def _host_memory(device: torch.device, root: Path) -> Finding:
    available = available_host_bytes(root)
    found = f"{format_bytes(available)} available for the host pool"
    if available < _TRIAL_BYTES:
        return Finding("failed", f"only {found}", "Free host memory, or raise the container's limit.")
    if device.type != "cuda":
        return Finding("ok", f"{found}; pinning needs a GPU")
    HostMemory(_TRIAL_BYTES, device).close()
    return Finding("ok", f"{found}; a trial pinned {format_bytes(_TRIAL_BYTES)}")


def _huge_pages(device: torch.device) -> Finding:
    private = _huge_share(device, None)
    with open(os.memfd_create("hisparse-trial"), "wb") as file:
        file.truncate(_PAGES_TRIAL_BYTES)
        shared = _huge_share(device, file.fileno())
    found = f"{private:.0%} of a private trial pool, and {shared:.0%} of one that ranks share"
    shares = {"madvise to enabled": private, "advise to shmem_enabled": shared}
    if changes := " and ".join(change for change, share in shares.items() if share < _ENOUGH_HUGE):
        advice = (
            f"A large pool will be slow to pin. In /sys/kernel/mm/transparent_hugepage, write {changes}. "
            "If that is set, memory is fragmented: write 1 to /proc/sys/vm/compact_memory."
        )
        return Finding("warning", found, advice)
    return Finding("ok", found)


def _huge_share(device: torch.device, file: int | None) -> float:
    memory = map_bytes(_PAGES_TRIAL_BYTES, file)
    place_pages(memory, device, file)
    return huge_bytes(memory) / len(memory)


def _numa(device: torch.device, root: Path) -> Finding:
    private, shared = private_placement(device, root), shared_placement(root)
    if len(shared.nodes) < 2:
        return Finding("skipped", "there are no nodes to choose among")
    nodes = ", ".join(map(str, shared.nodes))
    if not shared.apply(map_bytes(MIB)):
        advice = "Give the container CAP_SYS_NICE, or confine it to the GPU's node with a cpuset."
        return Finding("warning", f"Linux refuses to place a pool among nodes {nodes}", advice)
    own = f"prefers node {private.nodes[0]}" if private.nodes else "follows the process's policy"
    return Finding("ok", f"a private pool {own}; a shared one is interleaved over nodes {nodes}")


def _triton(device: torch.device) -> Finding:
    name = f"Triton {triton.__version__}"
    if device.type != "cuda":
        if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
            advice = "Triton needs one to launch kernels on a GPU. Install gcc, or set CC."
            return Finding("warning", f"{name}, but no C compiler", advice)
        return Finding("skipped", f"{name} and a C compiler are installed; running a kernel needs a GPU")
    rows, slots = _sample().view(-1, 512), torch.arange(MIB // 512, dtype=torch.int32, device=device)
    with closing(HostMemory(MIB, device)) as host:
        source, target = host.tensor.view(-1, 512).copy_(rows), torch.zeros_like(rows, device=device)
        TRITON.copy_rows(RowStore.raw(source), RowStore.raw(target), slots, slots)
        if not torch.equal(target.cpu(), rows):
            advice = "Do not offload on this machine. Try another driver or Triton release."
            return Finding("failed", f"{name} fetched wrong rows from pinned memory", advice)
    return Finding("ok", f"{name} compiled the fetch kernel, which read pinned memory")


def _nixl(device: torch.device) -> Finding:
    source, route = _sample().to(device), f"from {'GPU' if device.type == 'cuda' else 'host'} to host memory"
    with closing(HostMemory(MIB, device)) as host, closing(NixlMover(device)) as mover:
        mover.copy(Extents.of(source), Extents.of(host.tensor))
        mover.wait()
        if not torch.equal(host.tensor, source.cpu()):
            return Finding("failed", f"a READ {route} brought wrong bytes", "Reinstall nixl.")
    transports = ", ".join(f"{name} ({' '.join(devices)})" for name, devices in ucx_transports().items())
    found = f"a READ over UCX {route} arrived intact; transports: {transports or 'unknown'}"
    if allowed := os.environ.get("UCX_TLS"):
        found += f"; UCX_TLS is {allowed}"
    if os.environ.get("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on").lower() in ("off", "no", "n", "0"):
        advice = "Unset UCX_CUDA_IPC_ENABLE_GET_ZCOPY, or UCX reads another process's GPU through sockets."
        return Finding("warning", found, advice)
    return Finding("ok", found)


def _rdma(root: Path) -> Finding:
    states = sorted(root.glob("sys/class/infiniband/*/ports/*/state"))
    if not states:
        return Finding("skipped", "no card, so transfers between machines would use TCP")
    active = [f"{state.parts[-4]}:{state.parts[-2]}" for state in states if "ACTIVE" in state.read_text()]
    if not active:
        return Finding("warning", "no port is active", "Check the cables and the subnet manager.")
    found, limit = f"active ports: {', '.join(active)}", resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit != resource.RLIM_INFINITY:
        advice = "RDMA locks the memory that it registers. Run with ulimit -l unlimited."
        return Finding("warning", f"{found}; locked memory is limited to {format_bytes(limit)}", advice)
    return Finding("ok", found)


def _sample() -> torch.Tensor:
    """A MiB with no zero byte, so that none can seem to have arrived."""
    return (torch.arange(MIB) % 251 + 1).to(torch.uint8)
