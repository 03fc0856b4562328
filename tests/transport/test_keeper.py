"""Renewals, and the questions by which a frozen peer is told from a slow copy."""

import threading
import time

import pytest
from msgspec import structs

from hisparse.transport import wire
from hisparse.transport.extents import Extents
from hisparse.transport.keeper import Keeper
from hisparse.transport.leases import Leases
from hisparse.transport.reader import Reader
from hisparse.transport.settings import TransferSettings
from tests.support import wait_until
from tests.transport.remote import SIZE, Sender
from tests.transport.support import noise


@pytest.fixture
def renewals(monkeypatch):
    """The names in each renewal that an exporter of this process gets."""
    renew, seen = Leases.renew, []
    monkeypatch.setattr(Leases, "renew", lambda leases, names: (renew(leases, names), seen.append(names)))
    return seen


def offer(exporter):
    return exporter.offer([Extents.of(noise(64))])


@pytest.mark.parametrize("ending", ["release", "pause", "close"])
def test_kept_leases_outlive_others_until_they_are_let_go(ends, monkeypatch, ending):
    monkeypatch.setattr(wire, "MAX_RENEWALS", 2)
    exporter, importer = ends(lease_seconds=1)
    kept, keeper = [offer(exporter) for _ in range(3)], importer.keeper
    for ticket in kept:
        keeper.keep(ticket)
    later = offer(exporter)
    assert wait_until(exporter.finished) == [later]
    if ending == "release":
        for ticket in kept:
            keeper.release(ticket)
    elif ending == "pause":
        keeper.renewing = False
    else:
        keeper.close()
    wait_until(lambda: exporter.stats().failures == {"expired": 4} or exporter.finished() is None)


def test_a_lease_is_renewed_once_in_a_third_of_its_time(ends, renewals):
    exporter, importer = ends()
    first, second = offer(exporter), offer(exporter)
    for count, ticket in enumerate((first, second), 1):
        importer.keeper.keep(ticket)
        wait_until(lambda count=count: len(renewals) == count)
    time.sleep(0.3)
    assert renewals == [[first.lease], [second.lease]]


@pytest.mark.parametrize("obstacle", ["secret", "version"])
def test_a_lease_is_not_renewed_without_the_secret_or_at_an_older_exporter(ends, monkeypatch, obstacle):
    if obstacle == "version":
        monkeypatch.setattr(wire, "VERSION", 1)
    exporter, importer = ends(lease_seconds=0.6, receiver={"secret": "other"} if obstacle == "secret" else {})
    importer.keeper.keep(ticket := offer(exporter))
    assert wait_until(exporter.finished) == [ticket]
    assert set(exporter.stats().failures) == {"expired", "refused" if obstacle == "secret" else "connection"}


def test_a_peer_that_is_not_allowed_is_not_contacted(ends):
    exporter, _ = ends()
    keeper = Keeper(structs.replace(TransferSettings(), allowed_peers=("::1",)))
    keeper.decline(offer(exporter))
    time.sleep(0.2)
    assert exporter.finished() == []


def test_a_slow_copy_is_no_silence(ends, renewals, monkeypatch):
    (exporter, importer), read, allowed = ends(), Reader.read, threading.Event()
    monkeypatch.setattr(Reader, "read", lambda *arguments: (allowed.wait(60), read(*arguments)))
    pull = importer.pull(offer(exporter), [Extents.of(noise(64))])
    wait_until(lambda: len(renewals) > 5 and not importer.keeper.silences())
    allowed.set()
    pull.wait()


def test_a_slow_copy_from_an_older_exporter_counts_no_failure_there(ends, monkeypatch):
    monkeypatch.setattr(wire, "VERSION", 1)
    monkeypatch.setattr("hisparse.transport.keeper._ROUND_SECONDS", 0.5)  # Time enough for the greeting.
    (exporter, importer), read = ends(), Reader.read
    monkeypatch.setattr(Reader, "read", lambda *arguments: (time.sleep(0.8), read(*arguments)))
    importer.pull(exporter.offer([Extents.of(noise(1))]), [Extents.of(noise(1))]).wait()
    assert exporter.stats().failures == {}


def test_a_frozen_peer_is_silent_until_it_wakes_and_a_withdrawn_pull_leaves_its_lease(ends, remote):
    (_, importer), peer, target = ends(), remote(Sender), [Extents.of(noise(SIZE))]
    ticket = peer.offer(0)
    peer.freeze()
    pull = importer.pull(ticket, target)
    wait_until(lambda: ticket.address in importer.keeper.silences())
    importer.keeper.keep(ticket), pull.withdraw()
    wait_until(lambda: pull.settled)
    peer.thaw()
    wait_until(lambda: not importer.keeper.silences())
    importer.pull(ticket, target).wait()
    assert importer.stats().failures == {}
