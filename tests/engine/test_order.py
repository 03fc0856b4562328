"""The order of admission, with transfers that end when the test says so."""

import itertools
from types import SimpleNamespace

import pytest

from hisparse.cache import shipping
from hisparse.engine import imports
from hisparse.errors import TransferError
from hisparse.transport.wire import Ticket
from tests.engines import EXACT, assert_nothing_leaked, finish, tokens
from tests.support import random_tokens

LONG = random_tokens(700)


class Decoder:
    """An engine whose importer moves nothing. Requests have names, and `admitted` lists them in order."""

    def __init__(self, engine):
        self.engine, self.results, self.pulls, self.admitted = engine, {}, {}, []
        engine._imports.importer = SimpleNamespace(
            pull=self._pull, decline=lambda ticket: None, close=lambda: None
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
        return self.pulls.setdefault(ticket.lease, pull)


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
