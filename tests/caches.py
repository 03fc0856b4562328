"""Layouts, and helpers for tests that run a cache without a model."""

import random

import torch
from msgspec import structs

from hisparse import CacheSettings, CapacityError, KVManager
from tests.driver import Driver
from tests.support import REAL_ROWS, SMALL_GLM, SMALL_V41, small_layout

LAYOUTS = {
    "v4-fp8": small_layout(kv_format="fp8", **REAL_ROWS),
    "v4-bfloat16": small_layout(kv_format="bfloat16"),
    "v4-float32": small_layout(),
    "glm-fp8": small_layout(SMALL_GLM, "fp8", kv_lora_rank=512, qk_rope_head_dim=64),
    "v4.1-fp8": small_layout(SMALL_V41, "fp8"),
}
V4, GLM = LAYOUTS["v4-float32"], small_layout(SMALL_GLM)


def tight_cache(layout, device, requests, tokens, spare_pages=0, kernels=None, **options):
    """A cache with the least GPU memory for its requests, and `spare_pages` more."""
    settings = CacheSettings(max_requests=requests, max_tokens=tokens, **options)
    least = KVManager(layout, settings, "cpu").gpu_bytes
    cache = KVManager(
        layout, structs.replace(settings, gpu_bytes=least + spare_pages * layout.page_bytes), device, kernels
    )
    cache.pools.arena.pages.units.fill_(255)
    return cache


def four_resident_requests(device, tokens, **options):
    """A driver with "a" to "d" prefilled one by one. A fifth request makes them spill."""
    settings = CacheSettings(max_requests=5, max_tokens=tokens, offload="never", staging_rows=1024)
    budget = KVManager(GLM, settings, "cpu").gpu_bytes - 3 * (GLM.page_bytes + GLM.block_bytes())
    settings = structs.replace(settings, offload="auto", gpu_bytes=budget, **options)
    driver = Driver(KVManager(GLM, settings, device))
    for request in "abcd":
        driver.admit(request, tokens)
        driver.step({request: tokens - 40})
    return driver


def admit_until_refused(cache, tokens):
    for count in range(100_000):
        try:
            cache.admit(count, tokens)
        except CapacityError as error:
            return count, error


def churn(driver, rounds, tokens, run=None):
    """Random admissions, prefills, mixed and padded batches, rollbacks and releases."""
    cache, rng, live = driver.cache, random.Random(1), {}
    for number in range(rounds):
        if len(live) < cache.settings.max_requests and rng.random() < 0.3:
            live[number] = rng.randint(tokens // 4, tokens)
            driver.admit(number, live[number])
        counts = {}
        for request in rng.sample(sorted(live), len(live)):
            left, prefill = live[request] - cache.length(request), cache.length(request) < live[request] - 40
            counts[request] = (
                min(rng.randint(1, tokens // 2), left - 40) if prefill else min(rng.randint(1, 3), left)
            )
        step = driver.step(counts, pad_to=cache.settings.max_requests, run=run)
        driver.check_whole_histories(step, counts)
        for request, count in counts.items():
            if cache.length(request) == live[request] or rng.random() < 0.02:
                cache.release(request)
                del live[request]
            elif rng.random() < 0.3:
                cache.rollback(request, rng.randint(0, min(count, 8)))
    for request in live:
        cache.release(request)


def read_everything(driver, request):
    rows, k = driver.cache.length(request) // driver.layout.ratio, driver.layout.top_k
    starts = iter(range(1 << 20))
    step = driver.step(
        {request: rows // k + 1},
        choose=lambda _: (next(starts) // len(driver.layout.groups) * k + torch.arange(k)) % rows,
    )
    driver.check_whole_histories(step, [request])
