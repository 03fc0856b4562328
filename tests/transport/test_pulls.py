"""Pulls between an exporter and an importer, and the leases under them."""

import logging
import threading

import pytest
import torch

from hisparse.errors import TransferError
from hisparse.transport import agent
from hisparse.transport.extents import Extents
from hisparse.transport.ring import Slot
from tests.transport.support import GUARD, assert_released, both_paths, noise

pytestmark = pytest.mark.usefixtures("reads_in_one_process")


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


def test_a_last_copy_that_fails_fails_its_pull(ends, monkeypatch):
    (exporter, importer), errors = ends(checksums=False), [RuntimeError("the copy broke")]

    def wait():
        if errors:
            raise errors.pop()

    monkeypatch.setattr(Slot, "drain", lambda slot, chunk: setattr(slot, "wait", wait))
    ticket = exporter.offer([Extents.of(noise(64))])
    with pytest.raises(TransferError, match="the copy broke"):
        importer.pull(ticket, [Extents.of(noise(64))]).wait()
    assert_released(exporter, importer, ticket)


def test_an_importer_closes_after_ctrl_c_at_the_start_of_a_pull(ends, monkeypatch):
    def interrupt(thread):
        raise KeyboardInterrupt

    exporter, importer = ends()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupt)
        importer.pull(exporter.offer([Extents.of(noise(64))]), [Extents.of(noise(64))])
    importer.close()
    assert importer._agent._agent is None
