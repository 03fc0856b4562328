"""Pinned memory: its chunks, its reuse under copies in flight, and its release."""

import os
import re
import threading
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hisparse import CacheSettings, CapacityError, KVManager
from hisparse.cache import pools, shipping
from hisparse.kernels.backend import TRITON, kernels_for
from hisparse.kernels.rows import codec
from hisparse.layout import formats
from hisparse.memory import pinned as memory
from hisparse.memory.pinned import HostMemory
from hisparse.transport import agent, extents, importer
from hisparse.units import GIB
from tests.caches import V4, read_everything
from tests.driver import Driver
from tests.engines import tokens
from tests.faults.attending import LAYOUT, Attending
from tests.faults.link import Link
from tests.servers import Server, cached_tokens, exported, token_ids
from tests.support import host_store, ints, poisoned_store, random_tokens


def test_a_huge_pool_is_pinned_in_chunks_and_released_in_chunks_once_the_gpu_is_idle(monkeypatch):
    """The driver is a mock, and the pool a sparse file that is never touched."""
    size, calls = 600 * GIB + 4096, []
    driver = SimpleNamespace(
        cudaHostRegister=lambda address, length, flags: calls.append((address, length)) or 0,
        cudaHostUnregister=calls.append,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: calls.append("idle"))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(memory, "place_pages", lambda *_: None)
    with open(os.memfd_create("pool"), "wb") as file:
        file.truncate(size)
        pool = HostMemory(size, torch.device("cuda", 0), file=file.fileno())
    chunks, start = list(calls), pool.tensor.data_ptr()
    pool.close(), pool.close()
    edges = [address for address, _ in chunks] + [start + size]
    assert edges[0] == start and [length for _, length in chunks] == [b - a for a, b in pairwise(edges)]
    assert max(length for _, length in chunks) <= 16 * GIB
    assert all((edge - start) % extents.BORDER_BYTES == 0 for edge in edges[:-1])  # Where copies are cut.
    assert calls[len(chunks) :] == ["idle", *edges[:-1]]


def test_a_failed_registration_is_undone_and_leaves_no_error_for_this_thread(monkeypatch):
    """The mock keeps its device and its last error for each thread, as CUDA does."""
    state, held = threading.local(), {}

    def register(address, length, flags):
        if len(held) == 2:
            state.error = 2
            return 2
        held[address] = state.gpu
        return 0

    released = []
    driver = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=released.append)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(state, "gpu", index))
    monkeypatch.setattr(memory, "place_pages", lambda *_: None)
    state.gpu = 3
    with pytest.raises(CapacityError, match=r"could not be pinned \(CUDA error 2\)"):
        HostMemory(3 * 8192, torch.device("cuda", 3), chunk_bytes=8192)
    assert not hasattr(state, "error") and [held[address] for address in released] == [3, 3]


@pytest.mark.gpu
def test_the_next_kernel_runs_after_cuda_has_refused_a_pool(monkeypatch):
    device = torch.device("cuda", 0)
    ones = torch.ones(4, device=device)
    with closing(HostMemory(8192, device)) as first:
        monkeypatch.setattr(memory, "map_bytes", lambda size, file: first.tensor)
        with pytest.raises(CapacityError, match="could not be pinned"):  # It is registered already.
            HostMemory(8192, device)
        assert (ones + 1).tolist() == [2] * 4


@pytest.mark.gpu
def test_rows_that_straddle_two_pinned_chunks_are_exact():
    device, format = torch.device("cuda"), formats.v4_fp8()
    host, _memory = host_store(format, 512, device, chunk_bytes=8192)
    rows, slots = torch.randint(-8, 8, (512, 512)).float().to(device), ints(range(512), device)
    store = poisoned_store(format, 512, 64, device)
    TRITON.append(rows, (store, torch.full_like(slots, -1)), (host, slots))
    TRITON.copy_rows(host, store, slots, slots)
    assert torch.equal(codec.gather(store, slots), rows)


@pytest.mark.parametrize(("path", "spill_transport"), [("staged", "local"), ("direct", "nixl")])
def test_pages_across_the_edges_of_small_chunks_are_exact(device, monkeypatch, path, spill_transport):
    """Chunks are smaller than a page. CUDA and NIXL each refuse a copy that spans two."""
    chunk = 1 << 16
    monkeypatch.setattr(pools, "HostMemory", partial(HostMemory, chunk_bytes=chunk))
    monkeypatch.setattr(agent, "_REGISTRATION_BYTES", chunk)
    monkeypatch.setattr(extents.pair, "__defaults__", (chunk,))
    model, counts = Attending(device), [250, *[1] * 8]
    options = {"spill_transport": spill_transport, "host_bytes": 50 * LAYOUT.host_page_bytes}
    with model.cache("auto", **options) as cache, closing(Link(device, path)) as link:
        assert LAYOUT.host_page_bytes > chunk
        cache.admit("a", 1024)
        found = [model.run(cache, "a", counts[:1])]
        cache.admit("b", 1024, link.ship(cache, "a", cache))
        found.append(model.run(cache, "b", counts[1:]))
        assert torch.equal(torch.cat(found, 1), model.resident(counts))
        assert cache.stats().total_reads.misses


def test_a_bulk_write_across_pinned_chunks_is_exact_and_no_copy_spans_two(device, monkeypatch):
    data, copy, spans = torch.randint(1, 256, (20_000,), dtype=torch.uint8), torch.Tensor.copy_, []

    def watched(target, source, **options):
        spans.append((target.storage_offset(), target.storage_offset() + len(target)))
        return copy(target, source, **options)

    with closing(HostMemory(1 << 15, device, chunk_bytes=8192)) as pool, monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", watched)
        pool.write(5000, data.to(device))
    assert spans == list(pairwise([5000, 8192, 16384, 24576, 25_000]))
    assert torch.equal(pool.tensor[5000:25_000], data) and pool.tensor.count_nonzero() == len(data)


class LateWrites:
    """Holds back appends: on a GPU behind a long kernel, and on the CPU until their stream is awaited."""

    def __init__(self, device, monkeypatch):
        self._on_gpu, self._held = device.type == "cuda", []
        if not self._on_gpu:
            monkeypatch.setattr(importer, "Fence", lambda device: self.land)

    def append(self, layer, step, rows):
        if self._on_gpu:
            torch.cuda._sleep(1_000_000_000)
            layer.append(step, rows)
        else:
            cache, held = layer._rows, SimpleNamespace(append=lambda *a: self._held.append(a))
            kernels, cache.kernels = cache.kernels, held
            layer.append(step, rows)
            cache.kernels = kernels

    @property
    def pending(self):
        return not torch.cuda.current_stream().query() if self._on_gpu else bool(self._held)

    def land(self):
        while self._held:
            kernels_for(torch.device("cpu")).append(*self._held.pop(0))


@pytest.mark.parametrize("path", ["staged", "direct"])
def test_an_import_into_freed_pages_is_not_overwritten_by_their_last_owner(device, monkeypatch, path):
    settings = CacheSettings(
        max_requests=2, max_tokens=1024, offload="always", host_bytes=40 * V4.host_page_bytes
    )
    sender, receiver = (Driver(KVManager(V4, settings, device)) for _ in range(2))
    cache, late, rows = (
        receiver.cache,
        LateWrites(device, monkeypatch),
        torch.full((700, 32), 99.0, device=device),
    )
    receiver.written = sender.written
    sender.admit("a", 1024)
    sender.step({"a": 700})
    with closing(Link(device, path)) as link:
        for warm in (False, True):  # The first time, compiling and connecting may outlast the delay.
            ticket = link.offer(sender.cache, "a")
            cache.admit("old", 700)
            freed = set(cache._requests["old"].host_pages)
            late.append(cache.layer(1), cache.begin_step({"old": 700}), rows)
            cache.release("old")
            blank = shipping.blank(cache, 700)
            assert set(blank.snapshot.rows) == freed and (late.pending or not warm)
            link.importer.pull(ticket, blank.targets).wait()
            late.land()
            receiver.admit("b", 1024, blank.snapshot, history="a")
            read_everything(receiver, "b")
            cache.release("b"), cache.drop(blank.snapshot)


@pytest.mark.gpu
def test_a_request_in_freed_pages_is_not_overwritten_by_their_last_owner(monkeypatch):
    device = torch.device("cuda", 0)
    driver = Driver(KVManager(V4, CacheSettings(max_requests=1, max_tokens=1024, offload="always"), device))
    cache, rows = driver.cache, torch.full((1024, 32), 99.0, device=device)
    for _ in range(2):
        cache.admit("old", 1024)
        LateWrites(device, monkeypatch).append(cache.layer(1), cache.begin_step({"old": 1024}), rows)
        cache.release("old")
        driver.admit("new", 1024)
        driver.step({"new": 700})
        read_everything(driver, "new")
        cache.release("new")


def segments_of(pid):
    """The System V shared memory that a process has made. Some sandboxes do not list it."""
    table = Path("/proc/sysvipc/shm")
    lines = table.read_text().splitlines() if table.exists() else []
    return [line for line in lines if line.split()[4] == str(pid)]


@pytest.mark.long
def test_sigterm_in_the_middle_of_a_transfer_drains_and_leaves_no_shared_memory(
    folder, tmp_path, make_engine, device
):
    """The server imports from itself, so the signal finds both ends at work."""
    prompt = random_tokens(600)
    flags = ["--device", device.type, "--dtype", "float32", "--kv-format", "float32", "--offload", "always"]
    with Server(folder, tmp_path, *flags, "--gpu-gib", 0.1, "--host-gib", 0.1, "--chunk-mib", 1) as server:
        pid = server.ready().process.pid
        server.complete([5, 6], **exported(server, [5, 6]))  # Both ends now have all their memory.
        files = re.findall(r"/dev/shm/\S+", Path(f"/proc/{pid}/maps").read_text())
        ticket = exported(server, prompt)
        server.fail_in_next_transfer("SIGTERM")
        reply = server.complete(prompt, **ticket)
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()
    *ends, last = server.released() or [None]
    assert (sorted(ends), last) == (["Exporter", "Importer"], "Pools")  # Transfers use the pools.
    assert cached_tokens(reply) == 600
    assert token_ids(reply) == make_engine(offload="never").generate([prompt], tokens(8))[0].token_ids
    assert not any(map(os.path.exists, files)) and not segments_of(pid)
