"""Requests that outgrow the length that they were admitted with."""

import pytest

from hisparse import CapacityError, RequestError
from tests.caches import GLM, V4, read_everything, tight_cache
from tests.driver import Driver


@pytest.mark.long_except("auto-local", "always-nixl-v4")
@pytest.mark.parametrize("layout", [V4, GLM], ids=["v4", "glm"])
@pytest.mark.parametrize(
    ("offload", "transport"),
    [("auto", "local"), ("always", "local"), ("never", "local"), ("auto", "nixl"), ("always", "nixl")],
)
def test_requests_that_grow_from_one_token_keep_every_row(device, layout, offload, transport):
    page = layout.page_tokens
    with tight_cache(layout, device, 2, 8 * page, offload=offload, spill_transport=transport) as cache:
        driver = Driver(cache)
        for request in "ab":
            driver.admit(request, 1)
        for end in (3, page, page + 2, 3 * page + 2, 7 * page):
            for request in "ab":
                driver.grow(request, end)
                driver.step({request: end - 1 - cache.length(request)})
            driver.step({"a": 1, "b": 1})
        for request in "ab":
            driver.grow(request, 8 * page)
            read_everything(driver, request)
        assert (cache.stats().pools["host"].used > 0) == (offload != "never")
        cache.release("a"), cache.release("b")
        assert [(pool.used, pool.reserved) for pool in cache.stats().pools.values()] == [(0, 0)] * 3


@pytest.mark.parametrize(("offload", "pool"), [("never", "gpu"), ("always", "host")])
def test_a_refused_growth_names_the_pool_and_changes_nothing(device, offload, pool):
    page = GLM.page_tokens
    options = {"host_bytes": 12 * GLM.host_page_bytes} if pool == "host" else {}
    spare = -4 * (pool == "gpu")
    driver = Driver(tight_cache(GLM, device, 2, 8 * page, spare_pages=spare, offload=offload, **options))
    driver.admit("a", 8 * page), driver.admit("b", 3 * page)
    driver.step({"a": 5 * page, "b": 2 * page})
    before = driver.cache.stats()
    with pytest.raises(CapacityError) as refusal:
        driver.cache.grow("b", 8 * page)
    assert (refusal.value.pool, refusal.value.permanent, driver.cache.stats()) == (pool, False, before)
    with pytest.raises(RequestError, match=f"room for {page} more"):
        driver.step({"b": page + 1})
    driver.cache.release("a")
    driver.grow("b", 8 * page)
    driver.step({"b": 5 * page})
    read_everything(driver, "b")


def test_a_request_never_shrinks_and_stays_within_the_caches_longest(device):
    cache = tight_cache(GLM, device, 1, 200)
    cache.admit("a", 100)
    cache.grow("a", 10)
    cache.begin_step({"a": 100})
    for request, tokens, cause in [
        ("a", 201, "max_tokens"),
        ("a", 1.5, "max_tokens"),
        ("b", 5, "not admitted"),
    ]:
        with pytest.raises(RequestError, match=cause):
            cache.grow(request, tokens)
