"""Rows that were right once, or never written."""

import pytest
import torch

from hisparse import CacheSettings, KVManager
from hisparse.cache import pools
from hisparse.engine.graphs import GraphRunner
from tests.caches import GLM, V4, tight_cache
from tests.driver import Driver
from tests.support import small_layout


def test_rows_written_by_decode_survive_a_spill_and_come_back(device):
    cache = tight_cache(V4, device, 2, 1024, spare_pages=0, promote_pages=1)
    driver = Driver(cache)
    runner = GraphRunner(driver.forward)
    driver.admit("a", 1024)
    for _ in range(300):
        driver.step({"a": 1}, run=runner)
    assert cache.stats().total_reads.misses == 0
    driver.admit("b", 1024)
    assert cache.stats().spilled_pages == 2
    for _ in range(20):
        driver.step({"a": 1}, run=runner)
    assert cache.stats().total_reads.misses > 50
    cache.release("b")
    for _ in range(2):
        driver.step({"a": 1}, run=runner)
    before = cache.stats()
    for _ in range(20):
        driver.step({"a": 1}, run=runner)
    reads = cache.stats().total_reads - before.total_reads
    assert (before.promoted_pages, reads.resident, reads.hits, reads.misses) == (2, 20 * 2 * 8, 0, 0)
    assert runner.replays == (341 if device.type == "cuda" else 0)


@pytest.mark.long_except("torch", "1-v4", "8-glm")
@pytest.mark.parametrize("layout", [V4, GLM], ids=["v4", "glm"])
@pytest.mark.parametrize("queries", [1, 8])
def test_the_smallest_hot_buffer_returns_no_stale_draft_row(backend, layout, queries):
    """Drafts cross a page edge and are replaced, once by decode and once by prefill."""
    device, kernels = backend
    options = {"offload": "always", "max_queries": queries, "hot_rows": queries * 8}
    driver = Driver(tight_cache(layout, device, 1, 300, kernels=kernels, **options))
    driver.admit("a", 300)
    driver.step({"a": layout.page_tokens - 4})

    def newest(visible):
        return torch.arange(visible - 8, visible)

    for replacement in (queries, 9):
        for _ in range(8 // queries):
            driver.step({"a": queries})
        driver.cache.rollback("a", 7)
        driver.step({"a": replacement})
        driver.step({"a": queries}, choose=newest)


@pytest.mark.parametrize("layout", [V4, GLM], ids=["v4", "glm"])
@pytest.mark.parametrize(("offload", "spill"), [("always", "before"), ("auto", "before"), ("auto", "after")])
@pytest.mark.parametrize("past", [-1, 0, 1])
def test_rejected_drafts_leave_no_row_in_any_tier_at_the_hot_buffers_size(
    device, layout, offload, spill, past
):
    """The hot buffer ends at a page edge, and the kept history has `past` more rows than it does.

    Under "auto", a second request spills the first, before or after its drafts. Its release undoes that.
    """
    page, kept = layout.page_tokens, (128 + past) * layout.ratio
    cache = tight_cache(layout, device, 2, 4 * page, offload=offload, max_queries=8, hot_rows=128)
    driver = Driver(cache)

    def reads_from_pages(count, choose=lambda visible: torch.arange(124, 132)):
        before = cache.stats().total_reads
        driver.step({"a": count}, choose=choose)
        return (cache.stats().total_reads - before).resident

    driver.admit("a", 4 * page)
    driver.step({"a": kept - 1})
    if spill == "before":
        driver.admit("b", 4 * page)
    drafted = reads_from_pages(8, lambda visible: torch.arange(visible - 8, visible))
    cache.rollback("a", 7)
    driver.step({"a": 20})  # A prefill writes past the hot buffer.
    assert bool(drafted) == bool(reads_from_pages(1)) == (spill == "after")
    if spill == "after":
        driver.admit("b", 4 * page)
    assert reads_from_pages(1) == 0
    cache.release("b")
    assert bool(reads_from_pages(1)) == bool(cache.stats().promoted_pages) == (offload == "auto")


def test_an_earlier_request_in_the_same_place_changes_no_eviction(device):
    def hot_rows_after(earlier_steps):
        settings = CacheSettings(max_requests=2, max_tokens=128, offload="always")
        driver = Driver(cache := KVManager(GLM, settings, device))
        driver.admit("keeps the spill area in use", 1)
        for request, steps, rows in (("earlier", earlier_steps, GLM.top_k), ("later", 6, 64)):
            cache.release("earlier")
            driver.admit(request, 128)
            torch.manual_seed(0)
            driver.step({request: 64})
            for _ in range(steps):
                driver.step({request: 1}, choose=lambda _, rows=rows: torch.randperm(rows)[: GLM.top_k])
        return [sorted(rows) for rows in cache.pools.rows.hot.position_of[:, 1].tolist()]

    assert hot_rows_after(20) == hot_rows_after(0)


@pytest.mark.parametrize(("queries", "hot_rows"), [(1, 29), (3, 43)])
def test_garbage_in_scratch_memory_changes_no_eviction(backend, monkeypatch, queries, hot_rows):
    device, kernels = backend
    options = {"offload": "always", "max_queries": queries, "hot_rows": hot_rows}
    layout = small_layout(index_topk=13).only([1])
    noise = torch.Generator()  # Of its own, so that both runs select the same rows.

    def hot_rows_by_step(low, high):
        def dirty(make):
            def make_dirty(*arguments, **named):
                tensor = make(*arguments, **named)
                words = tensor[: len(tensor) // 4 * 4].view(torch.int32) if make is allocate else tensor
                if words.dtype == torch.int32:
                    # Plausible slots and rows, and in every other word a plausible stamp above them.
                    small, stamps = torch.randint(low, high, (2, *words.shape), generator=noise)
                    words.copy_(small + (stamps * (stamps % 2) << 16))
                return tensor

            return make_dirty

        with monkeypatch.context() as patch:
            allocate, held = pools.allocate_device, []
            for owner, name in (
                (pools, "allocate_device"),
                (torch, "empty_like"),
                (torch.Tensor, "new_empty"),
            ):
                patch.setattr(owner, name, dirty(getattr(owner, name)))
            torch.manual_seed(0)
            settings = CacheSettings(max_requests=3, max_tokens=301, **options)
            driver = Driver(KVManager(layout, settings, device, kernels))
            driver.admit("a", 301)
            driver.step({"a": 219})
            for _ in range(4):
                driver.step({"a": queries})
                held.append(driver.cache.pools.rows.hot.position_of[0, 0].tolist())
        assert driver.cache.stats().total_reads.misses > hot_rows
        return held

    clean, dirty = hot_rows_by_step(0, 1), hot_rows_by_step(-50, 200)
    assert dirty == clean
    for slots in dirty:
        rows = [row for row in slots if row >= 0]
        assert len(set(rows)) == len(rows)
