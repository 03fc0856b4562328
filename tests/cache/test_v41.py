"""V4.1's layout: rows of two ratios, several selections among one layer's, and its FP4 formats."""

import pytest
import torch

from hisparse import CacheSettings, ConfigError, KVManager, LayoutError, RequestError, load_layout
from hisparse.kernels.rows.paging import translate
from tests.caches import tight_cache
from tests.driver import Driver
from tests.support import SMALL_V41, ints, small_layout

FP8, FP4 = small_layout(SMALL_V41, "fp8"), small_layout(SMALL_V41, "fp4")


def noise(tokens, size, device):
    return torch.randint(256, (tokens, size), dtype=torch.uint8).to(device)


def test_every_kernel_reads_the_right_rows_at_both_ratios(backend):
    device, kernels = backend
    cache = tight_cache(FP8, device, 2, 256, kernels=kernels, offload="always", max_queries=2, verify_rows=1)
    driver = Driver(cache)
    driver.admit("a", 256), driver.admit("b", 256)
    driver.step({"a": 67, "b": 3})
    for counts in ({"a": 1, "b": 2}, {"b": 1, "a": 2}, {"a": 2}):
        driver.step(counts)
    checks = cache.stats().checks
    assert checks.checked > 150 and checks.wrong == 0


def test_selections_among_the_same_rows_share_a_hot_buffer(device):
    driver = Driver(tight_cache(FP8, device, 1, 512, offload="always"))
    driver.admit("a", 512)
    driver.step({"a": 201})
    driver.step({"a": 1}, choose=lambda visible: torch.tensor([3, 50, visible - 1]))
    stats = driver.cache.stats()
    assert {group: (own.misses, own.hits) for group, own in stats.reads.items()} == {
        1: (2, 1),
        3: (2, 1),
        4: (2, 4),
    }
    assert stats.link.device_to_host_bytes["append"] == (101 + 101 + 202) * 584


def test_a_later_selection_ends_an_earlier_one_among_the_same_rows():
    cache = tight_cache(FP8, "cpu", 1, 64, offload="always")
    cache.admit("a", 64)
    step, none = cache.begin_step({"a": 1}), ints([[-1] * 8], "cpu")
    first, second = (cache.layer(layer).select(step, none) for layer in (4, 5))
    assert len([*cache.layer(6).read(second)]) == 1
    with pytest.raises(RequestError, match="selected again"):
        cache.layer(4).read(first)
    with pytest.raises(RequestError, match="does not share the selection of layer 4"):
        cache.layer(6).read(first)
    with pytest.raises(RequestError, match="layer 5 has no indexer keys of its own"):
        cache.layer(5).append_keys(step, torch.zeros(1, 128))


@pytest.mark.parametrize("offload", ["always", "never"])
@pytest.mark.parametrize(("holder", "selector", "ratio"), [(1, 1, 2), (4, 5, 1)])
def test_the_best_keys_choose_the_rows(device, offload, holder, selector, ratio):
    cache = KVManager(FP8, CacheSettings(max_requests=1, max_tokens=256, offload=offload), device)
    cache.admit("a", 256)
    score = torch.zeros(201)
    score[(best := torch.randperm(200 // ratio)[:8].sort().values * ratio + ratio - 1)] = 1
    numbers = torch.arange(201.0)[:, None].expand(-1, 512).contiguous()
    for tokens in (slice(200), slice(200, 201)):
        step = cache.begin_step({"a": len(score[tokens])})
        cache.layer(holder).append(step, numbers[tokens].to(device))
        cache.layer(holder).append_keys(step, score[tokens, None].repeat(1, 128).to(device))
    ones = torch.ones(1, 2, 128, device=device)
    selection = cache.layer(selector).select_top_k(step, ones, ones[..., 0], background=True)
    assert torch.equal(
        cache.layer(selector + 1).gather(selection)[0, :, -1].sort().values.cpu(), best.float()
    )


def test_fp4_rows_keys_and_windows_come_back_as_they_were_packed(backend):
    device, kernels = backend
    cache = tight_cache(FP4, device, 1, 128, kernels=kernels, offload="always", verify_rows=1)
    cache.admit("a", 128)
    rows, keys, windows = (noise(72, size, device) for size in (288, 68, 528))
    for tokens in (slice(0, 70), slice(70, 71), slice(71, 72)):
        step = cache.begin_step({"a": tokens.stop - tokens.start})
        for layer, ratio in ((cache.layer(1), 2), (cache.layer(4), 1)):
            layer.append(step, rows[tokens]), layer.append_keys(step, keys[tokens])
            window, newest = layer.append_window(step, windows[tokens]), tokens.stop // ratio - 1
            wanted = ints([[0, 7, 20, 31, 32, 33, newest, -1]] * step.shape.tokens, device)
            *_, part = layer.read(layer.select(step, wanted))
            closing = wanted[-1, :7].long() * ratio + ratio - 1
            assert torch.equal(part.store.read(part.slots[-1, :7])[:, 0], rows[closing])
            store, table, _ = layer.keys
            slots = translate(table, step.tokens.line[-1:], wanted[-1:, :7], store.page_rows)
            assert torch.equal(store.read(slots[0])[:, 0], keys[closing])
    assert torch.equal(window.store.read(torch.arange(60, 72) % window.ring)[:, 0], windows[60:])
    assert cache.stats().checks.checked > 20 and not cache.corrupted()
    cache.pools.host_rows.stores[4].pages[:, 0, 287] ^= 1
    layer.select(cache.begin_step({"a": 1}), wanted)
    assert cache.corrupted() == ["a"]


def test_the_values_of_fp4_rows_are_neither_taken_nor_given():
    cache = tight_cache(FP4, "cpu", 1, 64)
    cache.admit("a", 64)
    step, layer, ones = cache.begin_step({"a": 1}), cache.layer(4), torch.ones(1, 2, 128)
    for call in (
        lambda: layer.append(step, torch.zeros(1, 512)),
        lambda: layer.append_window(step, torch.zeros(1, 512)),
        lambda: layer.select_top_k(step, ones, ones[..., 0]),
        lambda: layer.gather(layer.select(step, ints([[-1] * 8], "cpu"))),
    ):
        with pytest.raises(LayoutError, match="append packed rows, and use `select` and `read`"):
            call()


def test_half_as_many_hot_rows_fit_at_ratio_2():
    layout, sizes = load_layout("deepseek-v4.1-flash"), {"max_requests": 1, "max_tokens": 64}
    assert KVManager(layout, CacheSettings(**sizes, hot_rows=9216), "cpu").gpu_bytes
    with pytest.raises(ConfigError, match=r"9,217 hot rows exceed the limit for deepseek-v4\.1-flash, 9,216"):
        KVManager(layout, CacheSettings(**sizes, hot_rows=9217), "cpu")
