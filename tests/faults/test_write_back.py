"""A copy of the NIXL spill transport that fails, or lands after its time is up."""

import itertools
from contextlib import closing

import pytest
import torch

from hisparse import CacheSettings, KVManager, TransferError
from hisparse.cache import shipping
from hisparse.cache.writeback import WriteBack
from hisparse.transport.agent import Agent
from hisparse.transport.extents import Extents
from tests.caches import GLM, V4, four_resident_requests, read_everything
from tests.driver import Driver

TOKENS = 3 * GLM.page_tokens


def fail_a_write(cache, number):
    write, writes = cache.pools.write_back.write, itertools.count(1)

    def write_or_fail(*extents):
        if next(writes) == number:
            raise torch.OutOfMemoryError
        write(*extents)

    cache.pools.write_back.write = write_or_fail


def roomy_cache(offload, device, layout=GLM):
    options = {"offload": offload, "gpu_bytes": 1 << 23, "host_bytes": 40 * layout.host_page_bytes}
    settings = CacheSettings(
        max_requests=2, max_tokens=3 * layout.page_tokens, spill_transport="nixl", **options
    )
    return KVManager(layout, settings, device)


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


def time_out(monkeypatch, call):
    """Makes the call's first READ time out, and returns that."""
    read, late = Agent.read, []

    def read_late(*arguments):
        late.append(LateRead(lambda: read(*arguments)))
        return late[-1]

    with monkeypatch.context() as patch, pytest.raises(TransferError):
        patch.setattr(Agent, "read", read_late)
        call()
    return late[0]


def test_a_failure_during_the_first_spill_harms_no_row_and_leaks_nothing(device):
    driver = four_resident_requests(device, TOKENS, spill_transport="nixl")
    with driver.cache as cache:
        before = cache.stats().pools
        fail_a_write(cache, 2)
        with pytest.raises(TransferError, match="no memory"):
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
        driver = Driver(cache)
        for request in "ab":
            driver.admit(request, TOKENS)
            driver.step({request: 70})
        late = time_out(monkeypatch, lambda: cache.save("a"))
        cache.release("a")
        before = cache.stats().pools
        for call in (
            lambda: cache.admit("c", TOKENS),
            lambda: cache.save("b"),
            lambda: shipping.blank(cache, 70),
        ):
            with pytest.raises(TransferError, match="READ took too long"):
                call()
            assert cache.stats().pools == before
        late.land()
        driver.admit("c", TOKENS, cache.save("b"), history="b")
        read_everything(driver, "c")


def test_no_row_is_written_through_to_a_page_under_a_read_that_timed_out(device, monkeypatch):
    with roomy_cache("always", device, V4) as cache:
        driver = Driver(cache)
        driver.admit("a", 768)
        driver.step({"a": 256})
        cache.save("a")
        driver.step({"a": 4})
        late = time_out(monkeypatch, lambda: cache.begin_step({"a": 1}))
        cache.rollback("a", 4)  # The spill now has nothing to write.
        with pytest.raises(TransferError, match="READ took too long"):
            cache.begin_step({"a": 1})
        late.land()
        for _ in range(8):
            driver.step({"a": 1})
        read_everything(driver, "a")


def test_a_read_that_timed_out_still_brings_its_own_bytes(device, monkeypatch):
    first, second = (torch.full((4096,), value, dtype=torch.uint8, device=device) for value in (1, 2))
    targets = Extents.of(memory := torch.zeros(8192, dtype=torch.uint8))
    with closing(WriteBack(device)) as write_back:
        late = time_out(monkeypatch, lambda: write_back.write(Extents.of(first), targets.cut(0, 4096)))
        with pytest.raises(TransferError):
            write_back.write(Extents.of(second), targets.cut(4096, 8192))
        late.land()
    assert memory.tolist() == [1] * 4096 + [0] * 4096
