"""Helpers for tests that run an engine. The fixtures that make one are in conftest.py."""

import pytest
import torch
from prometheus_client import CollectorRegistry

from hisparse import Sampling
from hisparse.metrics.collector import EngineCollector
from tests.support import small_layout, wait_until

# In float32, tokens do not depend on how requests are batched or chunked.
EXACT = {"dtype": "float32", "kv_format": "float32", "max_context": 1024}
LAYOUT = small_layout()
FP8_PAGE_BYTES = small_layout(kv_format="fp8").host_page_bytes
every_mode = pytest.mark.parametrize("offload", ["always", "auto", "never"])


def tokens(count, **options):
    return Sampling(max_tokens=count, ignore_eos=True, **options)


def without_layers(engine):
    """Replaces the model by one that costs nothing and writes no rows. A token depends on its place."""
    launch, size = engine._launch, engine.vocabulary.size

    def logits_by_place(batch):
        ends = [(s.tokens[s.computed + count - 1], s.computed + count) for s, count in batch.items()]
        logits = torch.eye(size)[[2 + (7 * token + place) % (size - 2) for token, place in ends]]
        engine._runner = lambda token_ids, step: logits
        return launch(batch)

    engine._launch = logits_by_place
    return engine


def finish(engine):
    for _ in range(5000):
        engine.step()
        if not engine.unfinished:
            return
    pytest.fail("the engine hangs")


def assert_nothing_leaked(engine):
    while engine._scheduler.reuse.index.evict():
        pass
    assert [pool.used for pool in engine.cache.stats().pools.values()] == [0, 0, 0]


def prefill(engine, prompt, sampling):
    result = engine.submit(prompt, sampling, export=True)
    finish(engine)
    assert len(result.token_ids) == 1
    return result.ticket


def assert_settled(*engines):
    for engine in engines:
        wait_until(lambda e=engine: not (e.step() or e._exports.hold_memory or e._imports.hold_memory))
        assert_nothing_leaked(engine)


def scraper(engine):
    registry = CollectorRegistry()
    registry.register(EngineCollector(engine.metrics))
    return lambda name, **labels: registry.get_sample_value(f"hisparse_{name}", labels)
