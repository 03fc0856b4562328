"""Turning offload on must never lower how many requests run in the same memory."""

import random

import pytest
import torch
from msgspec import structs

from hisparse import CacheSettings, KVManager, load_layout
from hisparse.engine.graphs import GraphRunner
from hisparse.engine.settings import fit_to_machine
from hisparse.planner.capacity import make_plan
from hisparse.units import GIB, MIB
from tests.caches import GLM, V4, admit_until_refused
from tests.driver import Driver


def both_ways(layout, off, **options):
    """Caches without and with offload, in the memory that the first takes."""
    resident = KVManager(layout, structs.replace(off, offload="never"), "cpu")
    on = structs.replace(off, offload="auto", gpu_bytes=resident.gpu_bytes, **options)
    return resident, KVManager(layout, on, "cpu")


@pytest.mark.parametrize("model", ["deepseek-v4-flash", "deepseek-v3.2"])
@pytest.mark.parametrize("past_the_hot_buffer", [-1, 0, 1, 2, 60])
@pytest.mark.parametrize("host_bytes", [0, GIB])
def test_the_same_memory_admits_no_fewer_of_the_longest_requests(model, past_the_hot_buffer, host_bytes):
    layout = load_layout(model)
    context = 2 * layout.top_k * layout.ratio + past_the_hot_buffer * layout.page_tokens
    _, cache = both_ways(layout, CacheSettings(max_requests=3, max_tokens=context), host_bytes=host_bytes)
    assert admit_until_refused(cache, context)[0] == 3
    assert make_plan(layout, structs.replace(cache.settings, host_bytes=None)).max_requests_offloaded >= 3


@pytest.mark.parametrize(
    ("model", "lines", "gpu_mib"),
    [("deepseek-v4-flash", 100, 1800), ("deepseek-v3.2", 240, 640), ("glm-5.2", 200, 600)],
)
def test_requests_of_one_page_pay_nothing_for_offload(model, lines, gpu_mib):
    layout = load_layout(model)
    off = CacheSettings(max_requests=lines, max_tokens=1 << 15, gpu_bytes=gpu_mib * MIB)
    resident, cache = both_ways(layout, off, host_bytes=GIB)
    assert cache.pools.geometry.offloads
    count, refusal = admit_until_refused(resident, layout.page_tokens)
    assert count > 10 and refusal.pool == "gpu"
    assert admit_until_refused(cache, layout.page_tokens)[0] == count


@pytest.mark.parametrize("layout", [V4, GLM], ids=["v4", "glm"])
def test_any_mix_that_fits_without_offload_fits_whole_after_longer_requests_have_left(layout):
    page, rng = layout.page_tokens, random.Random(0)
    whole = CacheSettings(max_requests=12, max_tokens=2 * page, offload="never")
    budget = KVManager(layout, whole, "cpu").gpu_bytes
    resident, cache = both_ways(layout, CacheSettings(max_requests=12, max_tokens=8 * page, gpu_bytes=budget))
    shared, gained = [], 0
    for turn in range(60):
        extra = [(turn, n) for n in range(rng.randrange(3))]
        for name in extra:
            if not cache.refusal(8 * page):
                gained += bool(resident.refusal(8 * page))
                cache.admit(name, 8 * page)
        for name in extra:
            cache.release(name)
        while not resident.refusal(tokens := rng.randint(1, 8 * page)):
            shared.append(name := object())
            resident.admit(name, tokens), cache.admit(name, tokens)
            assert not cache._requests[name].has_hot_buffer
        if turn % 2:
            name = shared.pop(rng.randrange(len(shared)))
            resident.release(name), cache.release(name)
    assert gained > 10


@pytest.mark.parametrize("gpu_mib", [200, 700, 2000])
@pytest.mark.parametrize("host_mib", [0, 100, 4000])
def test_an_engines_own_sizes_admit_no_fewer_requests_of_any_length(gpu_mib, host_mib):
    layout, context = load_layout("deepseek-v4-flash"), 20_000

    def admitted(offload, tokens):
        budgets = {"gpu_bytes": gpu_mib * MIB, "host_bytes": host_mib * MIB}
        settings = CacheSettings(max_requests=64, max_tokens=context, offload=offload, **budgets)
        with KVManager(layout, fit_to_machine(layout, settings, torch.device("cpu")), "cpu") as cache:
            return admit_until_refused(cache, tokens)[0]

    for tokens in (100, 4096, 5000, context):
        assert admitted("auto", tokens) >= admitted("never", tokens) > 0


def test_an_engines_default_host_pool_does_not_lower_it_on_a_small_machine(monkeypatch):
    monkeypatch.setattr("hisparse.engine.settings.available_host_bytes", lambda: 512 * MIB)
    layout, admitted = load_layout("deepseek-v4-flash"), []
    for offload in ("never", "auto"):
        settings = CacheSettings(max_requests=64, max_tokens=16384, offload=offload, gpu_bytes=3 * GIB)
        with KVManager(layout, fit_to_machine(layout, settings, torch.device("cpu")), "cpu") as cache:
            admitted.append(admit_until_refused(cache, 16384)[0])
    assert 0 < admitted[0] <= admitted[1]


@pytest.mark.parametrize("transport", ["local", "nixl"])
def test_rows_stay_exact_as_pages_leave_the_spill_area_and_return(device, transport):
    """On a GPU, one graph is captured while the area holds pages, and replayed throughout."""
    layout, tokens = GLM, 6 * GLM.page_tokens
    two = KVManager(layout, CacheSettings(max_requests=2, max_tokens=tokens, offload="never"), "cpu")
    budget = two.gpu_bytes + layout.page_bytes
    settings = CacheSettings(max_requests=3, max_tokens=tokens, gpu_bytes=budget, spill_transport=transport)
    with KVManager(layout, settings, device) as cache:
        driver = Driver(cache)
        run = GraphRunner(driver.forward, enabled=device.type == "cuda")

        def misses_of_decoding(requests):
            before = cache.stats().total_reads.misses
            for _ in range(4):
                driver.step(dict.fromkeys(requests, 1), pad_to=3, run=run)
            return cache.stats().total_reads.misses - before

        def enter(request):
            driver.admit(request, tokens)
            driver.step({request: tokens - 40})

        enter("a"), enter("b")
        assert misses_of_decoding("ab") == 0
        enter("c")
        assert misses_of_decoding("abc") > 0
        cache.release("a")
        misses_of_decoding("bc")
        assert misses_of_decoding("bc") == 0
        enter("d")
        assert misses_of_decoding("bcd") > 0
        cache.release("b"), cache.release("c")
        enter("e")  # No step has brought anything back.
        assert misses_of_decoding("de") == 0


def test_a_hot_buffer_keeps_its_rows_when_its_requests_blocks_move(device):
    cache = KVManager(GLM, CacheSettings(max_requests=2, max_tokens=200, offload="always"), device)
    driver, rows = Driver(cache), lambda visible: torch.arange(GLM.top_k) * 20
    driver.admit("a", 200), driver.admit("b", 200)
    driver.step({"b": 190})
    driver.step({"b": 1}, choose=rows)
    before = cache.stats().total_reads
    cache.release("a")
    driver.step({"b": 1}, choose=rows)
    assert (cache.stats().total_reads - before).misses == 0 < before.misses


def test_a_cache_without_room_to_offload_still_saves():
    layout = load_layout("deepseek-v4-flash")
    settings = CacheSettings(max_requests=2, max_tokens=4400, gpu_bytes=69 * MIB, staging_rows=1 << 17)
    cache = KVManager(layout, settings, "cpu")
    assert admit_until_refused(cache, 4400)[0] == 2 and not cache.stats().reads
    cache.begin_step({0: 300})
    assert cache.save(0).tokens == 300


def test_the_plan_names_a_host_pool_that_is_too_small():
    budgets = CacheSettings(max_requests=1, max_tokens=1 << 17, gpu_bytes=24 * GIB, host_bytes=10 * MIB)
    plan = make_plan(load_layout("deepseek-v4-flash"), budgets)
    assert (plan.max_requests_offloaded, plan.limited_by) == (0, "host") and plan.host_bytes > 380 * MIB
