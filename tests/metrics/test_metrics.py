"""Counters against counts made otherwise: by arithmetic, by sets of rows, and by watching the copies."""

import threading
import time
from collections import Counter

import pytest
import torch

from hisparse import CacheSettings, Engine, EngineSettings, KVManager
from hisparse.cache import snapshots
from hisparse.engine.graphs import GraphRunner
from hisparse.histogram import Histogram
from hisparse.kernels import backend
from hisparse.offload.launches import no_collections
from tests.driver import Driver
from tests.engines import LAYOUT, finish, scraper, tokens
from tests.support import SMALL_GLM, TINY_MODEL, random_tokens, small_layout, write_model

ROW_BYTES, TOP_K, LAYERS = 32 * 4, 8, ("1", "3")  # Of the tiny model in float32.


@pytest.fixture
def make_engine(folder):
    def make_engine(device="cpu", **changes):
        usual = {"kv_format": "float32", "max_context": 1024, "offload": "always", "device": str(device)}
        return Engine(folder, EngineSettings(**usual | changes))

    return make_engine


def test_reads_equal_a_count_by_sets_and_a_shared_selection_moves_every_layers_row(device):
    layout = small_layout(SMALL_GLM)
    settings = CacheSettings(max_requests=1, max_tokens=256, offload="always", hot_rows=256)
    driver = Driver(KVManager(layout, settings, device))
    driver.admit("a", 256)
    driver.step({"a": 100})
    chosen = []

    def choose(visible):
        chosen.append(torch.randperm(visible)[:TOP_K])
        return chosen[-1]

    runner = GraphRunner(driver.forward)
    for _ in range(20):
        driver.step({"a": 1}, choose=choose, run=runner)
    # Nothing is evicted, so a row of the prompt misses once and no other row does.
    first, second = (
        len({row for rows in chosen[g::2] for row in rows.tolist() if row < 100}) for g in (0, 1)
    )
    stats, row_bytes = driver.cache.stats(), (32 + 8) * 4
    assert [(own.resident, own.hits, own.misses) for own in stats.reads.values()] == [
        (0, 160 - first, first),
        (0, 160 - second, second),
    ]
    assert stats.link.host_to_device_bytes["decode"] == (first + 3 * second) * row_bytes
    assert stats.link.device_to_host_bytes["append"] == 120 * 4 * row_bytes


def test_each_request_is_told_its_own_fetches(make_engine, device):
    """A history within top-k is selected whole, and so fetched once. Five requests share two lines."""
    engine, lengths = make_engine(device, max_requests=2), [12, 32, 20, 8, 28]
    results = engine.generate([random_tokens(length) for length in lengths], tokens(4))
    assert [result.fetched_rows for result in results] == [2 * length // 4 for length in lengths]
    read, rows = scraper(engine), sum(lengths) // 4
    for layer in LAYERS:
        assert read("cache_misses_total", layer=layer) == rows
        assert read("cache_hits_total", layer=layer) == 2 * rows
        assert read("cache_resident_hits_total", layer=layer) == 0
    assert read("host_to_device_bytes_total", path="decode") == 2 * rows * ROW_BYTES
    assert read("host_to_device_bytes_total", path="prefill") == 2 * rows * ROW_BYTES
    assert [read("steps_total", kind=kind) for kind in ("prefill", "decode")] == [3, 9]
    assert (read("prefill_tokens_total"), read("generated_tokens_total")) == (100, 20)
    assert (read("time_to_first_token_seconds_count"), read("time_per_token_seconds_count")) == (5, 15)
    assert 0 < read("fetch_wait_seconds_total") < read("step_seconds_total", kind="decode")


@pytest.mark.parametrize("offload", ["auto", "never"])
def test_a_resident_request_fetches_nothing(make_engine, device, offload):
    engine = make_engine(device, offload=offload)
    (result,) = engine.generate([random_tokens(300)], tokens(6))
    reads = {1: (5 * TOP_K, 0), 3: (5 * TOP_K, 0)} if offload == "auto" else {}
    assert {layer: (own.resident, own.misses) for layer, own in engine.metrics().reads.items()} == reads
    assert result.fetched_rows == sum(engine.metrics().link.host_to_device_bytes.values()) == 0


@pytest.mark.long_except("auto-local")
@pytest.mark.parametrize(("offload", "spill"), [("always", "local"), ("auto", "local"), ("auto", "nixl")])
def test_link_bytes_equal_those_that_the_copies_move(make_engine, monkeypatch, offload, spill):
    moved, real, real_copy = Counter(), backend.TORCH, snapshots.copy

    def side(memory):
        storage = memory.untyped_storage().data_ptr()
        return "host" if storage == pools.host_rows.memory.tensor.untyped_storage().data_ptr() else "device"

    def copy_rows(source, target, source_slots, target_slots, counts=None, **options):
        rows = int(((source_slots >= 0) & (target_slots >= 0)).sum() if counts is None else counts.sum())
        # Under NIXL, pages leave in the host's format through a buffer on the device.
        packed = (target.format, target.page_rows) == (LAYOUT.row_format, 1)
        moved[side(source.pages), "host" if packed else "device"] += rows * ROW_BYTES
        real.copy_rows(source, target, source_slots, target_slots, counts, **options)

    def append(rows, first, second=None):
        if second:
            moved["device", side(second[0].pages)] += int((second[1] >= 0).sum()) * ROW_BYTES
        real.append(rows, first, second)

    def copy(source, target):
        moved[side(source.memory), side(target.memory)] += source.nbytes
        real_copy(source, target)

    monkeypatch.setattr(backend, "TORCH", real._replace(copy_rows=copy_rows, append=append))
    monkeypatch.setattr(snapshots, "copy", copy)
    roomy = make_engine(offload="auto", max_requests=3).cache.pools
    budget = len(roomy.memory) - roomy.arena.capacity_bytes // 3
    interval = 0 if spill == "nixl" else 256
    engine = make_engine(
        offload=offload, spill_transport=spill, max_requests=3, gpu_bytes=budget, prefix_interval=interval
    )
    pools = engine.cache.pools
    for seed, new in ((0, 30), (1, 5), (2, 7), (0, 9)):
        engine.submit(random_tokens(900, seed), tokens(new))
        engine.step(), engine.step()
    finish(engine)
    now = engine.metrics()
    assert sum(now.link.host_to_device_bytes.values()) == moved["host", "device"] > 0
    assert sum(now.link.device_to_host_bytes.values()) == moved["device", "host"] > 0
    assert (now.spilled_pages > 0 and now.promoted_pages > 0) == (offload == "auto")
    engine.close()


def test_prefix_hits_and_preemptions(make_engine):
    engine, prompt = make_engine(max_requests=1), random_tokens(600)
    engine.generate([prompt], tokens(1))
    assert scraper(engine)("resumes_total") == scraper(engine)("resume_seconds_total") == 0
    engine.submit([*prompt, 7], tokens(9))
    engine.step()
    engine.submit([5, 6, 7], tokens(2), priority=1)
    finish(engine)
    read = scraper(engine)
    assert (read("prefix_query_tokens_total"), read("prefix_hit_tokens_total")) == (600 + 601 + 3, 512)
    assert (read("preemptions_total"), read("prefill_tokens_total")) == (1, 600 + 89 + 3)
    assert read("pool_used_bytes", pool="host") == read("pool_reclaimable_bytes", pool="host") > 0
    assert read("remembered_bytes") == read("pool_used_bytes", pool="host")
    assert read("remembered_conversations") == 1
    assert read("resumes_total") == 2 and read("resume_seconds_total") > 0


@pytest.mark.parametrize("pool", ["gpu", "host", "requests"])
def test_the_pool_that_holds_up_admission_is_named(make_engine, pool):
    two = make_engine(max_context=8192, max_requests=2, offload="never").cache.gpu_bytes
    limits = {
        "gpu": {"offload": "never", "gpu_bytes": two * 9 // 10},
        "host": {"host_bytes": 40 * LAYOUT.host_page_bytes},
        "requests": {"max_requests": 1},
    }
    engine = make_engine(max_context=8192, **limits[pool])
    read = scraper(engine)

    def blocked():
        return [name for name in ("gpu", "host", "requests") if read("admission_blocked", pool=name)]

    first, second = (engine.submit([5, 6, 7], tokens(8000)) for _ in range(2))
    engine.step()
    assert (blocked(), read("requests_running"), read("requests_waiting")) == ([pool], 1, 1)
    if pool == "host":
        assert read("pool_used_bytes", pool=pool) == 32 * 2 * 64 * ROW_BYTES
        assert read("pool_capacity_bytes", pool=pool) == 40 * 2 * 64 * ROW_BYTES
    engine.abort(first.id)
    engine.step()
    assert blocked() == [] and len(second.token_ids) == 1


@pytest.mark.parametrize("layers", [2, 9])
def test_a_slow_fetch_shows_as_waiting_and_in_the_time_per_token(tmp_path, monkeypatch, layers):
    """The clock is the test's own. Only fetches move it: by 180 ms a step, of which a sample may be timed."""
    write_model(tmp_path, **TINY_MODEL | {"num_hidden_layers": layers, "compress_ratios": [4] * layers})
    real, clock = backend.TORCH, [time.perf_counter_ns()]

    def copy_rows(*arguments, follows_resolve=False, **unused):
        clock[0] += 180_000_000 // layers * follows_resolve
        real.copy_rows(*arguments)

    monkeypatch.setattr(backend, "TORCH", real._replace(copy_rows=copy_rows))
    engine = Engine(tmp_path, EngineSettings(max_context=64, offload="always", device="cpu"))
    monkeypatch.setattr(time, "perf_counter_ns", lambda: clock[0])
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0] / 1e9)
    engine.generate([random_tokens(40)] * 2, tokens(4))
    read = scraper(engine)
    assert read("fetch_wait_seconds_total") == pytest.approx(3 * 0.18)
    assert read("step_seconds_total", kind="decode") == pytest.approx(3 * 0.18)
    assert [read("time_per_token_seconds_bucket", le=le) for le in ("0.15", "0.2", "+Inf")] == [0, 6, 6]


def test_another_thread_reads_metrics_in_the_middle_of_a_step(make_engine, monkeypatch):
    real, seen = backend.TORCH, []

    def attention(*arguments):
        reader = threading.Thread(target=lambda: seen.append(engine.metrics().generated_tokens))
        reader.start()
        reader.join(60)
        return real.attention(*arguments)

    monkeypatch.setattr(backend, "TORCH", real._replace(attention=attention))
    engine = make_engine()
    engine.generate([[5, 6, 7]], tokens(3))
    assert seen == [0] * 4 + [1] * 4 + [2] * 4


def test_counts_reach_the_host_whatever_torchs_default_device():
    with torch.device("meta"):
        cache = KVManager(LAYOUT, CacheSettings(max_requests=1, max_tokens=256, offload="always"), "cpu")
    driver = Driver(cache)
    driver.admit("a", 256)
    driver.step({"a": 100})
    driver.step({"a": 1})
    assert cache.stats().total_reads.selected == 2 * TOP_K


def test_slots_that_a_small_budget_made_few_are_blamed_on_the_gpu_pool(make_engine):
    with make_engine(gpu_bytes=1 << 20, max_requests=64) as engine:
        slots = engine.metrics().pools["requests"].capacity
        for seed in range(slots + 1):
            engine.submit(random_tokens(2, seed), tokens(4))
        engine.step()
        now = engine.metrics()
        assert (now.running, now.waiting, now.blocked_by) == (slots, 1, "gpu") and slots < 64


def test_a_duration_counts_in_the_first_bucket_that_holds_it():
    histogram = Histogram()
    for seconds, times in ((0, 1), (0.002, 2), (0.0021, 3), (1e4, 1)):
        histogram.add(seconds, times)
    assert (histogram.counts, histogram.count) == ({0.001: 1, 0.002: 2, 0.0023: 3}, 7)
    assert histogram.seconds == pytest.approx(10000.0103, abs=1e-6) and Histogram().counts == {}


@pytest.mark.gpu
def test_a_replayed_graph_times_its_waits_as_cuda_events_do_and_reading_does_not_wait():
    cache = KVManager(LAYOUT, CacheSettings(max_requests=1, max_tokens=256, offload="always"), "cuda")
    meter, graph = cache.pools.rows.meter, torch.cuda.CUDAGraph()
    meter.times_fetches = True
    with meter.waiting(1, True):
        torch.cuda._sleep(1)
    with no_collections(), torch.cuda.graph(graph), meter.waiting(1, True):
        torch.cuda._sleep(200_000_000)
    graph.replay()
    before = cache.stats().link.fetch_wait_seconds
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay(), graph.replay()
    end.record()
    meter.publish()
    assert cache.stats(wait=False).link.fetch_wait_seconds == before and not end.query()
    waited = cache.stats().link.fetch_wait_seconds - before
    assert waited == pytest.approx(start.elapsed_time(end) / 1000, rel=0.1)
