"""Selections made in the background, in micro-batches, and hot buffers that take up a budget's slack."""

from functools import partial

import pytest
import torch

from hisparse import CacheSettings, KVManager
from hisparse.engine.graphs import GraphRunner
from tests.driver import Driver
from tests.support import small_layout


@pytest.mark.parametrize(("requests", "pad_to"), [(5, 8), (50, 50), (150, 170), (70, 140)])
@pytest.mark.parametrize("offload", ["always", "never"])
def test_a_background_selection_reads_the_best_rows(device, requests, pad_to, offload):
    layout, length, steps = small_layout().only([1]), 120, 9
    cache = KVManager(layout, CacheSettings(max_requests=pad_to, max_tokens=256, offload=offload), device)
    layer, rows = cache.layer(1), torch.randn(requests, length + steps, 32)
    # Whole numbers, so scores are exact. The last key element falls with the position, so none tie.
    keys = torch.randint(8, (requests, length + steps, 16)) * 256.0
    keys[..., -1] = 255 - torch.arange(length + steps)

    def forward(x, step, select=True):
        layer.append(step, x[:, :32])
        layer.append_keys(step, x[:, 32:48])
        if select:
            return layer.gather(layer.select_top_k(step, x[:, None, 48:], x[:, -1:], background=True))

    for request in range(requests):
        cache.admit(request, 256)
    history = torch.cat([rows, keys], 2)[:, :length].flatten(0, 1).to(device)
    forward(history, cache.begin_step(dict.fromkeys(range(requests), length)), select=False)
    runner = GraphRunner(partial(forward, select=True))
    for position in range(length, length + steps):
        queries, x = torch.randint(3, (requests, 16)).float(), torch.zeros(pad_to, 64)
        queries[:, -1] = 1
        x[:requests] = torch.cat([rows[:, position], keys[:, position], queries], 1)
        found = runner(x.to(device), cache.begin_step(dict.fromkeys(range(requests), 1), pad_to)).cpu()
        closed = slice(3, position + 1, 4)
        best = (keys[:, closed] @ queries[..., None])[..., 0].topk(8).indices.sort().values
        assert torch.equal(found[:requests], rows[:, closed][torch.arange(requests)[:, None], best])
        assert not found[requests:].any()
    assert (cache.stats().total_reads.misses > 8 * requests) == (offload == "always")


def test_gpu_memory_that_no_page_can_use_goes_to_hot_rows():
    layout = small_layout(index_topk=64)

    def cache(spare_bytes, **options):
        given = {"max_requests": 2, "max_tokens": 4096, "offload": "always"} | options
        least = KVManager(layout, CacheSettings(**given), "cpu").gpu_bytes
        return KVManager(layout, CacheSettings(**given, gpu_bytes=least + spare_bytes), "cpu")

    def misses(cache):
        driver, turns = Driver(cache), iter(torch.arange(64 * 24).view(-1, 64).repeat_interleave(2, 0) % 192)
        for request in "ab":
            driver.admit(request, 4096)
        driver.step({"a": 800})
        for _ in range(24):
            driver.step({"a": 1}, choose=lambda rows: next(turns))
        return cache.stats().total_reads.misses

    one_more_page = 2 * (layout.page_bytes + 2 * 64 * 8)  # With the state of its slots, for each request.
    assert cache(one_more_page - 1).pools.geometry.hot_rows == 128
    assert cache(one_more_page).pools.geometry.hot_rows == 192
    assert cache(1 << 24).pools.geometry.hot_rows == 8 * 64
    assert cache(1 << 24, hot_rows=130).pools.geometry.hot_rows == 130
    assert cache(1 << 24, offload="auto").pools.geometry.hot_rows == 128
    assert misses(cache(1 << 24)) == 2 * 192 < misses(cache(0))
