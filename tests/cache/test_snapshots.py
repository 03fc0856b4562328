import numpy as np
import pytest
import torch

from hisparse import CacheSettings, CapacityError, KVManager, RequestError
from hisparse.cache.snapshots import state_bytes
from tests.caches import read_everything
from tests.driver import Driver
from tests.support import REAL_ROWS, SMALL_GLM, SMALL_V41, small_layout

V4 = small_layout(kv_format="fp8", **REAL_ROWS)


def driver_for(layout, device, offload, host_pages=200, pages=80, requests=3, **options):
    settings = CacheSettings(
        max_requests=requests,
        max_tokens=pages * layout.page_tokens,
        offload=offload,
        host_bytes=host_pages * layout.host_page_bytes,
        **options,
    )
    return Driver(KVManager(layout, settings, device))


@pytest.mark.parametrize(
    "layout",
    [small_layout(kv_format="fp8"), small_layout(SMALL_GLM), small_layout(SMALL_V41, "fp8")],
    ids=["v4", "glm", "v4.1"],
)
@pytest.mark.parametrize("offload", ["always", "auto", "never"])
@pytest.mark.parametrize("past_the_edge", [0, 7])
def test_requests_from_one_snapshot_see_its_rows_and_not_each_others(device, layout, offload, past_the_edge):
    driver, page = driver_for(layout, device, offload, 400, pages=6, staging_rows=64), layout.page_tokens
    cache, snapshots = driver.cache, []
    driver.admit("a", 6 * page)
    for tokens in (page, page, page + past_the_edge):
        driver.step({"a": tokens})
        snapshots.append(cache.save("a"))
    driver.step({"a": 30})
    cache.drop(snapshots[1]), cache.drop(snapshots[0]), cache.release("a")
    cache.pools.arena.pages.units.fill_(255)
    for request in "bc":
        driver.admit(request, 5 * page, snapshots[2], history="a")
    cache.drop(snapshots[2])
    for counts in [{"b": 40, "c": 1}, {"c": 40}] + [{"b": 1, "c": 1}] * 8:
        driver.check_whole_histories(driver.step(counts), counts)
    for first in (-8, 0):  # Around the third page's edge, where a page has 64 rows or 32.
        rows = torch.arange(first, first + 8)
        driver.step({"b": 1, "c": 1}, choose=lambda visible, rows=rows: rows + (192 if visible > 192 else 96))
    assert (cache.stats().total_reads.misses > 0) == (offload != "never")
    cache.release("b"), cache.release("c")
    assert [pool.used for pool in cache.stats().pools.values()] == [0, 0, 0]


@pytest.mark.parametrize(("new_pages", "waits"), [(1, False), (2, True)])
def test_while_pages_are_spilled_a_short_turn_does_not_wait_for_its_history(device, new_pages, waits):
    layout = small_layout(kv_format="fp8")
    budget = driver_for(layout, device, "never").cache.gpu_bytes - 20 * layout.page_bytes
    driver = driver_for(layout, device, "auto", 900, gpu_bytes=budget, staging_rows=512)
    cache, meter = driver.cache, driver.cache.meter
    driver.admit("a", 80 * 256)
    driver.step({"a": 70 * 256})
    snapshot = cache.save("a")
    driver.admit("b", 80 * 256), driver.admit("c", 80 * 256)
    cache.release("a"), cache.release("c")
    before = meter.pages_in
    driver.admit("turn", (70 + new_pages) * 256, snapshot, history="a")
    assert meter.pages_in - before == 70 * waits
    driver.check_whole_histories(driver.step({"turn": 1}), ["turn"])


@pytest.mark.parametrize(("spare_pages", "waits"), [(100, False), (0, True)])
def test_nor_does_it_in_an_empty_cache_that_has_room_for_the_spill_area(device, spare_pages, waits):
    layout, options = small_layout(kv_format="fp8"), {"staging_rows": 512, "requests": 1, "pages": 71}
    budget = driver_for(layout, device, "never", **options).cache.gpu_bytes + spare_pages * layout.page_bytes
    driver = driver_for(layout, device, "auto", 900, gpu_bytes=budget, **options)
    cache = driver.cache
    driver.admit("a", 71 * 256)
    driver.step({"a": 70 * 256})
    snapshot = cache.save("a")
    cache.release("a"), cache.pools.arena.pages.units.fill_(255)
    driver.admit("turn", 71 * 256, snapshot, history="a")
    assert cache.meter.pages_in == 70 * waits
    for _ in range(8):
        driver.check_whole_histories(driver.step({"turn": 1}), ["turn"])
    assert cache.ledger.requests["turn"].resident == 71 and not cache.pools.arena.spilling


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize(("past_the_edge", "transport"), [(0, "local"), (7, "local"), (7, "nixl")])
def test_a_branch_takes_a_running_requests_pages_from_the_gpu(device, running, past_the_edge, transport):
    layout = small_layout(kv_format="fp8")
    budget = driver_for(layout, device, "never").cache.gpu_bytes
    driver = driver_for(layout, device, "auto", 400, gpu_bytes=budget, spill_transport=transport)
    cache, meter = driver.cache, driver.cache.meter
    driver.admit("a", 80 * 256)
    driver.step({"a": 5 * 256 + past_the_edge})
    snapshot = cache.save("a")
    driver.step({"a": 300})
    if not running:
        cache.release("a")
        cache.pools.arena.pages.units.fill_(255)
    before = meter.pages_in
    driver.admit("b", 80 * 256, snapshot, history="a")
    assert cache.ledger.requests["b"].resident == 80
    assert meter.pages_in - before == 5 * (not running) + (past_the_edge > 0)
    read_everything(driver, "b")


@pytest.mark.long
def test_a_long_request_shares_its_rows_and_earlier_blocks_between_snapshots(device):
    driver = driver_for(small_layout(kv_format="fp8"), device, "always", 500)
    cache = driver.cache
    driver.admit("a", 80 * 256)
    used, snapshots = [cache.stats().pools["host"].used], []
    for pages in (70, 9):
        driver.step({"a": pages * 256})
        snapshots.append(cache.save("a"))
        used.append(cache.stats().pools["host"].used)
    assert used[2] - used[1] < (used[1] - used[0]) / 3
    assert np.shares_memory(snapshots[0].rows, snapshots[1].rows)  # Even the lists of their pages.
    driver.admit("b", 80 * 256, snapshots[1], history="a")
    assert cache.stats().pools["host"].used - used[2] == cache.layout.host_page_bytes
    driver.check_whole_histories(driver.step({"b": 1}), ["b"])


@pytest.mark.long_except("8-never", "0-always")
@pytest.mark.parametrize(
    ("offload", "transport"), [("always", "local"), ("auto", "local"), ("never", "local"), ("auto", "nixl")]
)
@pytest.mark.parametrize("own_pages", [0, 8])
def test_a_prefix_takes_a_lenders_pages_but_a_preemption_keeps_its_own(device, offload, transport, own_pages):
    """Request "a" writes other values than "b" after their `own_pages`, so it shows whose a row is."""
    layout = small_layout(kv_format="fp8")
    driver = driver_for(layout, device, offload, 400, pages=36, requests=4, spill_transport=transport)
    cache, page, lent = driver.cache, layout.page_tokens, own_pages + 9
    driver.admit("b", 36 * page)
    if own_pages:
        driver.step({"b": own_pages * page})
    driver.admit("a", 36 * page, start := cache.save("b") if own_pages else None, "b")
    driver.step({"a": 10 * page, "b": 10 * page})
    first = cache.save_in_background("b", lender := cache.save("a"), lent)
    driver.step({"b": 8 * page})
    prefix = cache.save_in_background("b", first, lent + 1)
    driver.step({"b": page})
    before = cache.meter.state_bytes_out
    preempted = cache.save("b")
    blocks = cache.meter.state_bytes_out - before - state_bytes(cache.pools, preempted.tokens)
    assert blocks == (9 + 1) * cache.pools.block_rows.shape[1]  # The lent ones, and the newest.
    for snapshot in filter(None, (start, lender, first)):
        cache.drop(snapshot)
    cache.release("a"), cache.release("b")
    cache.pools.arena.pages.units.fill_(255)
    for layer in layout.layers:
        driver.written["a", layer.index][lent * page :] = driver.written["b", layer.index][lent * page :]
    for request, snapshot, history in (("turn", prefix, "a"), ("again", preempted, "b")):
        driver.admit(request, 36 * page, snapshot, history)
        cache.drop(snapshot)
        read_everything(driver, request)
        cache.release(request)
    assert [pool.used for pool in cache.stats().pools.values()] == [0, 0, 0]
    cache.close()


@pytest.mark.parametrize("offload", ["always", "never"])
def test_a_prefix_that_is_refused_for_room_leaves_a_preemption_only_its_new_blocks(device, offload):
    layout = small_layout(kv_format="fp8")
    driver = driver_for(layout, device, offload, 400, pages=20)
    cache, page = driver.cache, layout.page_tokens
    driver.admit("a", 20 * page), driver.admit("b", 20 * page)
    driver.step({"a": 9 * page, "b": 8 * page})
    lender, _ = cache.save("a"), cache.save("b")
    driver.step({"b": page})
    taken = cache.ledger.host.allocate(cache.ledger.host.free_pages)
    with pytest.raises(CapacityError, match="for a snapshot"):
        cache.save_in_background("b", lender, 9)
    cache.ledger.host.free(taken)
    before = cache.meter.state_bytes_out
    preempted = cache.save("b")
    blocks = cache.meter.state_bytes_out - before - state_bytes(cache.pools, preempted.tokens)
    assert blocks == cache.pools.block_rows.shape[1]
    cache.release("a"), cache.release("b")
    cache.pools.arena.pages.units.fill_(255)
    driver.admit("again", 20 * page, preempted, "b")
    read_everything(driver, "again")


def test_a_snapshot_that_cannot_be_made_or_used_is_refused():
    driver = driver_for(V4, "cpu", "always", host_pages=12)
    cache = driver.cache
    driver.admit("a", 512)
    driver.step({"a": 256})
    snapshot = cache.save("a")
    with pytest.raises(RequestError, match="from 0 to 0"):
        cache.rollback("a", 1)
    with pytest.raises(RequestError, match="from 256 to"):
        cache.admit("b", 255, snapshot)
    driver.step({"a": 250})
    before = cache.stats()
    with pytest.raises(CapacityError, match="host pool lacks"):
        cache.save("a")
    assert cache.stats() == before
    cache.drop(snapshot), cache.drop(snapshot)
    with pytest.raises(RequestError, match="dropped"):
        cache.admit("b", 300, snapshot)
    assert cache.stats().pools["host"].used == 2 * V4.host_page_bytes
