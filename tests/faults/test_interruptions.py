"""A lack of memory or Ctrl-C at any point at which the cache prepares a copy."""

import itertools

import pytest
import torch

from hisparse import RequestError
from tests.caches import GLM, four_resident_requests, read_everything
from tests.engines import finish, tokens
from tests.support import random_tokens

TOKENS = 3 * GLM.page_tokens


def fail_a_copy(patch, number, kind):
    """Every list of slots, pages or ranges passes through `from_numpy`."""
    from_numpy, calls = torch.from_numpy, itertools.count(1)

    def convert_or_fail(array):
        if next(calls) == number:
            raise kind
        return from_numpy(array)

    patch.setattr(torch, "from_numpy", convert_or_fail)


def spill_restore_and_bring_back(cache):
    cache.admit("e", TOKENS, cache.save("a"))
    cache.release("b")
    cache.release("e")
    for _ in range(3):
        cache.begin_step({}, pad_to=1)


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_after_an_error_anywhere_every_row_is_right_or_the_cache_refuses(device, monkeypatch, kind, stride):
    refused = []
    for number in itertools.count(1, stride):
        driver = four_resident_requests(device, TOKENS, host_bytes=1 << 22)
        with driver.cache as cache:
            try:
                with monkeypatch.context() as patch:
                    fail_a_copy(patch, number, kind)
                    spill_restore_and_bring_back(cache)
                break
            except kind:
                refused.append(cache.failure is not None)
            cache.release("e")
            if not cache.failure:
                for request in "acd":
                    read_everything(driver, request)
                continue
            for call in (
                lambda: cache.begin_step({"a": 1}),
                lambda: cache.admit("f", 1),
                lambda: cache.save("a"),
            ):
                with pytest.raises(RequestError, match=f"unusable, since {kind.__name__}"):
                    call()
    assert cache.stats().spilled_pages and cache.stats().promoted_pages
    assert not refused[0] and sum(refused) > 10 // stride  # A save changes no page.


def test_an_engine_whose_pages_were_left_half_moved_makes_no_further_token(make_engine, monkeypatch):
    with make_engine(prefix_interval=0) as engine:
        first, second = (engine.submit(random_tokens(600, seed), tokens(20)) for seed in range(2))
        engine.step()
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            fail_a_copy(patch, 1, torch.OutOfMemoryError)
            engine.abort(first.id)
        for call in (lambda: finish(engine), lambda: engine.submit([5])):
            with pytest.raises(RequestError, match="make a new one"):
                call()
        engine.abort(second.id)
        assert (second.finish_reason, len(second.token_ids), engine.unfinished) == ("abort", 1, 0)
