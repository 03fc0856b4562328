"""The transport, with real NIXL agents. tests/test_disaggregation.py has the faults between processes."""

import logging
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

import msgspec
import numpy as np
import pytest
import torch

from hisparse.cache.memory import HostMemory
from hisparse.errors import ConfigError, LayoutError, RequestError, TransferError
from hisparse.kernels.checksum import TILE_WORDS, hash_tiles_torch, hash_tiles_triton
from hisparse.kernels.extents import copy_extents_triton
from hisparse.transport import agent, wire
from hisparse.transport.deadline import Deadline
from hisparse.transport.exporter import Exporter
from hisparse.transport.extents import Extents, pair
from hisparse.transport.importer import Importer
from hisparse.transport.mover import LocalMover, NixlMover
from hisparse.transport.reader import Reader
from hisparse.transport.ring import Checksums, Slot
from hisparse.transport.settings import TransferSettings
from tests.support import ROOT, wait_until

CPU = torch.device("cpu")
GUARD = 255
both_paths = pytest.mark.parametrize("path", ["staged", "direct"])


def noise(*shape, device=CPU):
    return torch.randint(0, GUARD, shape, dtype=torch.uint8).to(device)


@pytest.fixture
def guarded():
    """Makes pages in a host pool or on the device, with guard bytes after each."""
    pools = []

    def guarded(pages, size, device, on_host):
        pools.append(HostMemory(pages * (size + 32), device))
        whole = (pools[-1].tensor if on_host else pools[-1].tensor.to(device)).fill_(GUARD).view(pages, -1)
        return whole, whole[:, :size]

    yield guarded
    for pool in pools:
        pool.close()


@pytest.fixture
def ends():
    opened = []

    def ends(device=CPU, receiver=(), identity=(), **options):
        settings = TransferSettings(**{"chunk_bytes": 1 << 16, "path": "staged"} | options)
        opened.append(Exporter(settings, {"rows": "fp8"}, device))
        changed = msgspec.structs.replace(settings, **dict(receiver))
        opened.append(Importer(changed, {"rows": "fp8"} | dict(identity), device))
        return opened[-2:]

    yield ends
    for end in reversed(opened):
        end.close()


def assert_released(exporter, importer, ticket):
    wait_until(lambda: exporter.finished() == [ticket])
    for end in (exporter, importer):
        wait_until(lambda end=end: (end.stats().pending, end.stats().slots_in_use) == (0, 0))


@pytest.mark.parametrize("kind", [LocalMover, NixlMover])
@pytest.mark.parametrize(("count", "size"), [(0, 64), (5, 1001), (300, 4112)])
@pytest.mark.parametrize("to_host", [True, False])
def test_a_mover_copies_the_listed_pages_and_nothing_else(device, guarded, kind, count, size, to_host):
    _, source = guarded(400, size, device, not to_host)
    whole, target = guarded(400, size, device, to_host)
    data, reads, writes = noise(400, size), torch.randperm(400)[:count], torch.randperm(400)[:count]
    expected = whole.cpu().clone()
    expected[writes, :size] = data[reads]
    mover = kind(device)
    if device.type == "cuda" and to_host:
        staged = data.to(device)
        torch.cuda._sleep(50_000_000)  # The copy must wait for the write below.
    source.copy_(staged if device.type == "cuda" and to_host else data)
    mover.copy(Extents.pages(source, reads.numpy()), Extents.pages(target, writes.numpy()))
    mover.wait()
    assert torch.equal(whole.cpu(), expected)
    with pytest.raises(LayoutError, match="cannot be copied to a place for"):
        mover.copy(Extents.pages(source, [0]), Extents.pages(target, [0, 1]))
    mover.close()


def test_the_kernel_copies_ranges_of_any_length(triton_device):
    source, target = noise(200_000, device=triton_device), torch.zeros(200_000, dtype=torch.uint8)
    table = [(16 * n, 100_000 + 48 * n, 16 + n % 2 * 16) for n in range(40)] + [(4096, 32, 70_000)]
    result = target.to(triton_device, copy=True)
    copy_extents_triton(source, result, torch.tensor(table, device=triton_device))
    for read, write, size in table:
        target[write : write + size] = source[read : read + size]
    assert torch.equal(result.cpu(), target)


def test_no_copy_spans_two_registrations():
    memory = torch.empty(1000, dtype=torch.uint8)
    source, target = Extents.of(memory[30:330]), Extents.pages(memory.view(10, 100), [7, 8, 2])
    copies = pair(source, target, border=64)
    reads, writes = (np.concatenate([row[side] + np.arange(row[2]) for row in copies]) for side in (0, 1))
    assert reads.tolist() == [*range(30, 330)] and writes.tolist() == [*range(700, 900), *range(200, 300)]
    assert (copies[:, :2] // 64 == (copies[:, :2] + copies[:, 2:] - 1) // 64).all()


def test_pages_outside_a_tensor_or_with_gaps_inside_are_refused():
    for number in (-1, 4):
        with pytest.raises(LayoutError, match=f"page {number} is not one of the tensor's 4"):
            Extents.pages(noise(4, 8), [0, number])
    with pytest.raises(LayoutError, match="contiguous"):
        Extents.of(noise(4, 8).T)


def test_the_hash_kernel_agrees_with_its_twin(triton_device):
    words = torch.randint(-(1 << 63), (1 << 63) - 1, (2 * TILE_WORDS + 5,))
    hashes, expected = (
        torch.zeros(3, dtype=torch.int64, device=triton_device),
        torch.ones(3, dtype=torch.int64),
    )
    hash_tiles_triton(words.to(triton_device), hashes)
    hash_tiles_torch(words, expected)
    assert torch.equal(hashes.cpu(), expected)


def test_a_checksum_notices_flipped_bits_and_exchanged_blocks(device):
    def checksum(data):
        slot, sums = Slot(0, torch.cat([data, noise(8 - len(data) % 8)]).to(device)), Checksums()
        sums.add(slot, len(data))
        return sums.values()[0]

    data = noise(20 * 16384 + 77)
    changed = [data, data.roll(8), data.roll(16384), torch.cat([data[:16384].roll(8), data[16384:]])]
    for places in ([0], [40_000], [-1], [7, 15], [7, 16384 + 7], [7, 16384 + 15]):
        changed.append(data.clone())
        changed[-1][places] ^= 128
    assert len({checksum(variant) for variant in changed}) == len(changed)
    assert checksum(data) == checksum(data)  # Whatever follows it in the slot.


@pytest.mark.parametrize("path", ["staged", "direct", "auto"])
@pytest.mark.parametrize("slots", [1, 4])
def test_parts_land_in_their_own_pages(device, ends, guarded, caplog, path, slots):
    caplog.set_level(logging.INFO)
    exporter, importer = ends(device, {"chunk_bytes": 1 << 15}, path=path, slots=slots)
    rows, keys, state = noise(90, 4112), noise(30, 999, device=device), torch.randn(7, 11, device=device)
    whole, pool = guarded(100, 4112, device, on_host=True)
    whole_keys, key_pages = guarded(30, 999, device, on_host=False)
    reads, writes, new_state = torch.randperm(90)[:70], torch.randperm(100)[:60], torch.zeros_like(state)
    offered = [Extents.pages(rows, reads.numpy()), Extents.of(keys), Extents.of(state)]
    targets = [
        Extents.pages(pool, writes.numpy()),
        Extents.pages(key_pages, range(30)),
        Extents.of(new_state),
    ]
    ticket = exporter.offer(offered, b"prompt", b"first token")
    pull = importer.pull(ticket, targets, b"prompt", skip=[10 * 4112, 0, 0])
    pull.wait()
    expected = torch.full_like(whole, GUARD)
    expected[writes, :4112] = rows[reads[10:]]
    assert torch.equal(whole, expected) and torch.equal(new_state, state)
    assert torch.equal(key_pages, keys) and (whole_keys[:, 999:] == GUARD).all()
    assert pull.settled and pull.note == b"first token"
    assert (f"are {pull.path}: a trial ran at" in caplog.text) if path == "auto" else pull.path == path
    assert_released(exporter, importer, ticket)
    assert importer.stats().bytes == exporter.stats().bytes == 60 * 4112 + 30 * 999 + 77 * 4


@both_paths
def test_many_pulls_share_small_rings(device, ends, path):
    exporter, importer = ends(device, path=path, slots=2)
    sources = [noise(size * 20_000 + 1, device=device) for size in range(12)]
    targets = [torch.zeros_like(source) for source in sources]
    pairs = list(zip(sources, targets, strict=True))
    for pull in [importer.pull(exporter.offer([Extents.of(s)]), [Extents.of(t)]) for s, t in pairs]:
        pull.wait()
    assert all(torch.equal(*both) for both in pairs)


@pytest.mark.parametrize(
    ("changes", "sizes", "label", "cause"),
    [
        (
            {"identity": {"rows": "bfloat16"}},
            [64],
            b"",
            "rows is fp8 at the sender and bfloat16 at the receiver",
        ),
        ({"identity": {"layers": "4"}}, [64], b"", "layers is unset at the sender"),
        ({}, [64], b"other", "for another request"),
        ({}, [65], b"", "part 0 has 64 bytes, not 65"),
        ({}, [32, 32], b"", "has 1 parts, not 2"),
    ],
)
def test_a_disagreement_is_named_and_nothing_is_written(ends, changes, sizes, label, cause):
    exporter, importer = ends(**changes)
    ticket, targets = (
        exporter.offer([Extents.of(noise(64))]),
        [torch.zeros(n, dtype=torch.uint8) for n in sizes],
    )
    with pytest.raises(TransferError, match=cause):
        importer.pull(ticket, [*map(Extents.of, targets)], label).wait()
    assert not any(target.any() for target in targets) and importer.stats().failures == {"refused": 1}
    assert_released(exporter, importer, ticket)


def test_an_idle_peer_is_forgotten_and_can_be_met_again(device, ends, monkeypatch):
    monkeypatch.setattr(agent, "IDLE_PEER_SECONDS", 0)
    (first, importer), (second, _) = ends(device), ends(device)
    for exporter, other in ((first, second), (second, first), (first, second)):
        source, target = noise(100_000), noise(100_000)
        importer.pull(exporter.offer([Extents.of(source)]), [Extents.of(target)]).wait()
        assert torch.equal(source, target) and not importer._agent._knows(other._agent.name)


def test_a_pull_that_is_cancelled_at_once_ends_its_lease(ends, monkeypatch):
    exporter, importer = ends()
    monkeypatch.setattr(
        threading.Thread, "start", lambda thread, start=threading.Thread.start: (cancel(), start(thread))
    )

    def cancel():
        for pull in list(importer._running.values()):
            pull.cancel()

    ticket = exporter.offer([Extents.of(noise(64))])
    with pytest.raises(TransferError, match="cancelled"):
        importer.pull(ticket, [Extents.of(noise(64))]).wait()
    assert_released(exporter, importer, ticket)


def test_an_address_that_cannot_be_encoded_is_a_failed_connection(ends):
    _, importer = ends()
    ticket = wire.Ticket("::1%" + "a" * 100, 1, "worker", "lease")  # Loopback, in a zone that is too long.
    with pytest.raises(TransferError, match="the connection to the peer failed"):
        importer.pull(ticket, []).wait()


def test_a_peer_without_the_secret_neither_reads_nor_ends_a_lease(ends):
    exporter, stranger = ends(secret="ours", receiver={"secret": "theirs"})
    _, friend = ends(secret="ours")
    ticket, target = exporter.offer([Extents.of(noise(64))]), [Extents.of(noise(64))]
    with pytest.raises(TransferError, match="different secrets"):
        stranger.pull(ticket, target).wait()
    friend.pull(ticket, target).wait()


@pytest.mark.parametrize("ending", ["read", "expired", "declined", "revoked"])
def test_a_lease_ends_once_and_cannot_be_read_afterwards(ends, ending):
    exporter, importer = ends(lease_seconds=0.05 if ending == "expired" else 600)
    ticket, target = exporter.offer([Extents.of(noise(64))]), [Extents.of(noise(64))]
    if ending == "read":
        importer.pull(ticket, target).wait()
    elif ending != "expired":
        (importer.decline if ending == "declined" else exporter.revoke)(ticket)
    assert_released(exporter, importer, ticket)
    with pytest.raises(TransferError, match="has expired, or has been used"):
        importer.pull(ticket, target).wait()
    assert exporter.finished() == [] and ("expired" in exporter.stats().failures) == (ending == "expired")


@both_paths
def test_a_corrupted_chunk_fails_the_pull(device, ends, monkeypatch, path):
    exporter, importer = ends(device, path=path)
    honest = Slot.checksum

    def damage_afterwards(slot, size):
        value = honest(slot, size)
        if slot.extents.memory.data_ptr() == exporter._ring.memory.data_ptr() and size < 1 << 16:
            slot.wait()
            slot._memory[size // 2] ^= 1
            slot._memory[0].item()
        return value

    monkeypatch.setattr(Slot, "checksum", damage_afterwards)
    ticket = exporter.offer([Extents.of(noise(300_000))])
    with pytest.raises(TransferError, match="does not match its checksum"):
        importer.pull(ticket, [Extents.of(noise(300_000))]).wait()
    assert_released(exporter, importer, ticket)


FREEZING_EXPORTER = """
import os, signal, sys, msgspec, torch
from hisparse.transport import wire
from hisparse.transport.exporter import Exporter
from hisparse.transport.extents import Extents
from hisparse.transport.settings import TransferSettings
exporter = Exporter(TransferSettings(chunk_bytes=1 << 16), {"rows": "fp8"}, torch.device("cpu"))
for _ in range(3):
    ticket = exporter.offer([Extents.of(torch.full((1 << 16,), 7, dtype=torch.uint8))])
    print(msgspec.json.encode(ticket).decode(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def peer(ends, monkeypatch):
    """An exporter in another process, which dies before `ends` close. Its `tickets` are for 64 KiB of 7s."""
    monkeypatch.setenv("UCX_TLS", "tcp,self")  # Over TCP, a READ needs the peer to be awake.
    command, pipe = [sys.executable, "-c", FREEZING_EXPORTER], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as peer:
        try:
            peer.tickets = [msgspec.json.decode(peer.stdout.readline(), type=wire.Ticket) for _ in range(3)]
            yield peer
        finally:
            peer.kill()


def freeze(peer):
    peer.send_signal(signal.SIGSTOP)
    os.waitpid(peer.pid, os.WUNTRACED)


@pytest.mark.parametrize(("path", "fate"), [("staged", signal.SIGKILL), ("direct", signal.SIGCONT)])
def test_memory_under_a_hung_read_is_held_until_the_peer_answers_or_dies(ends, peer, monkeypatch, path, fate):
    healthy, importer = ends(path=path, slots=2)
    target = torch.zeros(1 << 16, dtype=torch.uint8)
    importer.pull(peer.tickets[0], [Extents.of(target)]).wait()
    read, reading = importer._agent.read, threading.Event()

    def freeze_then_read(*arguments):
        monkeypatch.setattr(importer._agent, "read", read)
        freeze(peer)
        reading.set()
        return read(*arguments)

    monkeypatch.setattr(importer._agent, "read", freeze_then_read)
    pull = importer.pull(peer.tickets[1], [Extents.of(target.zero_())])
    assert reading.wait(30)
    pull.cancel()
    with pytest.raises(TransferError, match="cancelled"):
        pull.wait()
    importer.pull(healthy.offer([Extents.of(noise(300_000))]), [Extents.of(noise(300_000))]).wait()
    time.sleep(0.1)
    assert (pull.settled, importer.stats().slots_in_use) == ((True, 1) if path == "staged" else (False, 0))
    peer.send_signal(fate)
    wait_until(lambda: pull.settled and importer.stats().slots_in_use == 0)
    # The late READ was of the first chunk, which is a quarter of a slot.
    assert target.tolist() == [7 if path == "direct" else 0] * (1 << 14) + [0] * (3 << 14)


def test_a_frozen_peer_traps_one_slot_however_many_pulls_it_serves(ends, peer, monkeypatch):
    healthy, importer = ends(slots=2)
    first, *targets = (torch.zeros(1 << 16, dtype=torch.uint8) for _ in range(3))
    importer.pull(peer.tickets[0], [Extents.of(first)]).wait()
    read, all_ready = Reader.read, threading.Barrier(3, lambda: (freeze(peer), patch.undo()), 30)
    with monkeypatch.context() as patch:
        patch.setattr(Reader, "read", lambda *arguments: (all_ready.wait(), read(*arguments)))
        pulls = [importer.pull(t, [Extents.of(to)]) for t, to in zip(peer.tickets[1:], targets, strict=True)]
        all_ready.wait()
    importer.pull(healthy.offer([Extents.of(noise(300_000))]), [Extents.of(noise(300_000))]).wait()
    peer.send_signal(signal.SIGCONT)
    for pull, target in zip(pulls, targets, strict=True):
        pull.wait()
        assert (target == 7).all()


def frame(message, version=wire.VERSION, size=None):
    body = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
    return struct.pack("!4sHI", b"HSPS", version, size or len(body)) + body


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", "not a hisparse side channel"),
        (frame(b"", version=9), "speaks version 9"),
        (frame(b"", size=1 << 31), "exceeds 1,048,576"),
        (frame(b"\x80\x04\x95"), "bad message"),
        (frame(wire.Ack()), "sent Ack, not Greeting"),
        (
            frame(wire.Greeting(b"n" * 16)) + frame(wire.Grant(b"", b"", b"", 0, -1, 1, 4096, True)),
            "different secrets",
        ),
        (
            frame(wire.Greeting(b"n" * 16)) + frame(wire.Grant(b"", b"", b"", -8, -1, 1, 4096, True)),
            "address",
        ),
        (b"", "0.3 s passed while waiting for the peer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_peer_that_talks_nonsense_or_nothing_gets_a_clear_error(ends, data, cause):
    _, importer = ends(timeout_seconds=20 if data else 0.3)
    with socket.create_server(("127.0.0.1", 0)) as server:
        pull = importer.pull(wire.Ticket(*server.getsockname(), "worker", "lease"), [Extents.of(noise(64))])
        with server.accept()[0] as connection, pytest.raises(TransferError, match=cause):
            connection.sendall(data)
            pull.wait()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"slot": 4}, "in slot 4, not"),
        ({"size": 1 << 20}, "1,048,576 bytes"),
    ],
)
def test_a_chunk_with_a_wrong_slot_or_size_is_not_read(ends, monkeypatch, change, cause):
    exporter, importer = ends()
    send = wire.Channel.send

    def send_changed(channel, message):
        send(
            channel,
            msgspec.structs.replace(message, **change) if isinstance(message, wire.Chunk) else message,
        )

    monkeypatch.setattr(wire.Channel, "send", send_changed)
    ticket, target = exporter.offer([Extents.of(noise(64))]), torch.zeros(64, dtype=torch.uint8)
    with pytest.raises(TransferError, match=cause):
        importer.pull(ticket, [Extents.of(target)]).wait()
    assert not target.any()
    assert_released(exporter, importer, ticket)


def test_an_exporter_outlives_a_client_that_is_no_importer(ends):
    exporter, importer = ends()
    with socket.create_connection(("127.0.0.1", exporter.port)) as connection:
        connection.sendall(b"GET / HTTP")
        channel = wire.Channel(connection, Deadline(20))
        channel.receive(wire.Greeting)
        with pytest.raises(TransferError, match="not a hisparse side channel"):
            channel.receive(wire.Grant)
    importer.pull(exporter.offer([Extents.of(noise(64))]), [Extents.of(noise(64))]).wait()


def test_only_listed_peers_are_allowed(ends):
    default = TransferSettings()
    listed = TransferSettings(allowed_peers=("192.0.2.0/28", "Prefill-0"), secret="hidden")
    hosts = [
        "127.0.0.1",
        "::1",
        "localhost",
        "192.0.2.15",
        "192.0.2.16",
        "prefill-0",
        "127.1",
        "192.0.2.0/28",
    ]
    assert [host for host in hosts if default.allows(host)] == hosts[:3]
    assert [host for host in hosts if listed.allows(host)] == ["192.0.2.15", "prefill-0"]
    assert "hidden" not in repr(listed)
    exporter, importer = ends(receiver={"allowed_peers": ("127.0.0.2",)})
    with pytest.raises(RequestError, match="not among the allowed peers"):
        importer.pull(exporter.offer([]), [])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"host": "0.0.0.0", "secret": "s"}, "an address that peers can reach"),
        ({"allowed_peers": ("192.0.2.0/24",)}, "need a shared secret"),
        ({"allowed_peers": ("a b",)}, "not an address"),
        ({"chunk_bytes": 5000}, "multiple of 4096"),
        ({"timeout_seconds": float("nan")}, "timeout_seconds"),
        ({"path": "fast"}, "auto, staged, direct"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        TransferSettings(**options)
