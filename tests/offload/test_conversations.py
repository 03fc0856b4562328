"""Snapshots of an engine's blocks in the host pool. tests/in_vllm has vLLM's scheduler choose them."""

import pytest
import torch

from hisparse.kernels.backend import kernels_for
from hisparse.offload.guest.conversations import Blocks, Conversations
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
        self.text = random_tokens(4096)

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
        self.conversations.begin(name, hashes, 0)
        self.conversations.save(name, hashes, blocks)
        self.rows.save(self.conversations.take_copies()[1])

    def restore(self, first_page, blocks):
        snapshot = self.conversations.index.find(self.hashes(len(blocks.history)))
        self.conversations.restore(snapshot, first_page, blocks)
        self.rows.restore(self.conversations.take_copies()[0])
        return snapshot


@pytest.mark.long_except("-3")
@pytest.mark.parametrize("held", [0, 3, 10])
def test_a_conversation_comes_back_from_two_snapshots_into_other_blocks(device, held):
    engine = Remembering(device)
    assert engine.is_exact({"a": 12 * 256}, 0)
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
        conversations.begin(name, engine.hashes(2), 0)
        conversations.save(name, engine.hashes(2), blocks)
    assert {block for save in conversations.take_copies()[1] for block in save.blocks} == {
        *blocks.history,
        *blocks.windows,
    }
