"""GPU memory that admission does not need enlarges hot buffers, until a request needs it."""

import pytest
import torch

from hisparse.kernels.backend import kernels_for
from tests.caches import GLM, read_everything, tight_cache
from tests.driver import Driver
from tests.offload.host_engine import HostEngine
from tests.offload.test_guest import LAYOUT, traffic

PAGE = 256


def engine_with(device, blocks, kernels=None, **options):
    """Request "a" has 12 pages. Of `blocks`, its slot tables take one, and each bank takes one."""
    options = {"offload": "auto", "hot_rows": 64, "tokens": 16 * PAGE, "requests": 5} | options
    engine = HostEngine(LAYOUT, device, kernels or kernels_for(device), blocks=1 + blocks, **options)
    engine.prefill("a", 12 * PAGE - 200)
    return engine


def decode(engine, steps, *names):
    assert all(engine.is_exact(dict.fromkeys(names, 1), len(names)) for _ in range(steps))


def holdings(engine, name):
    """Its resident pages and borrowed banks."""
    request = engine.ledger.requests[name]
    return request.resident, len(request.borrowed)


def test_a_decode_trades_resident_pages_for_a_bank_in_each_step(backend):
    engine = engine_with(backend[0], 7, backend[1])
    seen = [holdings(engine, "a")]
    for _ in range(4):
        decode(engine, 1, "a")
        seen.append(holdings(engine, "a"))
    assert seen == [(5, 0), (4, 1), (3, 2), (2, 3), (2, 3)]
    engine.release("a")
    assert engine.blocks.free_blocks() == 7


@pytest.mark.parametrize(("lines", "misses"), [(4, False), (1, True)])
def test_rows_that_one_bank_cannot_hold_stop_missing_if_lines_are_free(device, lines, misses):
    engine = engine_with(device, 5, requests=lines)
    k = LAYOUT.top_k
    sweeps = iter((torch.arange(1 << 12) % 160 + 300).int().view(-1, 1, 1, k).expand(-1, 2, -1, -1))
    engine.select = lambda _: next(sweeps)
    decode(engine, 3 * 160 // k, "a")
    before = traffic(engine.rows)[0]
    decode(engine, 160 // k, "a")
    reads = traffic(engine.rows)[0] - before
    assert reads.hits + reads.misses == 2 * 160 and (reads.misses > 100 if misses else reads.misses == 0)


def test_the_engine_gets_all_of_it_back_at_once(device):
    engine = engine_with(device, 6)
    decode(engine, 5, "a")
    assert holdings(engine, "a") == (1, 3)
    taken = engine.take_all_blocks()
    assert len(taken) == 4 and holdings(engine, "a") == (0, 0)
    decode(engine, 3, "a")
    engine.blocks.give_back(taken)
    decode(engine, 5, "a")
    assert holdings(engine, "a") == (1, 3)


def test_new_requests_take_the_lines_that_were_lent(device):
    engine = engine_with(device, 9, requests=3)
    decode(engine, 4, "a")
    for name, borrowed in (("b", 2), ("c", 1)):
        assert holdings(engine, "a")[1] == borrowed
        assert engine.is_exact({"a": 1, name: 30}, 1)
    decode(engine, 2, "a", "b", "c")
    assert holdings(engine, "a")[1] == 0


def test_a_prompt_that_fits_stays_whole_at_the_cost_of_banks(device):
    engine = engine_with(device, 7)
    decode(engine, 4, "a")
    for pages, left in ((1, (1, 3)), (2, (0, 2)), (3, (0, 1)), (4, (0, 0))):
        assert engine.is_exact({"a": 1, "b": PAGE}, 1)
        assert holdings(engine, "b") == (pages, 0) and holdings(engine, "a") == left


def test_a_prompt_that_is_partly_spilled_neither_borrows_nor_pays(device):
    engine = engine_with(device, 7)
    assert engine.is_exact({"a": 100}, 0) and holdings(engine, "a") == (5, 0)


def test_the_longer_history_borrows_first(device):
    engine = engine_with(device, 16)
    assert engine.is_exact({"b": 4 * PAGE - 100}, 0)
    taken = engine.take_all_blocks()
    seen = []
    for block in taken[:5]:
        engine.blocks.give_back([block])
        decode(engine, 1, "a", "b")
        seen.append((holdings(engine, "a")[1], holdings(engine, "b")[1]))
    # The shorter has under a third of the rows. The fifth block finds no free line.
    assert seen == [(1, 0), (2, 0), (3, 0), (3, 0), (3, 0)]


def test_once_all_fits_the_pages_come_back_and_the_banks_go(device):
    engine = engine_with(device, 13)
    taken = engine.take_all_blocks()
    engine.blocks.give_back(taken[:4])
    decode(engine, 4, "a")
    assert holdings(engine, "a") == (1, 3)
    engine.blocks.give_back(taken[4:])
    decode(engine, 4, "a")
    assert holdings(engine, "a") == (12, 0) and engine.blocks.free_blocks() == 0


def test_the_row_of_a_rejected_draft_is_not_read_from_a_borrowed_bank(backend):
    engine = engine_with(backend[0], 5, backend[1], queries=4)
    decode(engine, 4, "a")
    assert holdings(engine, "a") == (0, 3)
    for _ in range(2):  # The row lands in another bank each time.
        assert engine.is_exact({"a": 4}, 1)
        engine.length["a"] -= 4
        assert engine.is_exact({"a": 5}, 0)  # A prompt writes it again, past the hot buffer.
        decode(engine, 1, "a")
        engine.length["a"] -= 2


def test_no_page_is_written_back_through_nixl_to_pay_for_a_bank(device):
    tokens = 12 * GLM.page_tokens
    with tight_cache(GLM, device, 4, tokens, offload="auto", hot_rows=64, spill_transport="nixl") as cache:
        for request in "ab":
            cache.admit(request, tokens)
            cache.begin_step({request: tokens - 50})
        before = cache.stats().spilled_pages
        for _ in range(4):
            cache.begin_step({"a": 1, "b": 1})
        assert cache.ledger.requests["b"].has_hot_buffer and cache.stats().spilled_pages == before


def test_a_cache_of_its_own_lends_and_takes_back(device):
    tokens = 12 * GLM.page_tokens
    options = {"offload": "auto", "hot_rows": 64, "max_queries": 2}
    with tight_cache(GLM, device, 4, tokens, **options) as cache:
        driver = Driver(cache)
        for request in "ab":
            driver.admit(request, tokens)
            driver.step({request: tokens - 300})
        for _ in range(8):
            driver.step({"a": 2, "b": 2})
            cache.rollback("b", 2)
            driver.step({"b": 3})  # As a prompt, past the hot buffer.
            driver.step({"b": 1}, choose=lambda visible: visible - 1 - torch.arange(GLM.top_k))
        assert [len(request.borrowed) for request in cache.ledger.requests.values()] == [0, 2]
        for request in "cd":
            driver.admit(request, tokens)
            driver.step({"a": 1, "b": 1, request: 100})
        assert not any(request.borrowed for request in cache.ledger.requests.values())
        for request in "abcd":
            read_everything(driver, request)
            cache.release(request)
        assert [(pool.used, pool.reserved) for pool in cache.stats().pools.values()] == [(0, 0)] * 3
