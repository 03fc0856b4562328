"""The history's manager over vLLM's block pool, at V4-Flash's sizes and with no model."""

from hashlib import sha256
from itertools import accumulate
from types import SimpleNamespace

import pytest
from vllm.v1.core.block_pool import BlockPool

from hisparse import load_layout
from hisparse.offload.guest import GuestSettings, Orders, Plan
from hisparse_vllm.manager import HistoryManager
from hisparse_vllm.selector import parts_of

PAGE, LONGEST = 256, 512


class History:
    def __init__(self, blocks, offload="auto"):
        settings = GuestSettings(host_pool_gib=20, offload=offload)
        plan = Plan.of(load_layout("deepseek-v4-flash"), settings, 64, LONGEST * PAGE, 1)
        params = HistoryManager.Params(
            plan=plan, block_bytes=870_912, history_bytes=216_000, parts=4, window_blocks=0, open_groups=()
        )
        group = SimpleNamespace(
            manager_config=SimpleNamespace(params=params), dcp_sharded=False, block_size=PAGE
        )
        self.pool = BlockPool(blocks, True, PAGE)
        self.manager = HistoryManager(
            group, self.pool, enable_caching=True, kv_cache_group_id=0, scheduler_block_size=PAGE
        )
        self.ledger = self.manager.ledger

    def hits(self, pages):
        found = self.manager.find_longest_cache_hit(
            hashes(pages), len(pages) * PAGE, [0], self.manager.block_pool, PAGE, None, PAGE
        )
        return found[0][0]

    def schedule(self, name, pages):
        """A step of a whole prompt, with a value for each page. Returns its hits, or None if it must wait."""
        manager, tokens, hits = self.manager, len(pages) * PAGE, self.hits(pages[:-1])
        manager.new_step_starts()
        cached = len(hits) * PAGE
        if (
            manager.get_num_blocks_to_allocate(name, tokens, hits, cached, cached)
            > self.pool.get_num_free_blocks()
        ):
            return None
        manager.add_local_computed_blocks(name, hits, cached, 0)
        manager.allocate_new_blocks(name, tokens, tokens)
        request = SimpleNamespace(
            request_id=name, block_hashes=hashes(pages), shared_prefix_boundary=0, num_prompt_tokens=tokens
        )
        manager.cache_blocks(request, tokens, replay_boundaries=())
        self.orders = Orders.for_step(self.ledger, {name: cached}, {name: tokens - cached}, [name])
        return len(hits)


def hashes(pages):
    return [*accumulate(pages, lambda last, page: sha256(last + repr(page).encode()).digest(), initial=b"")][
        1:
    ]


def loaded_pages(orders):
    return sum(fill.from_host.shape[1] for fill in orders.placement.fills)


def prompt(name):
    return [(name, page) for page in range(LONGEST)]


@pytest.mark.parametrize("offload", ["auto", "always"])
def test_a_prefix_too_scattered_for_the_pool_is_computed_again(offload):
    """Each turn drops the last one's final page, so its pages begin a new block."""
    history, conversation, hits = History(1 + LONGEST // 4 + 16 + 4, offload), [], []
    for turn in range(200):
        conversation += [(turn, 0), (turn, 1)]
        pages = [*conversation, "reasoning"]
        hits.append(history.schedule("turn", pages))
        if hits[-1] is None:
            assert history.schedule("turn", pages) == 0
        history.manager.free("turn")
    assert hits.count(None) == 2 and hits[-1] == 398


def test_resident_pages_give_way_to_cached_prefixes_and_those_to_more_requests():
    history = History(2000)
    history.schedule("old", prompt("old"))
    assert history.ledger.requests["old"].resident == LONGEST
    history.manager.free("old")
    for name in "abcd":
        assert history.schedule(name, prompt(name)) == 0
    for _ in range(100):
        history.ledger.promote()
    assert len(history.hits(prompt("old"))) == LONGEST
    assert sum(request.resident for request in history.ledger.requests.values()) > LONGEST
    more = [history.schedule(name, prompt(name)) for name in "efghijklmn"]
    assert more == [0] * 9 + [None]  # 148 blocks each.
    assert len(history.hits(prompt("old"))) < LONGEST


def test_a_session_that_resumes_loads_only_its_last_page_again():
    history = History(2000)
    history.schedule("a", prompt("a"))
    orders = Orders.for_step(history.ledger, {"a": LONGEST * PAGE - 9}, {"a": 5}, ["a"])
    assert loaded_pages(orders) == 1


def test_requests_with_one_prefix_load_none_of_it_while_the_gpu_has_it():
    history, shared = History(8000), prompt("shared")[:500]
    for names in ("abc", "de"):
        for name in names:
            assert history.schedule(name, [*shared, name, name]) == 500 * (name != "a")
            assert history.ledger.requests[name].resident == 502 and loaded_pages(history.orders) == 0
        for name in names:
            history.manager.free(name)
        assert history.pool.get_num_free_blocks() == 7999


def test_a_request_takes_its_rows_back_though_no_block_is_empty():
    history = History(2 * (512 + 128) + 16 + 512)
    for name in "ab":
        history.schedule(name, prompt(name))
        history.manager.free(name)
    history.pool.get_new_blocks(15 + 512 - 16)
    history.manager.block_pool.get_num_free_blocks = lambda: 0  # No reserve for prefixes.
    for name in "ab":
        assert history.schedule(name, prompt(name)) == LONGEST - 1
        assert history.ledger.requests[name].resident == LONGEST and loaded_pages(history.orders) == 0


@pytest.mark.parametrize(("new_pages", "loaded"), [(2, 0), (6, 0), (7, 400)])
def test_a_turn_waits_for_the_rows_that_the_gpu_has_lost_only_if_it_is_long(new_pages, loaded):
    history, before = History(2000), prompt("old")[:500]
    history.schedule("old", before)
    history.manager.free("old")
    history.pool.free_blocks(history.pool.get_new_blocks(1999 - 125 - 100))  # 100 pages keep their rows.
    history.manager.prompt_tokens = (500 + new_pages) * PAGE
    assert history.schedule("turn", [*before, "the first chunk"]) == 500
    request = history.ledger.requests["turn"]
    # The step's own promotion brings 32.
    assert (request.resident, loaded_pages(history.orders)) == ((501, 400) if loaded else (132, 32))
    for _ in range(12):
        history.ledger.promote()
    assert not request.has_hot_buffer


def test_the_rows_of_a_finished_request_go_after_empty_blocks_and_before_any_cached_prefix():
    history = History(2000)
    history.schedule("old", prompt("old"))
    history.manager.free("old")
    history.pool.free_blocks(history.pool.get_new_blocks(1999 - 128 - 400))
    history.manager.prompt_tokens = 2 * LONGEST * PAGE  # A long turn loads all that the GPU has lost.
    assert history.schedule("new", prompt("old")) == LONGEST - 1
    assert loaded_pages(history.orders) == LONGEST - 1 - 400
    assert history.ledger.requests["new"].reclaimed.sum() == 400


@pytest.mark.parametrize("queries", [1, 2, 3, 8])
def test_a_batch_is_scanned_in_at_most_three_aligned_parts_and_the_last_is_the_smallest(queries):
    for requests in range(1, 1025):
        parts = [range(requests)[part] for part in parts_of(requests, queries)]
        assert [request for part in parts for request in part] == [*range(requests)]
        assert len(parts) <= 3 and len(parts[-1]) == min(map(len, parts)) > 0
        assert not any(part.start % 4 for part in parts)
