import pytest
import torch

from hisparse import (
    CacheSettings,
    CapacityError,
    ConfigError,
    KVManager,
    LayoutError,
    RequestError,
    is_decode_batch,
    load_layout,
)
from hisparse.engine.graphs import GraphRunner
from hisparse.kernels.rows import copy
from hisparse.memory.headroom import available_host_bytes
from hisparse.planner.capacity import make_plan
from hisparse.units import GIB, MIB
from tests.caches import GLM, LAYOUTS, V4, churn, tight_cache
from tests.driver import Driver
from tests.support import ints, small_layout


@pytest.mark.long_except("auto-v4-fp8", "always-glm-fp8", "never-glm-fp8", "auto-v4.1")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("offload", ["auto", "always", "never"])
def test_every_row_is_right_under_churn_and_nothing_leaks(device, layout, offload):
    tokens = 5 * layout.page_tokens
    cache = tight_cache(
        layout, device, 4, tokens, spare_pages=1, offload=offload, max_queries=3, promote_pages=1
    )
    driver = Driver(cache)
    runner = GraphRunner(driver.forward)
    churn(driver, 120, tokens, runner)
    stats = cache.stats()
    assert [(pool.used, pool.reserved) for pool in stats.pools.values()] == [(0, 0)] * 3
    assert (stats.total_reads.misses > 100) == (stats.total_reads.hits > 10) == (offload != "never")
    assert (stats.spilled_pages > 0) == (stats.promoted_pages > 0) == (offload == "auto")
    assert (runner.replays > 20) == (device.type == "cuda")


def test_shared_misses_are_fetched_once_for_a_whole_group(device):
    driver = Driver(tight_cache(GLM, device, 1, 200, offload="always", max_queries=8))
    driver.admit("a", 200)
    driver.step({"a": 100})
    driver.step({"a": 8}, choose=lambda visible: torch.tensor([3, 50, 99, 100]))
    reads = driver.cache.stats().reads
    assert {group: (counts.misses, counts.hits) for group, counts in reads.items()} == {
        0: (3, 29),
        1: (3, 29),
    }


def test_staging_is_bounded_and_exact_for_a_history_many_times_its_size(device):
    cache = tight_cache(V4, device, 2, 4096, offload="always", staging_rows=70)
    driver = Driver(cache)
    driver.admit("a", 4096), driver.admit("b", 100)
    driver.step({"a": 2000})
    step = driver.step({"b": 90, "a": 50})
    assert len(step.chunks) > 5
    assert max(chunk.rows for chunk in step.chunks) <= 70 and cache.pools.rows.staging.rows == 128


def test_default_staging_stops_growing_with_the_context():
    layout = load_layout("deepseek-v4-flash")
    plans = [make_plan(layout, CacheSettings(max_requests=1, max_tokens=n)) for n in (1 << 19, 1 << 20)]
    assert plans[0].shared_gpu_bytes_offloaded == plans[1].shared_gpu_bytes_offloaded < 75 * MIB


def test_rows_that_a_token_cannot_see_are_none(backend):
    device, kernels = backend
    for offload in ("always", "never"):
        driver = Driver(tight_cache(V4, device, 1, 64, kernels=kernels, offload=offload))
        driver.admit("a", 64)
        for count in (20, 1):
            step, layer = driver.step({"a": count}), driver.cache.layer(1)
            rows = ints([[5, 6, 1 << 30, -7, -1, 64, 16, 4]] * count, device)
            assert layer.gather(layer.select(step, rows))[-1].any(1).tolist() == [False] * 7 + [True]


def test_a_refusal_names_the_pool_says_if_waiting_helps_and_changes_nothing():
    cache = tight_cache(V4, "cpu", 3, 2560, offload="always", host_bytes=8 * V4.host_page_bytes)
    cache.admit("a", 1025)
    before = cache.stats()
    for tokens, permanent in ((1024, False), (2049, True)):
        with pytest.raises(CapacityError, match="host pool") as refusal:
            cache.admit("b", tokens)
        assert (refusal.value.pool, refusal.value.permanent) == ("host", permanent)
    assert cache.stats() == before
    cache.admit("b", 1), cache.admit("c", 1)
    with pytest.raises(CapacityError, match="max_requests is 3"):
        cache.admit("d", 1)


def test_auto_keeps_a_request_resident_when_only_the_host_is_full(device):
    driver = Driver(tight_cache(V4, device, 2, 4096, spare_pages=15, host_bytes=16 * V4.host_page_bytes))
    driver.admit("offloaded", 4096)
    driver.step({"offloaded": 4000})
    driver.admit("resident", 4096)
    for counts in ({"resident": 1000, "offloaded": 3}, {"resident": 1, "offloaded": 1}):
        driver.step(counts)
    reads = driver.cache.stats().total_reads
    assert reads.resident == 16 and reads.misses > 0


def test_a_fragmented_host_pool_still_serves_a_long_request(device):
    driver = Driver(tight_cache(V4, device, 6, 768, offload="always", host_bytes=6 * V4.host_page_bytes))
    for request in range(6):
        driver.admit(request, 256)
    driver.step(dict.fromkeys(range(6), 200))
    for request in (0, 2, 4):
        driver.cache.release(request)
    driver.admit("long", 768)
    driver.step({"long": 760})
    driver.step({"long": 1, 1: 1, 3: 1, 5: 1})
    assert driver.cache.stats().total_reads.misses > 32


def test_misuse_is_refused_and_changes_nothing():
    cache = tight_cache(V4, "cpu", 2, 100)
    cache.admit("a", 30)
    step, layer = cache.begin_step({"a": 20}), cache.layer(1)
    for error, cause, call in (
        (RequestError, "already admitted", lambda: cache.admit("a", 30)),
        (RequestError, "from 1 to 100", lambda: cache.admit("b", 101)),
        (RequestError, "'b' is not admitted", lambda: cache.begin_step({"a": 1, "b": 1})),
        (RequestError, "room for 10 more", lambda: cache.begin_step({"a": 11})),
        (RequestError, "not 1.0", lambda: cache.begin_step({"a": 1.0})),
        (RequestError, "pad_to", lambda: cache.begin_step({"a": 1}, pad_to=3)),
        (RequestError, "needs a request", lambda: cache.begin_step({})),
        (RequestError, "from 0 to 8", lambda: cache.rollback("a", 9)),
        (RequestError, "layer 0 has no history", lambda: cache.layer(0).append(step, torch.zeros(20, 32))),
        (RequestError, "no selection", lambda: cache.layer(2).select(step, ints([[0] * 8] * 20, "cpu"))),
        (
            RequestError,
            "does not share",
            lambda: cache.layer(3).read(layer.select(step, ints([[0] * 8] * 20, "cpu"))),
        ),
        (LayoutError, r"\[20, 32\]", lambda: layer.append(step, torch.zeros(5, 32))),
        (LayoutError, "strides", lambda: layer.append(step, torch.zeros(32, 20).T)),
        (LayoutError, "int32", lambda: layer.select(step, torch.zeros(20, 8))),
        (
            LayoutError,
            "queries",
            lambda: layer.select_top_k(step, torch.zeros(20, 4, 15), torch.zeros(20, 4)),
        ),
    ):
        with pytest.raises(error, match=cause):
            call()
        assert cache.length("a") == 20
    cache.rollback("a", 8)
    with pytest.raises(RequestError, match="from 0 to 0"):
        cache.rollback("a", 1)
    with pytest.raises(RequestError, match="step is over"):
        layer.append(step, torch.zeros(20, 32))
    cache.release("a"), cache.release("a"), cache.close(), cache.close()
    with pytest.raises(RequestError, match="closed"):
        cache.admit("a", 1)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"offload": "sometimes"}, ConfigError, "offload must be one of"),
        ({"max_queries": 9}, ConfigError, "max_queries"),
        ({"gpu_bytes": 1e9}, ConfigError, "gpu_bytes must be a whole number"),
        ({"hot_rows": 15, "max_queries": 2}, ConfigError, "can select 16"),
        ({"staging_rows": 7}, ConfigError, "staging_rows"),
        ({"max_tokens": 65537}, ConfigError, "65,536 positions"),
        ({"gpu_bytes": 1000}, CapacityError, "gpu pool"),
        ({"host_bytes": 1 << 50}, ConfigError, "host pool is too large"),
    ],
)
def test_bad_settings_are_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        KVManager(V4, CacheSettings(**{"max_requests": 1, "max_tokens": 100} | options), "cpu")


def test_a_host_pool_larger_than_memory_is_refused():
    settings = CacheSettings(max_requests=1, max_tokens=100, host_bytes=2 * available_host_bytes())
    with pytest.raises(CapacityError, match=r"the host pool needs .* is available"):
        KVManager(load_layout("deepseek-v4-flash"), settings, "cpu")


def test_the_predicate_picks_the_read_path():
    assert is_decode_batch([1, 1]) and is_decode_batch([4, 1], 4) and not is_decode_batch([1, 5], 4)
    cache = tight_cache(V4, "cpu", 2, 100, max_queries=4)
    cache.admit("a", 100), cache.admit("b", 100)
    assert [cache.begin_step({"a": count, "b": 1}).is_decode for count in (4, 5)] == [True, False]


def test_a_selection_cannot_be_read_once_its_rows_may_have_gone():
    cache = tight_cache(V4, "cpu", 2, 100, offload="always")
    cache.admit("a", 100)
    layer, rows = cache.layer(1), ints([range(8)] * 50, "cpu")
    parts = layer.read(layer.select(cache.begin_step({"a": 50}), rows))
    step = cache.begin_step({"a": 1})
    with pytest.raises(RequestError, match="step is over"):
        next(parts)
    earlier = layer.select(step, rows[:1])
    layer.select(step, rows[:1] + 1)
    with pytest.raises(RequestError, match="selected again"):
        layer.read(earlier)


def test_a_new_row_written_after_the_selection_replaces_no_fetched_row(backend):
    device, kernels = backend
    cache = tight_cache(V4, device, 1, 100, kernels=kernels, offload="always", hot_rows=8)
    cache.admit("a", 100)
    layer, values = cache.layer(1), torch.randn(48, 32, device=device)
    layer.append(cache.begin_step({"a": 47}), values[:47])
    step = cache.begin_step({"a": 1})
    selection = layer.select(step, ints([range(8)], device))
    layer.append(step, values[47:])
    assert torch.equal(layer.gather(selection)[0], values[3:32:4])


def test_auto_costs_nothing_for_requests_smaller_than_a_hot_buffer():
    layout = load_layout("deepseek-v4-flash")
    plan = make_plan(layout, CacheSettings(max_requests=1, max_tokens=4096, gpu_bytes=24 * GIB))
    assert (plan.max_requests_offloaded, plan.host_bytes) == (plan.max_requests_resident, 0)
    cache = KVManager(layout, CacheSettings(max_requests=2, max_tokens=8192), "cpu")
    cache.admit("short", 4096)
    assert cache.stats().pools["host"].used == 0


def test_a_cache_made_in_inference_mode_works_outside_it(device):
    with torch.inference_mode():
        cache = tight_cache(V4, device, 1, 100, offload="always")
    driver = Driver(cache)
    driver.admit("a", 100)
    driver.step({"a": 50}), driver.step({"a": 1})
    assert cache.stats().total_reads.misses == 16


def test_warming_the_compaction_moves_no_byte(backend):
    device, kernels = backend
    cache = tight_cache(V4, device, 2, 512, kernels=kernels)
    before = cache.pools.memory.random_().clone()
    cache.pools.arena.warm()
    assert torch.equal(cache.pools.memory, before)


@pytest.mark.gpu
def test_no_release_waits_for_a_compilation():
    def compiled():
        return sum(len(kernels) for kernels, *_ in copy._copy_rows_kernel.device_caches.values())

    layout = small_layout(num_hidden_layers=7, compress_ratios=[4] * 7)  # Sizes that no other test has.
    before = compiled()
    cache = KVManager(layout, CacheSettings(max_requests=5, max_tokens=1280, offload="never"), "cuda")
    warmed = compiled()
    for pages in range(1, 6):
        cache.admit(pages, pages * 256)
    for pages in range(1, 6):
        cache.release(pages)
    assert before < warmed == compiled()


def test_the_decodes_of_a_mixed_batch_use_their_hot_buffers(device):
    driver = Driver(tight_cache(GLM, device, 2, 400, offload="always"))
    driver.admit("decode", 400), driver.admit("prompt", 400)
    driver.step({"decode": 100, "prompt": 100})
    for counts in ({"decode": 1, "prompt": 50}, {"prompt": 50, "decode": 1}, {"decode": 1}):
        driver.step(counts, choose=lambda visible: torch.tensor([3, 50, 99]))
    assert {(counts.misses, counts.hits) for counts in driver.cache.stats().reads.values()} == {(3, 6)}


@pytest.mark.parametrize("offload", ["always", "never"])
def test_packed_rows_and_keys_are_stored_to_the_byte(device, offload):
    layout = LAYOUTS["v4-fp8"]
    cache = tight_cache(layout, device, 1, 2048, offload=offload)
    layer = cache.layer(next(iter(layout.groups)))
    rows, keys = (
        torch.randint(256, (1204, format.row_bytes), dtype=torch.uint8, device=device)
        for format in (layout.row_format, layout.key_format)
    )
    cache.admit("a", 2048)
    for start, end in [(0, 1201), (1201, 1202), (1202, 1203), (1203, 1204)]:
        step = cache.begin_step({"a": end - start})
        layer.append(step, rows[start:end]), layer.append_keys(step, keys[start:end])
    wanted = ints([0, 63, 64, 299, 300], device)
    top_k = torch.full((1, layout.top_k), -1, dtype=torch.int32, device=device)
    top_k[0, :5] = wanted
    ((_, store, slots),) = layer.read(layer.select(step, top_k))
    assert torch.equal(store.read(slots[0, :5])[:, 0], rows[4 * wanted + 3])
    store, table, _ = layer.keys
    slots = table[step.tokens.line[0], wanted // 64] * 64 + wanted % 64
    assert torch.equal(store.read(slots)[:, 0], keys[4 * wanted + 3])
    with pytest.raises(LayoutError, match=r"packed rows must be \[1, 584\]"):
        layer.append(step, rows[:1, :-1])
