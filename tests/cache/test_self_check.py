"""`verify_rows`: the tests damage rows themselves, and know how many checks must see it."""

import pytest
import torch

from hisparse import CacheSettings, ConfigError, KVManager
from hisparse.cache import shipping
from hisparse.engine.graphs import GraphRunner
from hisparse.kernels.backend import TORCH
from tests import oracle
from tests.driver import Driver
from tests.engines import assert_nothing_leaked, finish, scraper, tokens
from tests.support import SMALL_GLM, SMALL_V4, ints, random_tokens, small_layout

TOP_K = 8


def spilled(backend, layout, fraction, **changes):
    """Requests "a" and "b", with 32 tokens each."""
    settings = CacheSettings(
        max_requests=3, max_tokens=256, offload="always", verify_rows=fraction, **changes
    )
    device, kernels = backend
    if device.type == "cpu":  # The interpreter is slow, and other tests cover the other kernels in it.
        kernels = TORCH._replace(verify=kernels.verify)
    driver = Driver(KVManager(layout, settings, device, kernels))
    for request in "ab":
        driver.admit(request, 256)
    driver.step({"a": 32, "b": 32})
    return driver


def select_first_rows(cache, group):
    step = cache.begin_step({"a": 1, "b": 1}, pad_to=3)
    return cache.layer(group).select(step, ints([range(TOP_K)] * 3, cache.device))


def flip_a_bit(store, slot, layer, byte):
    row = store.read(slot[None])
    row[0, layer, byte] ^= 1
    store.write(slot[None], row)


def wipe_host_page(cache, page):
    cache.stats()  # Waits for the GPU's writes.
    for store in cache.pools.host_rows.stores.values():
        store.pages[page * 64 :][:64] = 0


@pytest.mark.long_except("torch", "base0")
@pytest.mark.parametrize(
    ("base", "kv_format"), [(SMALL_V4, "fp8"), (SMALL_GLM, "fp8"), (SMALL_GLM, "float32")]
)
def test_right_rows_pass_whatever_lies_in_their_padding_or_is_still_to_be_written(backend, base, kv_format):
    layout = small_layout(base, kv_format)
    driver = spilled(backend, layout, 1, max_queries=2)
    runner = GraphRunner(driver.forward)
    for _ in range(4):  # Row 0 is an old one, and the newest may be this step's own.
        driver.step({"a": 2, "b": 1}, 3, lambda visible: torch.tensor([0, visible - 1]), runner)
    newest_is_old = sum((position + 1) % layout.ratio > 0 for position in range(32, 36))
    newest_is_old += sum(
        (position + 1) // layout.ratio == position // 2 * 2 // layout.ratio for position in range(32, 40)
    )
    checks = driver.cache.stats().checks
    assert (checks.checked, checks.wrong) == ((12 + newest_is_old) * layout.offloadable_layers, 0)
    assert driver.cache.corrupted() == []


@pytest.mark.parametrize(("base", "group", "layer", "byte"), [(SMALL_V4, 3, 0, 0), (SMALL_GLM, 1, 2, -1)])
def test_one_wrong_bit_marks_its_request_alone_and_not_the_next_on_its_line(
    backend, base, group, layer, byte
):
    cache = spilled(backend, small_layout(base, "fp8"), 1).cache
    slots = select_first_rows(cache, group).entries
    assert cache.corrupted() == []
    flip_a_bit(cache.pools.rows.stores[group], slots[1, 5], layer, byte)
    select_first_rows(cache, group)
    assert cache.corrupted() == ["b"] and cache.stats().checks.wrong == 1
    cache.release("b")
    cache.admit("c", 256)
    assert cache.corrupted() == [] and cache.stats().checks.wrong == 1


def test_a_fraction_of_the_rows_is_checked_and_each_in_its_turn(backend):
    cache = spilled(backend, small_layout(), 0.25).cache
    for slot in select_first_rows(cache, 1).entries[0, 2:5]:
        flip_a_bit(cache.pools.rows.stores[1], slot, 0, 7)
    for _ in range(4):
        select_first_rows(cache, 1)
    stats = cache.stats()
    assert (stats.checks.checked, stats.checks.wrong) == (5 * 2 * 2, 3) and cache.corrupted() == ["a"]
    assert stats.link.host_to_device_bytes["verify"] == 20 * 32 * 4


@pytest.fixture
def engine(make_engine):
    with make_engine(offload="always", max_requests=4, verify_rows=1) as engine:
        yield engine


def decode_then_wipe_hot_rows(engine, victim):
    while len(victim.token_ids) < 4:
        engine.step()
    pools = engine.cache.pools
    pools.arena.pages.units[pools.tables.pages("hot", engine.cache._requests[victim.id].line, 0, 1)] = 0


def test_a_request_with_a_wrong_row_fails_before_its_token_and_leaves_no_prefix(engine, folder):
    prompts = [random_tokens(300, seed) for seed in range(2)]
    victim, other = (engine.submit(prompt, tokens(12)) for prompt in prompts)
    decode_then_wipe_hot_rows(engine, victim)
    assert victim in engine.step()
    assert (victim.finish_reason, len(victim.token_ids)) == ("error", 4) and "host copy" in victim.error
    finish(engine)
    read = scraper(engine)
    assert 0 < read("wrong_rows_total") <= 2 * TOP_K < read("verified_rows_total")
    (again,) = engine.generate(prompts[:1], tokens(12))
    assert again.cached_tokens == 0 and again.error is other.error is None
    reference = oracle.load_reference(folder)
    for prompt, result in zip(prompts, (again, other), strict=True):
        assert len(result.token_ids) == 12
        oracle.assert_greedy(reference, prompt, result.token_ids)
    assert_nothing_leaked(engine)


def test_all_that_shares_its_host_pages_fails_too_whether_it_runs_is_preempted_or_is_leased(engine):
    stem = random_tokens(256)
    victim = engine.submit([*stem, 5], tokens(30), priority=1)
    running, preempted = (engine.submit([*stem, 6 + rank], tokens(30), priority=rank) for rank in (1, 0))
    exported = engine.submit([*stem, 8], tokens(30), priority=1, export=True)
    while not (exported.ticket and preempted.token_ids):
        engine.step()
    strangers = [engine.submit(random_tokens(20, seed), tokens(12), priority=1) for seed in (1, 2)]
    decode_then_wipe_hot_rows(engine, victim)
    assert (preempted.preemptions, engine.status().exports.pending) == (1, 1)
    sent = [len(result.token_ids) for result in (victim, running, preempted)]
    finish(engine)
    assert [(r.finish_reason, len(r.token_ids)) for r in (victim, running, preempted)] == [
        ("error", count) for count in sent
    ]
    assert [result.finish_reason for result in strangers] == ["length"] * 2
    assert engine.status().exports.pending == 0
    assert_nothing_leaked(engine)


def test_a_resident_request_that_copied_a_bad_host_page_fails_too(make_engine):
    engine, stem = make_engine(hot_rows=128, verify_rows=1), random_tokens(256)
    engine.generate([[*stem, 9]], tokens(1))
    long = engine.submit(stem + random_tokens(300, 1), tokens(30))
    while not long.token_ids:
        engine.step()
    wipe_host_page(engine.cache, engine.cache._requests[long.id].host_pages[0])
    short, stranger = engine.submit([*stem, 5], tokens(12)), engine.submit(random_tokens(20, 2), tokens(12))
    engine.step()
    assert short.cached_tokens == 256 and not engine.cache.geometry.worth_offloading(2)
    finish(engine)
    assert [result.finish_reason for result in (long, short, stranger)] == ["error", "error", "length"]


def test_an_export_that_holds_only_a_copy_of_a_bad_host_page_is_revoked(make_engine):
    with make_engine(hot_rows=128, verify_rows=1, max_batch_tokens=128) as engine:
        stem = random_tokens(256)
        engine.generate([[*stem, 9]], tokens(1))
        long = engine.submit(stem + random_tokens(300, 1), tokens(30))
        while not long.token_ids:
            engine.step()
        exported = engine.submit(stem + random_tokens(200, 2), tokens(1), export=True)
        engine.step()
        while engine._scheduler.reuse.index.evict():  # Or else its snapshot would share the stem's page.
            pass
        engine.step()
        page = engine.cache._requests[long.id].host_pages[0]
        assert exported.cached_tokens == 256 and page not in engine._exports._leased[exported.ticket].rows
        wipe_host_page(engine.cache, page)
        finish(engine)
        engine.step()
        assert long.finish_reason == "error" and engine.status().exports.pending == 0


def copied_bad_page(device):
    """Request "a" has a bad host page. Returns it, and the snapshot of a request that began with a copy."""
    options = {"hot_rows": 128, "verify_rows": 1, "gpu_bytes": 1 << 23, "host_bytes": 1 << 22}
    settings = CacheSettings(max_requests=2, max_tokens=384, **options)
    driver = Driver(cache := KVManager(small_layout(SMALL_GLM), settings, device))
    driver.admit("a", 384)
    driver.step({"a": 64})
    prefix = cache.save("a")
    wipe_host_page(cache, prefix.rows[0])
    cache.admit("copy", 128, prefix)
    cache.drop(prefix)
    preempted = cache.save("copy")
    cache.release("copy")
    assert not set(prefix.rows) & set(preempted.rows)
    return driver, prefix.rows[0], preempted


@pytest.mark.parametrize("resumes_first", [True, False])
def test_a_copy_of_a_bad_page_is_traced_through_a_preemption_and_the_pages_reuse(device, resumes_first):
    driver, page, preempted = copied_bad_page(device)
    cache = driver.cache
    if resumes_first:
        cache.admit("copy", 128, preempted)
    driver.step({"a": 1})
    if not resumes_first:
        assert cache.corrupted() == ["a"]
        cache.release("a")
        cache.admit("stranger", 384)
        assert page in cache._requests["stranger"].host_pages
        cache.admit("copy", 128, preempted)
    assert cache.corrupted() == ["a", "copy"][not resumes_first :]


def test_a_copy_of_a_bad_page_is_still_traced_when_that_page_goes_bad_again(device):
    driver, page, preempted = copied_bad_page(device)
    cache = driver.cache
    driver.step({"a": 1})
    assert cache.corrupted() == ["a"]
    cache.release("a")
    driver.admit("b", 384)
    driver.step({"b": 64 * list(cache._requests["b"].host_pages).index(page) + 63})
    wipe_host_page(cache, page)
    driver.step({"b": 1}, choose=lambda visible: torch.arange(visible - TOP_K, visible))
    assert cache.corrupted() == ["b"]
    cache.release("b")
    cache.admit("copy", 128, preempted)
    assert cache.corrupted() == ["copy"]


def test_an_import_that_borrows_a_copy_of_a_bad_page_is_traced(device):
    driver, _, preempted = copied_bad_page(device)
    imported = shipping.blank(driver.cache, 70, preempted, 1).snapshot
    driver.cache.admit("import", 128, imported)
    driver.step({"a": 1})
    assert driver.cache.corrupted() == ["a", "import"]


def test_a_prefix_that_borrows_all_its_pages_is_traced_to_the_request_that_made_it(device):
    options = {"hot_rows": 128, "verify_rows": 1, "offload": "always", "host_bytes": 1 << 22}
    settings = CacheSettings(max_requests=3, max_tokens=640, **options)
    driver = Driver(cache := KVManager(small_layout(SMALL_GLM), settings, device))
    for request in ("lender", "a"):
        driver.admit(request, 640)
        driver.step({request: 512})
    prefix = cache.save_in_background("a", cache.save("lender"), 8)
    cache.admit("turn", 640, prefix)
    page = cache._requests["a"].host_pages[0]
    assert not {*prefix.rows} & {*cache._requests["a"].host_pages}
    driver.step({"a": 1}, choose=lambda _: torch.arange(TOP_K))
    wipe_host_page(cache, page)
    driver.step({"a": 1}, choose=lambda _: torch.arange(TOP_K))
    assert cache.corrupted() == ["a", "turn"]


def test_a_request_is_not_failed_for_a_page_that_was_reused_after_it_copied_it(device):
    settings = CacheSettings(max_requests=2, max_tokens=384, hot_rows=128, verify_rows=1, gpu_bytes=1 << 23)
    driver = Driver(cache := KVManager(small_layout(SMALL_GLM), settings, device))
    driver.admit("a", 128)
    driver.step({"a": 70})
    snapshot = cache.save("a")
    cache.release("a")
    driver.admit("resumed", 128, snapshot, "a")
    cache.drop(snapshot)
    driver.admit("b", 384)
    driver.step({"b": 200})
    assert set(snapshot.rows) <= set(cache._requests["b"].host_pages)
    cache.pools.host_rows.memory.tensor.zero_()
    driver.step({"resumed": 1, "b": 1})
    assert cache.corrupted() == ["b"]


def test_a_step_that_raises_does_not_lose_the_wrong_row_that_it_found(engine, monkeypatch):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    decode_then_wipe_hot_rows(engine, victim := engine.submit(random_tokens(300), tokens(12)))
    monkeypatch.setattr("hisparse.engine.engine.sample", out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        engine.step()
    assert victim.finish_reason == "error" and engine.status().prefix_bytes == engine.unfinished == 0


@pytest.mark.parametrize("fraction", [-0.1, 1.5, float("nan"), "0.5", None])
def test_only_a_fraction_is_accepted(fraction):
    with pytest.raises(ConfigError, match="verify_rows must be a fraction"):
        CacheSettings(max_requests=1, max_tokens=1, verify_rows=fraction)
