"""The order of admission, with transfers that end when the test says so."""

import itertools
import sys
from types import SimpleNamespace

import pytest

from hisparse.cache import shipping
from hisparse.engine import imports
from hisparse.errors import TransferError
from hisparse.transport.stats import TransferStats
from hisparse.transport.wire import Ticket
from tests.engines import EXACT, assert_nothing_leaked, finish, tokens
from tests.support import ROOT, random_tokens

LONG = random_tokens(700)
FIRST_PEER = ("127.0.0.1", 1)


class Decoder:
    """An engine whose importer moves nothing. Requests have names, and `admitted` lists them in order."""

    def __init__(self, engine):
        self.engine, self.results, self.pulls, self.admitted = engine, {}, {}, []
        self.silences, self.declined = {}, []
        engine._imports.importer = SimpleNamespace(
            pull=self._pull,
            decline=self.declined.append,
            give_up=self.declined.append,
            close=lambda: None,
            stats=TransferStats,
            settings=engine.settings.transfer,
            keeper=SimpleNamespace(keep=lambda ticket: None, silences=self.silences.copy),
        )
        admit = engine.cache.admit

        def record(request_id, *arguments):
            self.admitted.append(list(self.results)[request_id])
            admit(request_id, *arguments)

        engine.cache.admit = record

    def submit(self, name, prompt=(5, 6), new=2, peer=None, **options):
        ticket = peer and Ticket(host="127.0.0.1", port=peer, worker="worker", lease=name)
        self.results[name] = self.engine.submit(list(prompt), tokens(new), ticket=ticket, **options)

    def step(self, count=1):
        for _ in range(count):
            self.engine.step()

    def end(self, name, fault=None, settled=True):
        pull = self.pulls[name]
        pull.done, pull.settled, pull.error = True, settled, fault and TransferError(fault, fault)

    def finish(self):
        """From now on, transfers end at once."""
        for _ in range(100):
            for name in [name for name, pull in self.pulls.items() if not pull.done]:
                self.end(name)
            self.step()
            if not self.engine.unfinished:
                assert_nothing_leaked(self.engine)
                return self.admitted
        pytest.fail("the engine hangs")

    def _pull(self, ticket, targets, label, skip):
        for target in targets:
            for start, size in zip(target.starts, target.sizes, strict=True):
                target.memory[start : start + size] = 0
        pull = SimpleNamespace(done=False, settled=False, error=None, note=bytes(4), cancel=lambda: None)
        pull.claimed, pull.withdraw = False, lambda: self.end(ticket.lease, "cancelled")
        self.pulls[ticket.lease] = pull
        return pull


@pytest.fixture
def decoder(engine):
    return lambda **changes: Decoder(engine(**EXACT | {"prefix_interval": 0} | changes))


@pytest.fixture
def tight(decoder):
    """Makes decoders whose host pool takes an import of `LONG`, and so many short ones beside it."""
    cache = decoder().engine.cache
    long, short = (shipping.blank_pages(cache, length) + 1 for length in (len(LONG), 2))
    return lambda beside=0: decoder(host_bytes=(long + beside * short) * cache.layout.host_page_bytes)


@pytest.mark.parametrize("endings", [*itertools.permutations("abd")], ids="".join)
def test_imports_failed_imports_and_plain_requests_start_in_order_of_arrival(decoder, endings):
    decoder = decoder()
    for name in "abcde":
        decoder.submit(name, peer=1 if name in endings else None)
    decoder.step()
    for name in endings:
        decoder.end(name, "checksum" if name == "b" else None)
        decoder.step()
    assert decoder.finish() == [*"abcde"]


def test_an_import_that_waits_for_a_free_pull_keeps_its_place(decoder, monkeypatch):
    monkeypatch.setattr(imports, "MAX_PULLS", 1)
    decoder = decoder()
    decoder.submit("low", peer=1)
    decoder.step()
    decoder.submit("high", peer=1, priority=1), decoder.submit("plain", priority=1)
    decoder.step(2)
    assert decoder.finish() == ["high", "plain", "low"]


def test_a_late_import_holds_up_neither_running_nor_more_urgent_requests(decoder):
    decoder = decoder()
    decoder.submit("running", new=4), decoder.submit("late", peer=1), decoder.submit("behind")
    decoder.step()
    decoder.submit("urgent", priority=1)
    decoder.step(3)
    assert [name for name, result in decoder.results.items() if result.finish_reason] == ["running", "urgent"]
    decoder.engine.abort(decoder.results["late"].id)
    decoder.step()
    assert decoder.admitted == ["running", "urgent", "behind"]


@pytest.mark.parametrize("delay", [0, 8])
def test_no_snapshot_passes_an_import_whose_memory_a_running_request_will_free(tight, delay):
    decoder = tight(beside=1)
    decoder.submit("running", new=5), decoder.submit("short", peer=1)
    decoder.step()
    decoder.submit("long", LONG, peer=1, priority=1)
    decoder.step(delay)
    decoder.end("short")
    decoder.step(2)
    assert decoder.finish() == ["running", "long", "short"]


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("holder", ["aborted import", "lease"])
def test_no_snapshot_passes_an_import_whose_memory_a_transfer_will_free(tight, holder, delay):
    decoder = tight(beside=1)
    decoder.submit("holder", **({"export": True} if holder == "lease" else {"peer": 1}))
    decoder.step()
    decoder.submit("short", peer=1)
    decoder.step()
    decoder.engine.abort(decoder.results["holder"].id)
    decoder.end("short")
    decoder.submit("long", LONG, peer=1, priority=1)
    decoder.step(delay)
    if holder == "lease":
        decoder.engine.revoke(decoder.results["holder"].ticket)
    else:
        decoder.end("holder", "cancelled")
    assert decoder.finish()[-2:] == ["long", "short"]


@pytest.mark.parametrize("endings", ["ab", "ba"])
def test_snapshots_that_must_pass_an_import_do_so_in_order(tight, endings):
    decoder = tight()
    decoder.submit("a", peer=1), decoder.submit("b", peer=1)
    decoder.step()
    decoder.submit("long", LONG, peer=1, priority=1)
    for name in endings:
        decoder.end(name)
        decoder.step(2)
    assert decoder.finish() == ["a", "b", "long"] and not decoder.results["long"].transfer_error


def test_a_read_that_hangs_past_its_timeout_keeps_no_snapshot_waiting(tight):
    decoder = tight()
    decoder.submit("hung", peer=1), decoder.submit("short", peer=2)
    decoder.step()
    decoder.submit("long", LONG, peer=2, priority=1)
    decoder.end("hung", "timeout", settled=False), decoder.end("short")
    decoder.step()
    assert decoder.admitted == ["short"]


def test_a_frozen_peer_costs_one_timeout_however_many_of_its_imports_are_queued(decoder, monkeypatch):
    monkeypatch.setattr(imports, "MAX_PULLS", 1)
    decoder = decoder()
    for name, peer in {"a": 1, "b": 1, "c": 1, "plain": None, "healthy": 2}.items():
        decoder.submit(name, peer=peer)
    decoder.step()
    decoder.end("a", "timeout")
    decoder.step()
    assert decoder.admitted == ["a", "b", "c", "plain"] and list(decoder.pulls) == ["a", "healthy"]
    assert "timed out" in decoder.results["c"].transfer_error
    decoder.end("healthy")
    finish(decoder.engine)
    assert decoder.results["healthy"].transfer_error is None


@pytest.mark.parametrize("claimed", [False, True])
def test_others_pass_a_frozen_peers_imports_which_go_on_in_order_when_it_wakes(decoder, monkeypatch, claimed):
    monkeypatch.setattr(imports, "MAX_PULLS", 2)
    decoder = decoder()
    for name, peer in {"a": 1, "b": 1, "c": 1, "aborted": 1, "healthy": 2, "plain": None}.items():
        decoder.submit(name, peer=peer)
    decoder.step()
    decoder.pulls["a"].claimed, decoder.silences[FIRST_PEER] = claimed, 5
    decoder.step()
    decoder.submit("d", peer=1), decoder.engine.abort(decoder.results["aborted"].id)
    decoder.end("healthy")
    decoder.step()
    assert decoder.admitted == ["healthy", "plain"] and decoder.pulls["a"].done != claimed
    decoder.silences.clear()
    decoder.submit("later")
    assert decoder.finish()[2:] == [*"abcd", "later"]
    assert not any(result.transfer_error for result in decoder.results.values())
    assert [ticket.lease for ticket in decoder.declined] == ["aborted"]


@pytest.mark.parametrize("peer", [2, None], ids=["import", "plain"])
def test_a_frozen_peers_claimed_import_soon_yields_its_memory_to_a_request_that_lacks_it(tight, peer):
    decoder = tight()
    decoder.submit("frozen", LONG, peer=1)
    decoder.step()
    decoder.pulls["frozen"].claimed, decoder.silences[FIRST_PEER] = True, 1
    decoder.submit("other", LONG, peer=peer)
    decoder.step(3)
    assert not decoder.pulls["frozen"].done and decoder.engine.metrics().blocked_by == "host"
    decoder.silences[FIRST_PEER] = 3
    decoder.step()
    assert decoder.admitted == ["other"] if peer is None else "other" in decoder.pulls
    decoder.silences[FIRST_PEER] = 20
    assert sorted(decoder.finish()) == ["frozen", "other"]
    assert decoder.results["frozen"].transfer_error == "20 s passed while waiting for the peer"
    assert decoder.results["other"].transfer_error is None


def test_an_idle_worker_whose_own_leases_hold_memory_renews_no_others(decoder):
    """Or two workers whose imports each wait for the other's memory would wait for ever."""
    decoder = decoder()
    keeper = decoder.engine._imports.importer.keeper
    decoder.submit("lease", export=True), decoder.submit("running", new=3)
    decoder.step(2)
    assert keeper.renewing
    decoder.step(3)
    assert not keeper.renewing
    decoder.engine.revoke(decoder.results["lease"].ticket)
    decoder.step()
    assert keeper.renewing


def calls_in(work):
    """Of the product's own functions."""
    made, source = itertools.count(), str(ROOT / "hisparse")
    sys.setprofile(
        lambda frame, event, _: event == "call" and source in frame.f_code.co_filename and next(made)
    )
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(made)


def test_an_import_takes_no_more_calls_in_a_queue_that_is_ten_times_as_long(decoder):
    """They arrive in batches and then wait, as behind long requests, since nothing is scheduled."""
    decoder, names = decoder(host_bytes=1 << 26), map(str, itertools.count())

    def submit():
        for name in itertools.islice(names, imports.MAX_PULLS):
            decoder.submit(name, peer=1)

    def arrive():
        list(decoder.engine._imports.advance(False))
        for name in decoder.pulls:
            decoder.end(name)

    submitting, arriving = ([calls_in(work) for _ in range(12)] for work in (submit, arrive))
    assert len(decoder.engine._scheduler.waiting) == 11 * imports.MAX_PULLS
    assert max(submitting[2:]) <= submitting[1] and max(arriving[3:]) <= arriving[2]
