"""Maps host memory, and backs it with huge pages."""

import ctypes
import errno
import fcntl
import mmap
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from hisparse.units import GIB, round_up

HUGE_PAGE_BYTES = mmap.PAGESIZE**2 // 8  # What one page of 8-byte table entries spans: 2 MiB on x86.
_PART_BYTES = max(GIB // 4, HUGE_PAGE_BYTES)  # For one thread at a time.
_MOST_THREADS, _COLLAPSE_TRIES = 16, 3
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25  # Before Linux 5.14 and 6.1 they fail, harmlessly.


def map_bytes(size: int, file: int | None = None) -> Tensor:
    """Untouched uint8 memory, private or else the file's, which begins at a huge page. Raises OSError.

    Linux aligns neither kind reliably, and gives a file no huge page unless it is aligned.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (0 if file is None else _MAP_NORESERVE)
    region = torch.frombuffer(mmap.mmap(-1, size + HUGE_PAGE_BYTES, flags), dtype=torch.uint8)
    first = round_up(region.data_ptr(), HUGE_PAGE_BYTES) - region.data_ptr()
    # A storage of its own, since those who register or view a tensor's storage must not get the margins.
    memory = torch.from_numpy(region.numpy()[first : first + size])
    if file is not None and size:
        _map_over(memory, file)
    _advise(memory.data_ptr(), size, mmap.MADV_HUGEPAGE)
    return memory


def populate(memory: Tensor) -> None:
    """Touches private memory in parallel, which spares registration from faulting pages in one by one."""
    _in_parts(memory, lambda start, size: _advise(start, size, _MADV_POPULATE_WRITE))


def populate_shared(memory: Tensor, file: int, nodes: int) -> None:
    """`populate` for a file that is interleaved over so many NUMA nodes. Its bytes do not change.

    Shared memory follows `shmem_enabled`, which is usually `never`. A collapse does not, but it needs one
    small page in each huge one, and puts the huge page on that one's node.
    """

    def fill(start: int, size: int) -> None:
        for address in range(start, start + size - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES):
            offset = address - memory.data_ptr()
            # Small page n lies on node n mod `nodes`, so the first ones could all be on the same node.
            seed = (offset // HUGE_PAGE_BYTES - offset // mmap.PAGESIZE) % max(nodes, 1)
            _advise(address + seed * mmap.PAGESIZE, mmap.PAGESIZE, _MADV_POPULATE_WRITE)
        for _ in range(_COLLAPSE_TRIES):
            if _advise(start, size, _MADV_COLLAPSE) != errno.EAGAIN:
                break
        _advise(start, size, _MADV_POPULATE_WRITE)

    # A page that another process is touching or has pinned cannot be collapsed, so they take turns.
    fcntl.lockf(file, fcntl.LOCK_EX)
    try:
        _in_parts(memory, fill)
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN)


def huge_bytes(memory: Tensor) -> int:
    """How much of what `map_bytes` returned is mapped by huge pages."""
    maps = Path("/proc/self/smaps").read_text(errors="replace")
    # Without huge pages in the kernel, the memory is no mapping of its own, and this is empty.
    own = maps.partition(f"\n{memory.data_ptr():x}-")[2].partition("VmFlags:")[0]
    return 1024 * sum(map(int, re.findall(r"(?:AnonHugePages|ShmemPmdMapped): +(\d+)", own)))


def _map_over(memory: Tensor, file: int) -> None:
    """Puts the file in the memory's place. It is unmapped with the region round it."""
    if (held := os.fstat(file).st_size) < len(memory):
        raise OSError(errno.EINVAL, f"its file has only {held:,} bytes")
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    call.restype = ctypes.c_void_p
    address, access = memory.data_ptr(), mmap.PROT_READ | mmap.PROT_WRITE
    if call(address, len(memory), access, mmap.MAP_SHARED | _MAP_FIXED, file, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _in_parts(memory: Tensor, work: Callable[[int, int], object]) -> None:
    parts = memory.split(_PART_BYTES)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as threads:
        list(threads.map(work, map(Tensor.data_ptr, parts), map(len, parts)))


def _advise(address: int, size: int, advice: int) -> int:
    """The error's number, or 0. Unlike mmap's own madvise, this lets other threads run."""
    call = ctypes.CDLL(None, use_errno=True).madvise
    return call(ctypes.c_void_p(address), ctypes.c_size_t(size), advice) and ctypes.get_errno()
