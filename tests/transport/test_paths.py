"""Paths that fail, and the side channel in their place."""

import pytest
import torch

from hisparse.errors import TransferError
from hisparse.transport import wire
from hisparse.transport.agent import Agent
from hisparse.transport.extents import Extents
from hisparse.transport.ring import Slot
from tests.support import wait_until
from tests.transport.support import GUARD, assert_released, noise


def pulled(exporter, importer):
    """The path of a pull's last chunk."""
    source, target = noise(300_000), noise(300_000)
    (pull := importer.pull(ticket := exporter.offer([Extents.of(source)]), [Extents.of(target)])).wait()
    assert torch.equal(source, target)
    assert_released(exporter, importer, ticket)
    return pull.path


def break_reads(patch, importer, *paths):
    """Has NIXL refuse them, as lying outside the peer's memory. Returns a list of the paths refused."""
    read, refused = Agent.read, []

    def read_elsewhere(agent, source, target, copies):
        path = "staged" if target.address == importer._ring.memory.data_ptr() else "direct"
        if path in paths:
            refused.append(path)
        return read(agent, source._replace(address=64) if path in paths else source, target, copies)

    patch.setattr(Agent, "read", read_elsewhere)
    return refused


def test_a_failing_path_is_given_up_for_the_other_and_tried_again_later(ends, monkeypatch, caplog):
    exporter, importer = ends(path="auto")
    best = pulled(exporter, importer)
    (other,) = {"staged", "direct"} - {best}
    with monkeypatch.context() as patch:
        refused = break_reads(patch, importer, best)
        assert [pulled(exporter, importer) for _ in range(3)] == [other] * 3 and refused == [best]
        for seconds in (30, 60):
            assert f"avoid the {best} path for {seconds} s" in caplog.text
            (rests,) = (peer.rests for peer in importer._paths._peers.values())
            rests[best] = (0, rests[best][1])
            if seconds == 30:
                assert pulled(exporter, importer) == other and refused == [best] * 2
    assert pulled(exporter, importer) == best and not rests and importer.stats().failures == {}


def test_a_path_that_fails_its_trial_is_tried_again_too(ends, monkeypatch):
    monkeypatch.setattr("hisparse.transport.paths.FIRST_REST_SECONDS", 0.05)
    exporter, importer = ends(path="auto")
    with monkeypatch.context() as patch:
        break_reads(patch, importer, "staged")
        assert pulled(exporter, importer) == "direct"
    wait_until(lambda: pulled(exporter, importer) == "staged")


def test_auto_leaves_a_path_that_corrupts_a_chunk(ends, monkeypatch):
    exporter, importer = ends(path="auto")
    best, honest = pulled(exporter, importer), Slot.checksum
    with monkeypatch.context() as patch, pytest.raises(TransferError, match="checksum"):
        ours = importer._ring._slots
        patch.setattr(Slot, "checksum", lambda slot, size: honest(slot, size) + (slot in ours))
        pulled(exporter, importer)
    wait_until(exporter.finished)
    assert {best, pulled(exporter, importer)} == {"staged", "direct"}


@pytest.mark.parametrize(("path", "slots"), [("auto", 4), ("staged", 1), ("direct", 12)])
def test_where_ucx_cannot_read_the_side_channel_carries_the_bytes(
    device, ends, guarded, monkeypatch, path, slots
):
    monkeypatch.setenv("UCX_TLS", "tcp,cuda_copy" if device.type == "cuda" else "tcp")
    exporter, importer = ends(device, path=path, slots=slots)
    rows, keys = noise(90, 4112), noise(30, 999, device=device)
    (whole, pool), new_keys = guarded(90, 4112, device, on_host=True), torch.zeros_like(keys)
    ticket = exporter.offer([Extents.of(rows), Extents.of(keys)])
    (pull := importer.pull(ticket, [Extents.pages(pool, range(90)), Extents.of(new_keys)])).wait()
    assert torch.equal(pool, rows) and torch.equal(new_keys, keys) and (whole[:, 4112:] == GUARD).all()
    assert pull.path == "socket"
    assert_released(exporter, importer, ticket)


def test_an_exporter_of_version_1_is_never_asked_to_send(ends, monkeypatch):
    monkeypatch.setattr(wire, "VERSION", 1)
    exporter, importer = ends()
    with monkeypatch.context() as patch, pytest.raises(TransferError, match="NIXL could not start a READ"):
        break_reads(patch, importer, "staged")
        pulled(exporter, importer)
    wait_until(exporter.finished)
    assert pulled(exporter, importer) == "staged" and set(exporter.stats().failures) == {"connection"}
