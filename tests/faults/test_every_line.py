"""Ctrl-C at each line that a call of the cache runs. Afterwards every row is right, or the cache refuses."""

import contextlib
import functools
import random
import sys
from collections import Counter

import pytest
import torch
from msgspec import structs

from hisparse import KVManager, RequestError
from hisparse.cache import shipping
from tests.caches import GLM, four_resident_requests, read_everything
from tests.driver import Driver
from tests.faults.attending import Attending
from tests.support import ROOT

CPU, TOKENS, SAMPLE = torch.device("cpu"), 3 * GLM.page_tokens, 4
FILES = (
    *(str(ROOT / "hisparse" / name) for name in ("cache", "offload", "kernels/rows")),
    contextlib.__file__,
)
sample_or_all = pytest.mark.parametrize("sample", [SAMPLE, pytest.param(None, marks=pytest.mark.long)])


def run(call, stop_at=None):
    """Returns how often each line ran, or raises before the run of a line that `stop_at` names."""
    counts, earlier = Counter(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line":
            counts[line := (frame.f_code.co_filename, frame.f_lineno)] += 1
            if (line, counts[line]) == stop_at:
                raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(FILES) else None

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(earlier)
    return counts


def interrupt_everywhere(make_case, sample):
    """At the first and the last run of each line. Returns whether the cache refused, for each."""
    make_case().cache.close()  # What is made only once must not shift the draws.
    torch.manual_seed(0)
    with (case := make_case()).cache:
        points = sorted({(line, n) for line, count in run(case.call).items() for n in (1, count)})
        case.check()
    refused = []
    for point in random.Random(0).sample(points, min(sample or len(points), len(points))):
        torch.manual_seed(0)
        with (case := make_case()).cache as cache:
            with pytest.raises(KeyboardInterrupt) as caught:  # Kept, so that no finaliser helps.
                run(case.call, point)
            refused.append(cache.failure is not None)
            try:
                assert_refuses(cache) if cache.failure else case.check()
            except AssertionError as error:
                raise AssertionError(f"after Ctrl-C at {point}") from error
            del caught
    return refused


def assert_refuses(cache):
    for call in (
        lambda: cache.begin_step({"a": 1}),
        lambda: cache.admit("f", 1),
        lambda: cache.save("a"),
        lambda: shipping.blank(cache, 1),
    ):
        with pytest.raises(RequestError, match="unusable, since KeyboardInterrupt"):
            call()


@functools.cache
def tight_settings():
    with four_resident_requests(CPU, TOKENS, host_bytes=1 << 22).cache as cache:
        return cache.settings


class Rows:
    """Five requests, of which some have spilled and have hot rows. The oracle is the driver's."""

    def __init__(self, action, **options):
        self.driver = driver = Driver(KVManager(GLM, structs.replace(tight_settings(), **options), CPU))
        for request in "abcd":  # Without the driver's selections, which would take most of the time.
            driver.admit(request, TOKENS)
            step = driver.cache.begin_step({request: TOKENS - 40})
            for layer in GLM.layers:
                rows = driver.written[request, layer.index].random_(-15, 16)
                driver.cache.layer(layer.index).append(step, rows[: TOKENS - 40])
        self.cache, self.call = driver.cache, getattr(self, action)
        self.snapshots = [self.cache.save("a")]
        if action != "admit":
            driver.admit("e", TOKENS // 2 if action == "grow" else TOKENS)
            driver.step(dict.fromkeys("abcde", 1))
        if action == "promote":
            self.cache.release("b"), self.cache.release("e")
        self.lengths = {request: self.cache.length(request) for request in self.cache._requests}

    def decode(self):
        self.driver.step(dict.fromkeys("abcde", 1))

    def mixed(self):
        self.driver.step({"a": 1, "b": 7, "c": 1, "d": 1})

    def promote(self):
        self.cache.begin_step({}, pad_to=1)

    def admit(self):
        self.driver.written |= {
            ("e", n): rows.clone() for (r, n), rows in self.driver.written.items() if r == "a"
        }
        self.cache.admit("e", TOKENS, self.snapshots[0])

    def grow(self):
        self.cache.grow("e", TOKENS)

    def rollback(self):
        for request in "abcd":
            self.cache.rollback(request, 1)

    def release(self):
        self.cache.release("b")

    def ship(self):
        self.snapshots.append(self.cache.save("b"))
        self.snapshots.append(shipping.blank(self.cache, 150, self.snapshots[0], 1).snapshot)
        self.cache.drop(self.snapshots[0])

    def check(self):
        """Rolls an unfinished step back, reads through hot buffers and staging, and empties the pools."""
        cache, driver, k = self.cache, self.driver, GLM.top_k
        live = list(cache._requests)
        for request in self.lengths.keys() & live:
            cache.rollback(request, max(cache.length(request) - self.lengths[request], 0))
        # What the hot buffers claim to hold is read first, before it can be evicted.
        hot = cache.pools.rows.hot.position_of.clone()
        for request in live:
            held = hot[:, cache._requests[request].line].unique()
            for rows in held[(held >= 0) & (held <= cache.length(request))].long().split(k):
                driver.step({request: 1}, choose=lambda _, rows=rows: rows)
        for request in live:
            read_everything(driver, request)
            cache.release(request)
        for snapshot in self.snapshots:
            cache.drop(snapshot)
        assert [pool.used for pool in cache.stats().pools.values()] == [0, 0, 0]
        assert not cache.pools.host.references.any()


@sample_or_all
@pytest.mark.parametrize(
    "action", ["decode", "mixed", "promote", "admit", "grow", "rollback", "release", "ship"]
)
def test_rows_are_right_or_the_cache_refuses(action, sample):
    refused = interrupt_everywhere(lambda: Rows(action), sample)
    assert sample or (any(refused) == (action != "rollback") and not all(refused))


@pytest.mark.long
@pytest.mark.parametrize("action", ["admit", "ship"])
def test_the_same_holds_when_nixl_writes_pages_back(action):
    assert any(interrupt_everywhere(lambda: Rows(action, spill_transport="nixl"), 60))


class Layers:
    """Real V4 layers, with windows and a selection in the background. The oracle is a resident run."""

    def __init__(self, model, count, expected):
        self.model, self.count, self.expected = model, count, expected
        self.cache = model.cache("always", hot_rows=16)
        self.cache.admit("a", 256)
        model.run(self.cache, "a", [99])

    def call(self):
        self.model.run(self.cache, "a", [self.count])

    def check(self):
        self.cache.rollback("a", self.cache.length("a") - 99)
        assert torch.equal(self.model.run(self.cache, "a", [self.count, 1]), self.expected)


@sample_or_all
@pytest.mark.parametrize("count", [1, 5], ids=["decode", "prompt"])
def test_a_step_of_real_layers_can_be_rolled_back_and_repeated_or_the_cache_refuses(count, sample):
    model = Attending(CPU)
    expected = model.resident([99, count, 1])[:, 99:]
    refused = interrupt_everywhere(lambda: Layers(model, count, expected), sample)
    assert sample or 0 < sum(refused) < len(refused)


def test_ctrl_c_between_resolve_and_fetch_fails_the_cache_and_its_step(monkeypatch):
    case = Rows("decode")

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with case.cache as cache:
        rows, step = cache.pools.rows, cache.begin_step(dict.fromkeys("abcde", 1))
        selected = torch.zeros(5, GLM.top_k, dtype=torch.int32)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(rows, "kernels", rows.kernels._replace(copy_rows=interrupt))
            cache.layer(0).select(step, selected)
        assert_refuses(cache)
        with pytest.raises(RequestError, match="unusable"):
            cache.layer(0).select(step, selected)
