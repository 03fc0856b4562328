"""The planner's miss counts, against the real cache, plain sets and an exhaustive search."""

import itertools

import numpy as np
import pytest

from hisparse import load_layout
from hisparse.planner import misses
from hisparse.planner.misses import miss_rates
from hisparse.traces.replay import ReplaySettings, replay
from hisparse.traces.trace import Trace, load_trace
from tests.support import SMALL_GLM, small_layout


def random_trace(rows, layers, k, seed=0):
    """Low rows are popular, and some selections are short."""
    random, topk = np.random.default_rng(seed), np.full((len(rows), layers, k), -1, np.int32)
    for step, layer in np.ndindex(topk.shape[:2]):
        chosen = np.argsort(random.random(rows[step]) * (3 + np.arange(rows[step])))[
            : k - (step % 7 == layer)
        ]
        topk[step, layer, : len(chosen)] = chosen
    return Trace(topk, np.array(rows))


@pytest.mark.parametrize(("policy", "hot_rows"), [("decayed", 300), ("lru", 128)])
def test_the_curve_is_what_the_real_cache_counts(policy, hot_rows):
    trace, settings = load_trace("sample"), ReplaySettings(top_k=128, hot_rows=hot_rows, policy=policy)
    counted = replay(trace, load_layout("deepseek-v4-flash"), settings).miss_rate
    (rates,) = miss_rates([trace], 128, [hot_rows], None)
    assert getattr(rates, policy) == pytest.approx(counted, rel=1e-9) and counted > 0.02


@pytest.mark.parametrize(("policy", "jump"), [("decayed", 12), ("lru", 60)])
def test_a_trace_that_starts_empty_stalls_and_jumps_misses_as_in_the_real_cache(policy, jump):
    trace = random_trace([0, 0, 1, 1, 4, *range(5, 30), *range(30 + jump, 130)], 2, 8)
    settings = ReplaySettings(hot_rows=16, policy=policy, warmup_steps=3)
    counted = replay(trace, small_layout(SMALL_GLM), settings).miss_rate
    assert getattr(miss_rates([trace], 8, [16], 3)[0], policy) == pytest.approx(counted)


@pytest.mark.parametrize("seed", range(4))
def test_beladys_bound_is_the_least_of_every_way_to_evict(seed):
    trace, hot_rows = random_trace([8] * 14, 1, 2, seed), 4
    least = {frozenset([7]): 0}  # The fewest misses that lead to each content. Row 7 was appended.
    for step, rows in enumerate(trace.topk[:, 0].tolist()):
        selected, after = set(rows) - {-1}, {}
        for hot, count in least.items():
            kept = selected | ({7} if step == 0 else set())
            for others in itertools.combinations(hot - kept, min(len(hot - kept), hot_rows - len(kept))):
                content = frozenset(kept.union(others))
                after[content] = min(after.get(content, 99), count + len(selected - hot))
        least = after
    (rates,) = miss_rates([trace], 2, [hot_rows], 0)
    assert rates.belady * (trace.topk >= 0).sum() == pytest.approx(min(least.values()))


def test_a_loop_one_row_too_long_defeats_lru_but_not_belady():
    trace = Trace(np.arange(164, dtype=np.int32).reshape(-1, 1, 1) % 11, np.full(164, 11))
    tight, enough = miss_rates([trace], 1, [10, 11], None)
    assert (tight.lru, tight.belady, enough.lru) == (1, 0.1, 0)


def test_traces_pool_by_selected_rows_and_a_narrow_one_gets_a_buffer_in_proportion(monkeypatch):
    loop = Trace(np.arange(50, dtype=np.int32).reshape(-1, 1, 1) % 5, np.full(50, 5))
    still = Trace(np.tile(np.arange(4, dtype=np.int32), (20, 3, 1)), np.full(20, 9))
    for cells in (1 << 24, 1):  # All layers together, and one by one.
        monkeypatch.setattr(misses, "_MOST_CELLS", cells)
        small, large = miss_rates([loop, still], 4, [16, 20], 10)
        assert (small.lru, large.lru) == (40 / (40 + 120), 0)
    monkeypatch.setattr(misses, "MOST_STEPS", 20)
    assert miss_rates([loop, still], 4, [16], 10)[0].lru == 10 / (10 + 120)
