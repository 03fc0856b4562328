"""Where requests leave snapshots, and which of them last."""

from types import SimpleNamespace

import numpy as np
import pytest

from hisparse.offload.bookmarks import Bookmarks
from hisparse.offload.host_pages import HostPages
from hisparse.offload.prefixes import PrefixIndex, extend_hashes
from hisparse.offload.request import Snapshot

PAGE, TEXT, NONE = 10, [*range(200)], np.empty(0, dtype=np.int64)


class Shelf:
    """Every request has the same text, of 10 tokens to a page. The interval is 8 pages."""

    def __init__(self):
        geometry = SimpleNamespace(layout=SimpleNamespace(page_tokens=PAGE))
        self.index = PrefixIndex(SimpleNamespace(geometry=geometry, host=HostPages(1)), lambda snapshot: None)
        self.bookmarks = Bookmarks(self.index, PAGE, interval=8)
        self.hashes = []
        extend_hashes(self.hashes, TEXT, PAGE)

    def begin(self, name, prompt_tokens, start=0):
        self.bookmarks.begin(name, self.hashes[: (prompt_tokens - 1) // PAGE], prompt_tokens, start)

    def reach(self, name, *edges):
        for edge in edges:
            if self.bookmarks.wants(name, edge) and not self.bookmarks.shares(name, self.hashes[:edge]):
                self.bookmarks.add(name, self.hashes[:edge], Snapshot(edge * PAGE, NONE, [], NONE, self))

    @property
    def edges(self):
        return [edge for edge, key in enumerate(self.hashes, 1) if key in self.index]


@pytest.mark.parametrize(("prompt_tokens", "ends"), [(115, [11]), (110, [10, 11])])
def test_intervals_the_prompts_end_and_the_replys_last_page_stay(prompt_tokens, ends):
    shelf = Shelf()
    shelf.begin("a", prompt_tokens)
    assert [shelf.bookmarks.next_lasting("a", edge) for edge in (0, 8, 11)] == [8, ends[0], 16]
    shelf.reach("a", *range(1, 20))
    assert shelf.edges == [8, *ends, 16, 19]


@pytest.mark.parametrize("start", [0, 40])
def test_a_reply_leaves_the_snapshot_at_which_another_prompt_ends(start):
    shelf = Shelf()
    shelf.begin("a", 25)
    shelf.reach("a", 1, 2, 3, 4)
    shelf.begin("b", 45, start)
    shelf.reach("b", *range(start // PAGE + 1, 5))
    shelf.reach("a", 5, 6)
    assert shelf.edges == [2, 4, 6]


def test_a_reply_that_is_interrupted_still_replaces_its_own_snapshots():
    shelf = Shelf()
    shelf.begin("a", 25)
    shelf.reach("a", 1, 2, 3)
    shelf.begin("a", 25, start=37)
    shelf.reach("a", 4)
    assert shelf.edges == [2, 4]


def test_a_reply_leaves_the_snapshot_that_another_has_made_in_place_of_its_evicted_one():
    shelf = Shelf()
    shelf.begin("a", 25), shelf.begin("b", 25)
    shelf.reach("a", 3)
    shelf.index.evict()
    shelf.reach("b", 3)
    shelf.reach("a", 4)
    assert shelf.edges == [3, 4]


def test_snapshots_that_only_lend_are_of_one_conversation_and_go_without_a_trace():
    shelf = Shelf()
    for edge, tokens in ((2, 25), (3, 30), (3, 35), (5, 55)):
        shelf.index.add(shelf.hashes[:edge], Snapshot(tokens, NONE, [], NONE, shelf))
    assert (shelf.index.conversations, shelf.edges) == (1, [3])
    assert shelf.index.lender(shelf.hashes[:4])[0].tokens == 55
    shelf.index.find(shelf.hashes)
    left = []
    while shelf.index.evict():
        left.append((shelf.index.conversations, shelf.index.known_pages(shelf.hashes)))
    assert left == [(1, 5), (1, 5), (1, 3), (0, 0)]
