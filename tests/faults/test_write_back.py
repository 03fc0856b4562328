"""A copy of the NIXL spill transport that fails, or lands after its time is up."""

import itertools

import pytest
import torch
from msgspec import structs

from hisparse import CacheSettings, KVManager, TransferError
from hisparse.cache import shipping
from hisparse.transport.agent import Agent
from tests.caches import GLM, read_everything
from tests.driver import Driver

TOKENS = 3 * GLM.page_tokens


def fail_a_write(cache, number):
    write, writes = cache.pools.write_back.write, itertools.count(1)

    def write_or_fail(*extents):
        if next(writes) == number:
            raise torch.OutOfMemoryError
        write(*extents)

    cache.pools.write_back.write = write_or_fail


def roomy_cache(offload, device):
    options = {"offload": offload, "gpu_bytes": 1 << 23, "host_bytes": 40 * GLM.host_page_bytes}
    settings = CacheSettings(max_requests=2, max_tokens=TOKENS, spill_transport="nixl", **options)
    return KVManager(GLM, settings, device)


class LateRead:
    """It times out until `land` starts the real one."""

    def __init__(self, start):
        self._start, self._read = start, None

    def land(self):
        self._read = self._start()

    @property
    def over(self):
        return self._read is not None and self._read.over

    def wait(self, deadline):
        if self._read is None:
            raise TransferError("a NIXL READ took too long", "timeout")
        self._read.wait(deadline)


def test_a_failure_during_the_first_spill_harms_no_row_and_leaks_nothing(device):
    settings = CacheSettings(max_requests=5, max_tokens=TOKENS, offload="never", staging_rows=1024)
    budget = KVManager(GLM, settings, "cpu").gpu_bytes - 3 * (GLM.page_bytes + GLM.block_bytes())
    settings = structs.replace(settings, offload="auto", gpu_bytes=budget, spill_transport="nixl")
    with KVManager(GLM, settings, device) as cache:
        driver = Driver(cache)
        for request in "abcd":
            driver.admit(request, TOKENS)
            driver.step({request: TOKENS - 40})
        before = cache.stats().pools
        fail_a_write(cache, 2)
        with pytest.raises(torch.OutOfMemoryError):
            cache.admit("e", TOKENS)
        assert cache.stats().pools == before
        driver.step(dict.fromkeys("abcd", 1))
        driver.admit("e", TOKENS)
        driver.step(dict.fromkeys("abcde", 1))


@pytest.mark.parametrize("offload", ["auto", "always", "never"])
@pytest.mark.parametrize("failing", [1, 2], ids=["rows", "state"])
def test_a_save_that_fails_leaks_nothing_and_can_be_made_again(device, offload, failing):
    with roomy_cache(offload, device) as cache:
        driver = Driver(cache)
        driver.admit("a", TOKENS)
        driver.step({"a": GLM.page_tokens})
        earlier = cache.save("a")
        driver.step({"a": 70})
        before = cache.stats().pools
        fail_a_write(cache, failing)
        with pytest.raises(torch.OutOfMemoryError):
            cache.save("a")
        assert cache.stats().pools == before
        snapshot = cache.save("a")
        cache.release("a"), cache.drop(earlier)
        driver.admit("b", TOKENS, snapshot, history="a")
        read_everything(driver, "b")
        cache.release("b"), cache.drop(snapshot)
        assert [pool.used for pool in cache.stats().pools.values()] == [0, 0, 0]


def test_no_host_page_is_handed_out_until_a_read_that_timed_out_has_landed(device, monkeypatch):
    with roomy_cache("auto", device) as cache:
        driver, read, late = Driver(cache), Agent.read, []
        for request in "ab":
            driver.admit(request, TOKENS)
            driver.step({request: 70})

        def read_late(*arguments):
            late.append(LateRead(lambda: read(*arguments)))
            return late[-1]

        with monkeypatch.context() as patch, pytest.raises(TransferError):
            patch.setattr(Agent, "read", read_late)
            cache.save("a")
        cache.release("a")
        before = cache.stats().pools
        for call in (
            lambda: cache.admit("c", TOKENS),
            lambda: cache.save("b"),
            lambda: shipping.blank(cache.pools, 70),
        ):
            with pytest.raises(TransferError, match="READ took too long"):
                call()
            assert cache.stats().pools == before
        late[0].land()
        driver.admit("c", TOKENS, cache.save("b"), history="b")
        read_everything(driver, "c")
