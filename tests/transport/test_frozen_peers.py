"""Peers that freeze or die. tests/server/test_disaggregation.py has the faults between whole workers."""

import random
import threading
import time

import pytest
import torch

from hisparse.errors import TransferError
from hisparse.transport.extents import Extents
from hisparse.transport.reader import Reader
from tests.support import is_frozen, wait_until
from tests.transport.remote import CHUNK, Receiver, Sender, pattern
from tests.transport.support import noise


@pytest.fixture
def peer(remote, monkeypatch):
    """An exporter whose READs hang while it is frozen. Its `tickets` are for one slot each."""
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    monkeypatch.setenv("UCX_PROTOS", "*")
    peer = remote(Sender)
    peer.tickets = [peer.offer(7, CHUNK) for _ in range(3)]
    return peer


def offers(exporter, seeds):
    return {seed: exporter.offer([Extents.of(pattern(seed))]) for seed in seeds}


@pytest.mark.parametrize(("path", "fate"), [("staged", "kill"), ("direct", "thaw")])
def test_memory_under_a_hung_read_is_held_until_the_peer_answers_or_dies(ends, peer, monkeypatch, path, fate):
    healthy, importer = ends(path=path, slots=2)
    target = torch.zeros(1 << 16, dtype=torch.uint8)
    importer.pull(peer.tickets[0], [Extents.of(target)]).wait()
    read, reading = importer._agent.read, threading.Event()

    def freeze_then_read(*arguments):
        monkeypatch.setattr(importer._agent, "read", read)
        peer.freeze()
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
    getattr(peer, fate)()
    wait_until(lambda: pull.settled and importer.stats().slots_in_use == 0)
    # The late READ was of the first chunk, which is a quarter of a slot.
    late = pattern(7, CHUNK)[: 1 << 14] * (path == "direct")
    assert target.tolist() == late.tolist() + [0] * (3 << 14)


def test_a_frozen_peer_traps_one_slot_however_many_pulls_it_serves(ends, peer, monkeypatch):
    healthy, importer = ends(slots=2)
    first, *targets = (torch.zeros(1 << 16, dtype=torch.uint8) for _ in range(3))
    importer.pull(peer.tickets[0], [Extents.of(first)]).wait()
    read, all_ready = Reader.read, threading.Barrier(3, lambda: (peer.freeze(), patch.undo()), 30)
    with monkeypatch.context() as patch:
        patch.setattr(Reader, "read", lambda *arguments: (all_ready.wait(), read(*arguments)))
        pulls = [importer.pull(t, [Extents.of(to)]) for t, to in zip(peer.tickets[1:], targets, strict=True)]
        all_ready.wait()
    importer.pull(healthy.offer([Extents.of(noise(300_000))]), [Extents.of(noise(300_000))]).wait()
    peer.thaw()
    for pull, target in zip(pulls, targets, strict=True):
        pull.wait()
        assert torch.equal(target, pattern(7, CHUNK))


def test_a_read_that_hangs_sends_later_pulls_to_the_side_channel(ends, peer, monkeypatch):
    _, importer = ends(timeout_seconds=1)
    target = torch.zeros(CHUNK, dtype=torch.uint8)
    with monkeypatch.context() as patch, pytest.raises(TransferError, match="waiting for a NIXL READ"):
        patch.setattr(Reader, "read", lambda *given, read=Reader.read: (peer.freeze(), read(*given)))
        importer.pull(peer.tickets[0], [Extents.of(target)]).wait()
    peer.thaw()
    (pull := importer.pull(peer.tickets[1], [Extents.of(target)])).wait()
    assert pull.path == "socket" and torch.equal(target, pattern(7, CHUNK))


def test_over_tcp_an_exporter_outlives_a_decoder_that_ends_while_it_is_paused(remote, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    sender, doomed, other = remote(Sender), remote(Receiver), remote(Receiver)
    assert doomed.fetch({0: sender.offer(0)}) == ["right"]
    doomed.hold_chunks(sender.process.pid)
    doomed.start({1: sender.offer(1)})
    wait_until(lambda: is_frozen(sender.process.pid))
    time.sleep(0.2)  # For its request to reach the sender's socket.
    doomed.kill()
    sender.thaw()
    assert other.fetch({2: sender.offer(2)}) == ["right"]
    wait_until(sender.is_idle)


@pytest.mark.parametrize("rounds", [1, pytest.param(60, marks=pytest.mark.long)])
@pytest.mark.parametrize("transports", ["all", "tcp,self"])
@pytest.mark.parametrize("dying", [Sender, Receiver])
def test_a_peers_exit_at_any_moment_leaves_this_end_working(remote, monkeypatch, dying, transports, rounds):
    monkeypatch.setenv("UCX_TLS", transports)
    rng, survivor = random.Random(0), remote(Receiver if dying is Sender else Sender, path="auto")
    for number in range(rounds + 1):
        victim = remote(dying, path="auto")
        sender, receiver = (victim, survivor) if dying is Sender else (survivor, victim)
        tickets = {seed: sender.offer(seed) for seed in range(8)}
        receiver.start(tickets)
        if number == rounds:
            break
        time.sleep(rng.uniform(0, 0.03))
        if paused := rng.choice([None, survivor, victim]):
            paused.freeze()
        if paused is not victim and number % 2:
            victim.close()
        victim.kill()
        survivor.thaw()
        if dying is Sender:
            assert set(receiver.outcomes()) <= {"right", "connection"}, (number, paused)
    assert receiver.outcomes() == ["right"] * 8
    wait_until(receiver.is_idle)


def frozen_in_mid_transfer(remote, exporter, seeds, **options):
    decoder, before = remote(Receiver, **options), exporter.stats().slots_in_use
    decoder.hold_chunks()
    decoder.start(offers(exporter, seeds))
    wait_until(lambda: exporter.stats().slots_in_use > before)
    time.sleep(0.2)  # For its other pulls to take what they can.
    decoder.freeze()
    return decoder


def test_a_frozen_decoder_leaves_the_other_its_half_of_the_ring(ends, remote):
    exporter, _ = ends(timeout_seconds=600)
    healthy = remote(Receiver)
    assert healthy.fetch(offers(exporter, [0])) == ["right"]
    frozen = frozen_in_mid_transfer(remote, exporter, range(8), timeout_seconds=600)
    assert exporter.stats().slots_in_use == 2
    assert healthy.fetch(offers(exporter, range(8))) == ["right"] * 8
    frozen.thaw(), frozen.go_on()
    assert frozen.outcomes() == ["right"] * 8 and exporter.stats().failures == {}


def test_frozen_decoders_that_hold_the_whole_ring_lose_it_and_get_no_wrong_bytes(ends, remote):
    """Without checksums, so that only the protocol guards their late READs of slots that were lent again."""
    exporter, _ = ends(timeout_seconds=20, checksums=False, slots=2)
    healthy = remote(Receiver, checksums=False, timeout_seconds=15)
    frozen = [frozen_in_mid_transfer(remote, exporter, [seed], checksums=False) for seed in (1, 2)]
    assert healthy.fetch(offers(exporter, [3])) == ["right"]
    for decoder in frozen:
        decoder.thaw(), decoder.go_on()
    first, second = (decoder.outcomes() for decoder in frozen)
    assert first == ["connection"] and second in (["connection"], ["right"])  # One slot may have sufficed.


def test_declines_to_a_frozen_peer_keep_none_from_a_healthy_one(ends, remote):
    (exporter, importer), frozen = ends(), remote(Sender)
    tickets = [frozen.offer(0, 64) for _ in range(100)]
    frozen.freeze()
    for ticket in [*tickets, own := exporter.offer([Extents.of(noise(64))])]:
        importer.decline(ticket)
    wait_until(lambda: exporter.finished() == [own], 10)
    frozen.thaw()
    wait_until(frozen.is_idle)


def test_declines_go_out_although_the_process_ends_right_after_closing(ends, remote):
    (exporter, _), decoder = ends(), remote(Receiver, timeout_seconds=600)
    tickets = [exporter.offer([Extents.of(noise(64))]) for _ in range(200)]
    decoder.decline_and_close(tickets)
    decoder.kill()
    wait_until(lambda: not (exporter.finished() or exporter.stats().pending), 10)
