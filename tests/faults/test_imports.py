"""Imports that land in the wrong place, too early, too late or never."""

import gc
import os
import threading
from contextlib import closing

import numpy as np
import pytest
import torch

from hisparse.cache import shipping
from hisparse.memory.headroom import process_bytes
from hisparse.memory.pinned import HostMemory
from hisparse.transport.extents import Extents
from hisparse.transport.mover import LocalMover
from hisparse.transport.reader import Reader
from hisparse.transport.ring import Slot
from hisparse.units import MIB
from tests.engines import EXACT, FP8_PAGE_BYTES, assert_settled, prefill, tokens
from tests.faults.attending import LAYOUT, Attending
from tests.faults.link import Link
from tests.support import random_tokens, wait_until

pytestmark = pytest.mark.usefixtures("reads_in_one_process")
NO_REUSE = EXACT | {"prefix_interval": 0}


def scatter(cache, stride):
    """Takes every `stride`-th host page, and lets compaction shuffle the GPU's pages and blocks."""
    host = cache.pools.host
    pages = host.allocate(host.pages, rotated=False)
    host.free(pages[pages % stride > 0])
    for request, length in enumerate((300, 1024, 100 * stride)):
        cache.admit(request, length)
    cache.release(0), cache.release(stride % 2 + 1)


@pytest.mark.parametrize(("theirs", "ours"), [("never", "always"), ("always", "auto")])
def test_every_kind_of_cache_is_exact_after_an_import_between_fragmented_pools(device, theirs, ours):
    model, host_bytes = Attending(device), 120 * LAYOUT.host_page_bytes
    sender, receiver = (model.cache(mode, host_bytes=host_bytes) for mode in (theirs, ours))
    receiver.pools.host_rows.memory.tensor.fill_(255)
    scatter(sender, 2), scatter(receiver, 3)
    sender.admit("a", 1024)
    counts = [378, *[1] * 8]  # The import has an open group of each ratio, and decode closes both.
    found = [model.run(sender, "a", counts[:1])]
    with closing(Link(device)) as link:
        receiver.admit("a", 1024, link.ship(sender, "a", receiver))
    found.append(model.run(receiver, "a", counts[1:]))
    assert torch.equal(torch.cat(found, 1), model.resident(counts))


@pytest.mark.parametrize(("path", "spill_transport"), [("staged", "local"), ("direct", "nixl")])
def test_a_snapshot_an_import_and_its_admission_write_no_byte_outside_their_pages(
    device, path, spill_transport
):
    """Every other host page is a guard, and so is all of the arena that no request holds."""
    model, options = Attending(device), {"host_bytes": 120 * LAYOUT.host_page_bytes}
    with (
        model.cache("auto", spill_transport=spill_transport, **options) as cache,
        closing(Link(device, path)) as link,
    ):
        host, arena = cache.pools.host, cache.pools.arena
        pages = host.allocate(120, rotated=False)
        host.free(pages[1::2])
        cache.pools.host_rows.memory.tensor.fill_(165), arena.pages.units.fill_(165)
        cache.admit("a", 700)
        found = [model.run(cache, "a", [250])]
        imported = link.ship(cache, "a", cache)
        cache.release("a")
        arena.pages.units.fill_(165), arena.blocks.units.fill_(165)
        cache.admit("b", 700, imported)
        found.append(model.run(cache, "b", [1] * 8))
        assert torch.equal(torch.cat(found, 1), model.resident([250, *[1] * 8]))
        assert (cache.pools.host_rows.memory.tensor.view(len(LAYOUT.groups), 120, -1)[:, ::2] == 165).all()
        free = arena.pages.units.flatten()[arena.pages.used_bytes :][: arena.free_bytes]
        assert len(free) > LAYOUT.page_bytes and (free == 165).all()


@pytest.mark.parametrize("late", ["host", "gpu"])
@pytest.mark.parametrize("checksums", [True, False])
def test_an_import_is_not_done_until_its_host_and_gpu_parts_have_both_landed(
    device, monkeypatch, late, checksums
):
    """The late part's copy runs only once it is waited for, and then only once the test lets it."""
    drain, wait, held = Slot.drain, LocalMover.wait, {}
    awaited, allowed = threading.Event(), threading.Event()

    def drain_later(slot, chunk):
        if chunk[0].memory.data_ptr() == targets[late].data_ptr():
            held[slot._mover] = lambda: drain(slot, chunk)
        else:
            drain(slot, chunk)

    def land_then_wait(mover):
        if land := held.pop(mover, None):
            awaited.set()
            allowed.wait(60)
            land()
        wait(mover)

    monkeypatch.setattr(Slot, "drain", drain_later)
    monkeypatch.setattr(LocalMover, "wait", land_then_wait)
    with closing(HostMemory(1 << 13, device)) as host, closing(Link(device, checksums=checksums)) as link:
        # A chunk each: the first chunk is a quarter of a slot.
        targets = {"host": host.tensor, "gpu": torch.zeros(1 << 13, dtype=torch.uint8, device=device)}
        sources = {name: torch.randint(1, 256, (1 << 13,), dtype=torch.uint8) for name in targets}
        ticket = link.exporter.offer([*map(Extents.of, sources.values())])
        pull = link.importer.pull(ticket, [*map(Extents.of, targets.values())])
        wait_until(lambda: awaited.is_set() or pull.done)
        early = pull.done or bool(targets[late].any())
        allowed.set()
        pull.wait()
        assert not early and all(torch.equal(targets[name].cpu(), sources[name]) for name in targets)


@pytest.mark.parametrize("ending", ["arrives", "aborted"])
def test_others_decode_while_the_last_chunk_is_late(engine, monkeypatch, ending):
    first, second = engine("prefill", dtype="float32"), engine("decode", dtype="float32")
    prompt, read, late, released = random_tokens(600), Reader.read, threading.Event(), threading.Event()

    def hold_the_last(reader, path, source, chunk, *rest):
        if sum(piece.nbytes for piece in chunk) % 4096:
            late.set()
            released.wait(60)
        read(reader, path, source, chunk, *rest)

    monkeypatch.setattr(Reader, "read", hold_the_last)
    other = second.submit([5, 6], tokens(9))
    result = second.submit(prompt, tokens(5), ticket=prefill(first, prompt, tokens(5)))
    second.step()
    assert late.wait(60) and [second.step() for _ in range(8)] == [[other]] * 8 and other.finish_reason
    assert result.token_ids == [] and second.status().importing == 1
    if ending == "aborted":
        second.abort(result.id)
        second.step()
        assert second.status().pools["host"].used > 3 * FP8_PAGE_BYTES  # The import may still write there.
    released.set()
    wait_until(lambda: not (second.step() or second.unfinished))
    if ending == "arrives":
        (expected,) = engine(offload="never", dtype="float32").generate([prompt], tokens(5))
        assert (result.token_ids, result.transfer_error) == (expected.token_ids, None)
    else:
        assert result.token_ids == []
    assert_settled(first, second)


def threads_and_descriptors():
    return np.array([threading.active_count(), len(os.listdir("/proc/self/fd"))])


def host_and_gpu_bytes(device):
    gc.collect()
    return process_bytes("VmRSS"), torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


@pytest.mark.long
def test_a_decoder_lives_through_steady_imports_finishes_and_reused_slots(engine, device):
    first, second = engine("prefill", **NO_REUSE), engine("decode", max_requests=3, **NO_REUSE)
    cases = [
        (random_tokens(length, seed=length), tokens(3 + length % 5)) for length in (9, 62, 130, 253, 256)
    ]
    resident = engine(offload="never", **NO_REUSE)
    expected = [resident.generate([prompt], sampling)[0].token_ids for prompt, sampling in cases]

    rounds = 10 if device.type == "cuda" else 1

    def serve():
        """Returns the memory that the process holds afterwards."""
        results = []
        for prompt, sampling in cases * rounds:
            results.append(second.submit(prompt, sampling, ticket=prefill(first, prompt, sampling)))
            second.step()
            while second.unfinished > 4:
                second.step()
        wait_until(lambda: not (second.step() or second.unfinished))
        assert [result.token_ids for result in results] == expected * rounds
        assert not any(result.transfer_error for result in results)
        assert_settled(first, second)
        return host_and_gpu_bytes(device)

    memory, before = [serve()], threads_and_descriptors()
    memory += [serve() for _ in range(4)]
    wait_until(lambda: (threads_and_descriptors() <= before).all())  # Some may still be closing.
    # A leak shows in every stretch. A graph's capture, or an allocator's growth, shows in one or two.
    host, gpu = np.sort(np.diff(memory, axis=0), axis=0)[1] / (rounds * len(cases))
    assert host < MIB and gpu < 512  # For each import. Torch allocates no less than that on a GPU.
    assert (second._runner.replays > 100) == (device.type == "cuda")


@pytest.fixture
def blocked(engine):
    """A decoder whose import fits the host pool only once that is empty. Its oracle is a resident run."""
    first, prompt = engine("prefill", **NO_REUSE), random_tokens(700)
    pages = shipping.blank_pages(first.cache, 700) + 1
    second = engine("decode", host_bytes=pages * first.cache.layout.host_page_bytes, **NO_REUSE)
    (expected,) = engine(offload="never", **NO_REUSE).generate([prompt], tokens(4))
    ticket = prefill(first, prompt, tokens(4))
    return second, lambda **options: second.submit(prompt, tokens(4), ticket=ticket, **options), expected


def test_later_plain_requests_do_not_starve_an_import_that_waits_for_host_memory(blocked):
    decoder, submit, expected = blocked
    earlier = decoder.submit([5, 6], tokens(6))
    decoder.step()
    imported, later = submit(), []
    urgent = decoder.submit([7], tokens(2), priority=1)
    while not earlier.finish_reason:
        later.append(decoder.submit([8], tokens(6)))
        decoder.step()
        assert decoder.metrics().blocked_by == "host"
    assert urgent.finish_reason and not any(result.token_ids for result in later)
    wait_until(lambda: not (decoder.step() or decoder.unfinished))
    assert (imported.token_ids, imported.transfer_error) == (expected.token_ids, None)
    assert {result.finish_reason for result in later} == {"length"}


def test_a_preempted_request_may_pass_an_import_that_needs_its_snapshots_memory(blocked):
    decoder, submit, expected = blocked
    preempted = decoder.submit([5, 6], tokens(6))
    decoder.step()
    assert decoder._scheduler._suspend(decoder._scheduler.running[0])
    plain, imported = decoder.submit([8], tokens(2), priority=1), submit(priority=2)
    while not preempted.finish_reason:
        assert decoder.step() == [preempted]
    wait_until(lambda: not (decoder.step() or decoder.unfinished))
    assert (imported.token_ids, imported.transfer_error) == (expected.token_ids, None) and plain.token_ids


def test_requests_behind_a_waiting_import_go_on_when_it_is_aborted(blocked):
    decoder, submit, _ = blocked
    decoder.submit([5, 6], tokens(50))
    decoder.step()
    imported, later = submit(), decoder.submit([8], tokens(6))
    assert later not in decoder.step()
    decoder.abort(imported.id)
    assert later in decoder.step()
