"""Snapshots of an engine's blocks in the host pool. tests/in_vllm has vLLM's scheduler choose them."""

from types import SimpleNamespace

import pytest
import torch

from hisparse.kernels.backend import kernels_for
from hisparse.metrics import tally
from hisparse.offload.guest import Orders
from hisparse.offload.guest.conversations import Blocks, Conversations
from hisparse.offload.guest.copies import Copies
from hisparse.offload.prefixes import extend_hashes
from tests.offload.host_engine import HostEngine
from tests.support import REAL_ROWS, random_tokens, small_layout

LAYOUT, PARTS = small_layout(kv_format="fp8", **REAL_ROWS), 4


class Remembering(HostEngine):
    def __init__(self, device):
        super().__init__(LAYOUT, device, kernels_for(device), tokens=4096, hot_rows=64)
        self.rows.parts = PARTS
        self.conversations = Conversations(
            self.ledger,
            self.block_bytes,
            PARTS,
            lambda pages, kept: self.conversations.index.make_room(pages),
        )
        self.text, self.copies = random_tokens(4096), Copies(self.rows)

    def copy(self):
        self.conversations.add_copies(orders := Orders(None, {}))
        self.copies.start(orders), self.copies.finish(orders)
        return orders

    def hashes(self, pages):
        extend_hashes(hashes := [], self.text[: pages * 256], 256)
        return hashes

    def new_blocks(self, pages):
        """They hold random bytes."""
        parts = [
            block * PARTS + part for block in self.blocks.take(pages // PARTS + 1) for part in range(PARTS)
        ]
        return Blocks(parts[:pages], self.blocks.take(2))

    def contents(self, blocks):
        return self.rows.blocks(True)[blocks.history].cpu(), self.rows.blocks(False)[blocks.windows].cpu()

    def save(self, name, blocks):
        hashes = self.hashes(len(blocks.history))
        self.conversations.begin(name, hashes, 256 * len(hashes) + 1, 0)
        self.conversations.save(name, hashes, blocks, early=True)
        return self.copy()

    def restore(self, first_page, blocks):
        snapshot = self.conversations.index.find(self.hashes(len(blocks.history)))
        self.conversations.restore(snapshot, first_page, blocks)
        self.copy()
        return snapshot


@pytest.mark.long_except("-3")
@pytest.mark.parametrize("held", [0, 3, 10])
def test_a_conversation_comes_back_from_two_snapshots_into_other_blocks(device, held):
    engine = Remembering(device)
    engine.rows.warm()
    engine.rows.meter.publish(), engine.rows.meter.wait()
    assert engine.rows.meter.restore_seconds == 0 and engine.is_exact({"a": 12 * 256}, 0)
    old = engine.new_blocks(12)
    history, windows = engine.contents(old)
    engine.save("a", Blocks(old.history[:9], engine.blocks.take(2)))
    engine.rows.blocks(True)[old.history[:9]] = 0  # The second snapshot must take these from the first.
    engine.save("a", old)
    written = engine.written["a"]
    engine.release("a")
    engine.blocks.give_back(engine.take_all_blocks())

    new = engine.new_blocks(12)
    untouched = engine.contents(new)[0][:held]
    snapshot = engine.restore(held, new)
    assert torch.equal(engine.contents(new)[0], torch.cat([untouched, history[held:]]))
    assert torch.equal(engine.contents(new)[1], windows)
    engine.resume("b", snapshot.rows, written)
    assert engine.is_exact({"b": 40}, 0) and engine.is_exact({"b": 1}, 1)
    engine.rows.meter.publish(), engine.rows.meter.wait()
    assert engine.rows.meter.restore_seconds > 0

    engine.release("b")
    engine.conversations.forget_all()
    assert not engine.ledger.host.references.any()


def test_a_snapshot_for_which_there_is_no_room_leaves_nothing(device):
    engine = Remembering(device)
    assert engine.is_exact({"a": 512}, 0)
    taken = engine.ledger.host.allocate(engine.ledger.host.free_pages - 1)
    engine.save("a", engine.new_blocks(2))
    assert engine.conversations.index.conversations == 0
    engine.release("a"), engine.ledger.host.free(taken)
    assert not engine.ledger.host.references.any()


def test_a_snapshot_that_is_evicted_within_its_step_is_not_saved(device):
    engine = Remembering(device)
    assert engine.is_exact({"a": 512, "b": 512}, 0)
    engine.save("a", engine.new_blocks(2))
    host, conversations = engine.ledger.host, engine.conversations
    host.allocate(host.free_pages)
    conversations.forget_all()  # So there is room for just one.
    for seed, name in enumerate("ab"):
        engine.text, blocks = random_tokens(512, seed), engine.new_blocks(2)
        conversations.begin(name, engine.hashes(2), 513, 0)
        conversations.save(name, engine.hashes(2), blocks)
    assert {block for save in engine.copy().late_saves for block in save.blocks} == {
        *blocks.history,
        *blocks.windows,
    }


def test_windows_are_not_saved_early_in_the_step_that_begins_their_request(device):
    engine = Remembering(device)
    assert engine.is_exact({"a": 512}, 0)
    orders = engine.save("a", blocks := engine.new_blocks(2))
    assert [save.blocks for save in orders.early_saves + orders.late_saves] == [*blocks]
    assert len(orders.late_saves) == 1


@pytest.mark.parametrize(("runs_now", "evicted"), [(False, False), (False, True), (True, False)])
def test_a_step_awaits_a_restore_only_if_it_reads_the_blocks_or_may_write_the_pages(
    device, runs_now, evicted
):
    engine = Remembering(device)
    assert engine.is_exact({"a": 512}, 0)
    engine.save("a", engine.new_blocks(2))
    snapshot = engine.conversations.index.find(engine.hashes(2))
    if evicted:
        engine.conversations.forget_all()
    engine.conversations.restore(snapshot, 0, engine.new_blocks(2), runs_now)
    orders = engine.copy()
    assert (len(orders.restores), len(orders.background_restores)) == (
        (2, 0) if runs_now or evicted else (0, 2)
    )


@pytest.mark.parametrize("awaits", [False, True])
def test_ranks_meet_before_they_read_a_snapshot_and_before_its_pages_can_be_written(device, awaits):
    engine, events = Remembering(device), []
    assert engine.is_exact({"a": 512}, 0)
    saves = engine.save("a", engine.new_blocks(2)).late_saves
    copies = Copies(engine.rows, lambda: events.append(bool(engine.rows.meter.state_bytes_in)))
    orders = Orders(None, {}, restores=saves) if awaits else Orders(None, {}, background_restores=saves)
    copies.start(orders), events.append("forward"), copies.finish(orders)
    assert events == ([False, True, "forward"] if awaits else [False, "forward", True])


def test_the_pools_are_reported_now_and_then_while_a_request_runs_and_at_once_when_none_does(monkeypatch):
    engine, now = Remembering(torch.device("cpu")), [100.0]
    monkeypatch.setattr(tally, "time", SimpleNamespace(monotonic=lambda: now[0]))
    pools = tally.PoolTally(engine.ledger, engine.conversations)

    def resumes_after(seconds):
        engine.conversations.resumes += 1
        now[0] += seconds
        return pools.read(0, 0, 0).get("hisparse_resumes_total")

    engine.ledger.admit("a", 256, True)
    assert [resumes_after(seconds) for seconds in (0, 0.1, 0.1, 0.1, 0)] == [
        {"": 1},
        None,
        None,
        {"": 3},
        None,
    ]
    engine.ledger.release("a")
    assert resumes_after(0) == {"": 2}
