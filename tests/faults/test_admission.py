"""Requests that hang, die or are turned away when a pool is tight."""

import random
from functools import partial

import pytest
from msgspec import structs

from hisparse import CacheSettings, CapacityError, KVManager, load_layout
from hisparse.planner.capacity import make_plan
from hisparse.units import GIB
from tests.caches import V4, admit_until_refused
from tests.driver import Driver
from tests.engines import EXACT, LAYOUT, assert_nothing_leaked, every_mode, finish, tokens
from tests.support import TINY_MODEL, random_tokens, small_layout, write_model


@pytest.fixture(scope="module")
def known_replies():
    return {}


@pytest.fixture
def resident_replies(make_engine, known_replies, device):
    """The tokens of an engine that neither offloads nor reuses. A test's cases share one run."""

    def resident_replies(prompts, sampling, **options):
        if (key := (device, repr(prompts), repr(sampling))) not in known_replies:
            results = make_engine(offload="never", prefix_interval=0, **options).generate(prompts, sampling)
            known_replies[key] = [result.token_ids for result in results]
        return known_replies[key]

    return resident_replies


@pytest.mark.long_except("-5-", "1-always")
@every_mode
@pytest.mark.parametrize("steps", [1, 5, 6])
def test_a_preempted_request_resumes_without_recomputing(make_engine, resident_replies, offload, steps):
    prompts, sampling = [random_tokens(378), random_tokens(300, 1)], tokens(12, temperature=1, seed=3)
    engine = make_engine(offload=offload, max_requests=1, max_batch_tokens=151)
    low = engine.submit(prompts[0], sampling)
    for _ in range(steps):
        engine.step()
    equal, high = engine.submit([7], sampling), engine.submit(prompts[1], sampling, priority=1)
    while not high.finish_reason:
        assert engine.step() in ([], [high])
    finish(engine)
    assert (low.preemptions, equal.preemptions, engine.computed_tokens) == (1, 0, 378 + 300 + 1 + 3 * 11)
    assert [low.token_ids, high.token_ids] == resident_replies(prompts, sampling)
    assert_nothing_leaked(engine)


@pytest.mark.long_except("auto-60", "never-12")
@pytest.mark.parametrize(
    ("offload", "host_pages"),
    [("always", 9), ("always", 60), ("auto", 9), ("auto", 60), ("never", 0), ("never", 12)],
)
def test_overload_with_priorities_and_aborts_queues_and_ends_right(
    make_engine, resident_replies, offload, host_pages
):
    rng = random.Random(2)
    gpu_bytes = make_engine(offload="never", max_requests=1).cache.gpu_bytes * 5 // 2
    engine = make_engine(
        offload=offload,
        gpu_bytes=gpu_bytes,
        host_bytes=host_pages * LAYOUT.host_page_bytes,
        max_batch_tokens=300,
    )
    prompts = [random_tokens(900, rng.randrange(3))[: rng.randint(200, 900)] for _ in range(20)]
    results = []
    for number, prompt in enumerate(prompts):
        results.append(engine.submit(prompt, tokens(6), priority=rng.randrange(2) + number // 4))
        engine.step()
        if number % 7 == 6:
            engine.abort(results[number - 2].id)
    finish(engine)
    assert sum(result.finish_reason == "length" for result in results) >= 18
    if (offload, host_pages) != ("auto", 9):  # That case need not spill.
        assert (engine.cache.stats().total_reads.misses > 0) == (offload != "never")
        assert (engine.cache.stats().spilled_pages > 0) == (offload == "auto")
    assert any(result.preemptions for result in results) or host_pages < 10
    for result, expected in zip(results, resident_replies(prompts, tokens(6)), strict=True):
        assert result.token_ids == expected[: len(result.token_ids) if result.finish_reason == "abort" else 6]
    assert_nothing_leaked(engine)


@pytest.mark.long
def test_a_hundred_long_requests_pass_through_a_host_pool_that_holds_two(engine, tmp_path):
    one_layer = {"num_hidden_layers": 1, "compress_ratios": [4]}
    model = write_model(tmp_path, True, **TINY_MODEL | one_layer)
    make_engine = partial(engine, model=model, **EXACT)
    tight = make_engine(host_bytes=5 * small_layout(**one_layer).host_page_bytes, prefix_interval=0)
    prompts = [random_tokens(257 + number, seed=number) for number in range(4)]
    before = tight.cache.stats().pools
    results = [tight.submit(prompts[number % 4], tokens(2)) for number in range(100)]
    tight.step()
    metrics = tight.metrics()
    assert (metrics.running, metrics.waiting, metrics.blocked_by) == (2, 98, "host")
    finish(tight)
    expected = make_engine(offload="never").generate(prompts, tokens(2))
    assert [result.token_ids for result in results] == [result.token_ids for result in expected] * 25
    assert tight.cache.stats().pools == before


@pytest.mark.parametrize("offload", ["always", "auto"])
def test_a_prompt_is_bounded_by_the_host_pool_and_not_by_the_gpus(make_engine, resident_replies, offload):
    options = {"max_context": 2048, "max_requests": 1, "max_batch_tokens": 512, "prefix_interval": 0}
    gpu_bytes = make_engine(offload="always", **options).cache.gpu_bytes
    engine = make_engine(
        offload=offload, gpu_bytes=gpu_bytes, host_bytes=7 * LAYOUT.host_page_bytes, **options
    )
    assert engine.cache.pools.arena.capacity_bytes < 7 * (LAYOUT.page_bytes + LAYOUT.block_bytes())
    prompt = random_tokens(7 * 256 - 5)
    (result,) = engine.generate([prompt], tokens(6))
    assert result.fetched_rows and [result.token_ids] == resident_replies(
        [prompt], tokens(6), max_context=2048
    )
    with pytest.raises(CapacityError, match=r"of the host pool, .* more than it holds") as refusal:
        engine.submit(prompt, tokens(7))
    assert refusal.value.permanent and engine.unfinished == 0


@pytest.mark.parametrize(("offload", "tightest"), [("always", "host"), ("auto", "gpu"), ("never", "gpu")])
def test_every_short_request_that_is_admitted_can_be_written_to_its_end(device, offload, tightest):
    """The lengths lie round a page's 64 rows and its 256 tokens."""
    settings = CacheSettings(max_requests=30, max_tokens=1024, offload=offload, hot_rows=16)
    fixed = KVManager(V4, settings, "cpu")
    gpu_bytes = fixed.gpu_bytes - fixed.stats().pools["gpu"].capacity * (tightest == "gpu") * 3 // 4
    cache = KVManager(
        V4, structs.replace(settings, gpu_bytes=gpu_bytes, host_bytes=19 * V4.host_page_bytes), device
    )
    driver, rng, live = Driver(cache), random.Random(0), {}
    for turn in range(2):
        new = {}
        for request in range(100 * turn, 100 * turn + 40):
            length = rng.choice([2, 63, 64, 65, 255, 256, 257])
            try:
                driver.admit(request, length)
                new[request] = length
            except CapacityError as refusal:
                assert refusal.pool == tightest and not refusal.permanent
        live |= new
        assert 5 < len(live) < 30
        if tightest == "host":
            assert sum(1 + (length > 256) for length in live.values()) == 19
        driver.step({request: length - 1 for request, length in new.items()})
        driver.check_whole_histories(driver.step(dict.fromkeys(new, 1)), new)
        for request in rng.sample(sorted(live), len(live) // 2):
            cache.release(request)
            del live[request]
    assert (cache.stats().spilled_pages > 0) == (offload == "auto")


@pytest.mark.parametrize("model", ["deepseek-v4-flash", "deepseek-v4-pro", "deepseek-v3.2", "glm-5.2"])
@pytest.mark.parametrize(("context", "host_gib"), [(1000, 2), (20_001, 2), (20_001, 0.1)])
def test_the_plan_is_what_the_manager_allocates_and_admits(model, context, host_gib):
    layout = load_layout(model)
    budgets = CacheSettings(
        max_requests=1, max_tokens=context, gpu_bytes=GIB + 12345, host_bytes=int(host_gib * GIB)
    )
    plan = make_plan(layout, budgets)
    offloaded = "auto" if context == 1000 else "always"
    for offload, fit, gpu, host, shared, pool in (
        (
            "never",
            plan.max_requests_resident,
            plan.gpu_bytes_resident,
            0,
            plan.shared_gpu_bytes_resident,
            "gpu",
        ),
        (
            offloaded,
            plan.max_requests_offloaded,
            plan.gpu_bytes_offloaded,
            plan.host_bytes,
            plan.shared_gpu_bytes_offloaded,
            plan.limited_by,
        ),
    ):
        settings = structs.replace(budgets, offload=offload, max_requests=max(fit, 1))
        assert admit_until_refused(KVManager(layout, settings, "cpu"), context)[0] == fit
        admitted, refusal = admit_until_refused(
            KVManager(layout, structs.replace(settings, max_requests=fit + 1), "cpu"), context
        )
        assert admitted <= fit and refusal.pool == pool and f"{pool} pool" in str(refusal)

        cache = KVManager(layout, CacheSettings(max_requests=2, max_tokens=context, offload=offload), "cpu")
        assert admit_until_refused(cache, context)[0] == 2
        pools = cache.stats().pools
        assert cache.gpu_bytes == 2 * gpu + shared and pools["gpu"].reserved == pools["gpu"].capacity
        assert pools["gpu"].capacity - layout.page_bytes < pools["gpu"].used
        assert cache.pools.host_rows.memory.tensor.nbytes == pools["host"].used == 2 * host
