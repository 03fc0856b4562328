"""Rows that are read from, or written to, the wrong place."""

import pytest
import torch
from msgspec import structs

from hisparse import RequestError, load_layout
from hisparse.kernels.backend import TRITON
from hisparse.kernels.rows import codec
from hisparse.kernels.rows.store import RowStore
from hisparse.layout import formats
from hisparse.memory.device import available_bytes
from hisparse.memory.headroom import available_host_bytes
from hisparse.units import GIB, MIB
from tests.caches import GLM, LAYOUTS, V4, tight_cache
from tests.driver import Driver
from tests.faults.attending import LAYOUT, Attending
from tests.support import ints, poisoned_store


@pytest.mark.parametrize("layout", [GLM, LAYOUTS["glm-fp8"]], ids=["float32", "fp8"])
def test_each_of_three_packed_layers_reads_its_own_rows_from_every_tier(device, layout):
    assert layout.groups[1] == (1, 2, 3)
    driver = Driver(tight_cache(layout, device, 2, 320, spare_pages=1, max_queries=3))
    driver.admit("a", 320)
    driver.step({"a": 200}), driver.step({"a": 1})
    driver.admit("b", 320)
    driver.step({"a": 20})
    for _ in range(2):
        driver.step({"a": 1}, choose=lambda visible: torch.arange(0, 200, 25))
    driver.cache.release("b")
    driver.step({"a": 1})
    stats = driver.cache.stats()
    assert stats.reads[1].resident and stats.reads[1].hits and stats.reads[1].misses and stats.promoted_pages


@pytest.mark.parametrize("prompt", [120, 121, 122, 123])
def test_rows_of_prefill_and_decode_meet_whatever_the_prompts_length(device, prompt):
    """Decode passes token 128, which ends a ratio-128 group, and token 256, which also ends a page."""
    counts, model = [prompt, *[1] * 9, 122, *[1] * 6], Attending(device)
    cache = model.cache("always")
    cache.admit("a", 1024)
    assert torch.equal(model.run(cache, "a", counts), model.resident(counts))
    assert cache.stats().total_reads.misses > 20

    # A resident run finds its slots in the same way, so the places are checked against a dictionary too.
    driver = Driver(tight_cache(V4, device, 1, 1024, offload="always"))
    driver.admit("a", 1024)
    for count in counts:
        step = driver.step({"a": count}, choose=lambda visible: torch.arange(max(visible - 8, 0), visible))
        driver.check_whole_histories(step, ["a"])


def test_rows_beyond_four_gib_are_exact(backend):
    device, kernels = backend
    format = formats.v4_fp8()
    far = RowStore.empty(format, 7_500_000, 64, device)  # Untouched host memory costs nothing.
    assert far.pages.numel() > 1 << 32
    rows, slots = torch.randint(-8, 8, (3, 512)).float().to(device), ints([5, 3_700_000, 7_499_999], device)
    kernels.append(rows, (far, slots))
    near = poisoned_store(format, 3, 64, device)
    kernels.copy_rows(far, near, slots, ints([0, 1, 2], device))
    assert torch.equal(codec.gather(near, ints([0, 1, 2], device)), rows)
    assert torch.equal(codec.gather(far, slots), rows)


def test_a_request_at_the_far_end_of_huge_pools_is_exact(triton_device):
    """Pages lie beyond 2^32 bytes, and blocks beyond 2^31 words. Untouched host memory costs nothing."""
    device, layout = triton_device, LAYOUT.only([1])
    counts = [4, 1] if device.type == "cpu" else [301, 1, 1, 1]  # The interpreter is slow.
    if available_bytes(device) < 10 * GIB or available_host_bytes() < 6 * GIB:
        pytest.skip("needs 10 GiB of free memory")
    model = Attending(device, layout, 1 << 16)
    sizes = {"gpu_bytes": 9000 * MIB, "host_bytes": 4200 * MIB, "max_requests": 4096, "max_tokens": 1 << 16}
    with model.cache("always", TRITON, hot_rows=18, **sizes) as cache:
        pools = cache.pools
        pools.arena.begin_spilling()
        pools.arena.pages.count = (1 << 32) // layout.page_bytes + 1
        pools.host.allocate((1 << 32) // layout.host_page_bytes + 1)
        cache.admit("a", 1024)
        found = [model.run(cache, "a", counts[:1])]
        cache.admit("b", 1024, cache.save("a"))
        cache.release("a")
        found.append(model.run(cache, "b", counts[1:]))
        assert torch.equal(torch.cat(found, 1), model.resident(counts, TRITON))
        assert cache.stats().total_reads.misses and pools.arena.blocks.units.numel() > 1 << 33


def test_a_pipeline_stage_keeps_the_models_layer_numbers(device):
    layout = structs.replace(load_layout("deepseek-v4-flash").only(range(31, 43)), top_k=8)
    driver = Driver(tight_cache(layout, device, 1, 300, offload="always"))
    driver.admit("a", 300)
    for count in (280, 1, 1):
        driver.check_whole_histories(driver.step({"a": count}), ["a"])
    with pytest.raises(RequestError, match="layer 2 is not in"):
        driver.cache.layer(2)
    with pytest.raises(RequestError, match="request 'b' is not admitted"):
        driver.cache.begin_step({"a": 1, "b": 1})
    driver.step({"a": 1})
