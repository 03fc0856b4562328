"""Later turns and branches. Their oracle is an engine that reuses nothing, so its prefix stays on the GPU."""

from collections import Counter
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hisparse.offload import runs
from tests.engine.test_handover import hand_over
from tests.engines import (
    EXACT,
    LAYOUT,
    assert_nothing_leaked,
    assert_settled,
    every_mode,
    finish,
    scraper,
    tokens,
    without_layers,
)
from tests.late import resume_in_background
from tests.support import random_tokens

PAGE = LAYOUT.page_tokens
MISHAPS = ("abort", "preempt", "evict")
TURN = st.tuples(
    st.integers(0, 9),  # Which earlier text it continues,
    st.sampled_from([0, 0, 10, 10, 300]),  # less so many tokens,
    st.sampled_from([1, 5, 245]),  # with so many new ones,
    st.sampled_from([2, 6]),  # and a reply so long.
    st.sampled_from([*MISHAPS, None]),  # What meets its resume,
    st.sampled_from([0, 2, 8]),  # and the steps after that.
)
SETTINGS = st.fixed_dictionaries(
    {
        "offload": st.sampled_from(["always", "auto", "never"]),
        "host_bytes": st.sampled_from([pages * LAYOUT.host_page_bytes for pages in (200, 40, 24)]),
        "prefix_interval": st.sampled_from([4096, PAGE]),
        "max_batch_tokens": st.sampled_from([4096, 200]),
    }
)


def befall(engine, mishap, turn):
    """The engine has two request slots."""
    if mishap == "abort":
        engine.abort(turn.id)
    elif mishap == "preempt":
        for token in (5, 6):
            engine.submit([token], tokens(1), priority=1)
    while mishap == "evict" and engine._scheduler.reuse.index.evict():
        pass


def is_resuming(engine, turn):
    return bool(turn.cached_tokens and not turn.token_ids and engine.cache.is_being_copied(turn.id))


def held_pages(engine):
    return engine.metrics().remembered_bytes // engine.cache.layout.host_page_bytes


@pytest.mark.long_except("True-preempt")
@pytest.mark.parametrize("mishap", [*MISHAPS, "full pool"])
@pytest.mark.parametrize("late", [False, True])
def test_a_turn_that_is_hit_as_it_resumes_has_the_same_bits(make_engine, monkeypatch, late, mishap):
    """It runs alone, and in the oracle's chunks, since products round by their shape."""
    options = {"dtype": "bfloat16", "kv_format": "fp8", "max_batch_tokens": PAGE, "max_requests": 2}
    engine, prompt = make_engine(offload="always", **options), random_tokens(2 * PAGE + 30)
    reply, host = tokens(6, logprobs=3), engine.cache.ledger.host
    engine.generate([prompt[:-9]], tokens(1))
    engine.cache.pools.arena.pages.units.fill_(255)
    engine.cache.pools.lines.windows.fill_(255)
    resume_in_background(engine.cache, monkeypatch, late)
    other = engine.submit([5, 6, 7], tokens(9))
    engine.step()
    taken = host.allocate((host.free_pages - 1) * (mishap == "full pool"))
    turn = engine.submit(prompt, reply)
    engine.step()
    assert is_resuming(engine, turn)
    befall(engine, mishap, turn)
    if mishap == "preempt":
        engine.step()
    engine.abort(other.id)
    if mishap == "abort":
        turn = engine.submit(prompt, reply)
    finish(engine)
    host.free(taken)
    (kept,) = make_engine(offload="never", prefix_interval=0, **options).generate([prompt], reply)
    assert (turn.cached_tokens, turn.preemptions) == (2 * PAGE, mishap == "preempt")
    assert (turn.token_ids, turn.logprobs) == (kept.token_ids, kept.logprobs)
    assert_nothing_leaked(engine)


def converse(engine, turns):
    """Returns each turn's prompt and result, and the mishaps that met a resume."""
    texts, results, met = [random_tokens(3 * PAGE + 8)], [], Counter()
    engine.generate(texts, tokens(1))
    for number, (which, cut, new, reply, mishap, steps) in enumerate(turns, 1):
        if not engine.unfinished:  # Alone, a turn would resume in line.
            engine.submit([5, 6, 7], tokens(8))
            engine.step()
        text = texts[-1 - which % len(texts)]
        prompt = text[: min(max(len(text) - cut, 1), 4 * PAGE)] + random_tokens(new, number)
        turn = engine.submit(prompt, tokens(reply, logprobs=1))
        engine.step()
        met[mishap] += is_resuming(engine, turn)
        befall(engine, mishap, turn)
        for _ in range(steps):
            engine.step()
        results.append((prompt, turn))
        texts.append(prompt + turn.token_ids)
    finish(engine)
    return results, met


@pytest.mark.long_except("20")
@pytest.mark.parametrize("examples", [20, 100])
def test_random_conversations_give_the_same_replies_and_leak_no_page(make_engine, monkeypatch, examples):
    monkeypatch.setattr(runs, "SHORTEST_SHARED_RUN", 1)  # So that even these short texts share blocks.
    make_engine = partial(make_engine, max_context=5 * PAGE)
    kept, met = make_engine(offload="never", prefix_interval=0), Counter()

    @given(SETTINGS, st.lists(TURN, min_size=6, max_size=8))
    @settings(max_examples=examples, deadline=None, derandomize=True, suppress_health_check=[*HealthCheck])
    def one(options, turns):
        with make_engine(max_requests=2, **options) as engine, monkeypatch.context() as patch:
            resume_in_background(engine.cache, patch)
            results, own = converse(engine, turns)
            assert_nothing_leaked(engine)
        met.update(own)
        for prompt, turn in results:
            if turn.cached_tokens and turn.token_ids:
                (same,) = kept.generate([prompt], tokens(len(turn.token_ids), logprobs=1))
                assert turn.logprobs == [pytest.approx(step, abs=1e-4) for step in same.logprobs]

    one()
    assert all(met[mishap] for mishap in MISHAPS), met


@every_mode
def test_a_shared_system_prompt_is_stored_once(make_engine, offload):
    engine, sizes, starts = without_layers(make_engine(offload=offload, max_context=4096)), [], []
    for user in range(1, 4):
        (turn,) = engine.generate([random_tokens(12 * PAGE) + random_tokens(300, user)], tokens(1))
        sizes.append(held_pages(engine)), starts.append(turn.cached_tokens)
    assert starts == [0, 0, 12 * PAGE] and engine.metrics().remembered_conversations == 3
    # The third adds a page, its block and windows. The second also adds windows where it parts.
    assert sizes[1] - sizes[0] < 2 * (sizes[2] - sizes[1]) < 12
    assert_nothing_leaked(engine)


def test_a_preemption_does_not_store_a_conversation_again(make_engine):
    def held(preempted):
        engine = without_layers(make_engine(max_context=4096, max_requests=1))
        turn = engine.submit(random_tokens(15 * PAGE - 9), tokens(12))
        while not turn.token_ids:
            engine.step()
        engine.submit([5], tokens(1), priority=preempted)
        finish(engine)
        assert turn.preemptions == preempted
        return held_pages(engine)

    assert held(preempted=1) == held(preempted=0) > 15


def test_a_decoder_stores_a_conversation_once_and_counts_what_was_not_sent(engine):
    first, second = (without_layers(engine(role, max_context=1 << 14)) for role in ("prefill", "decode"))
    text, sizes = random_tokens(60 * PAGE - 2), []
    for number in range(1, 4):
        turn = hand_over(first, second, text, tokens(4))
        text = text + turn.token_ids + random_tokens(PAGE - 4, number)
        sizes.append(held_pages(second))
    all_blocks = 60 * second.cache.layout.block_bytes() / second.cache.layout.host_page_bytes
    assert 0 < sizes[2] - sizes[1] < all_blocks
    assert scraper(second)("remembered_conversations") == 1
    assert scraper(second)("import_hit_tokens_total") == (60 + 61) * PAGE
    assert_settled(first, second)


@pytest.mark.long_except("always")
@every_mode
def test_a_turn_resumes_from_a_reply_that_shares_its_imports_pages(engine, monkeypatch, offload):
    monkeypatch.setattr(runs, "SHORTEST_SHARED_RUN", 1)
    first, second = engine("prefill", **EXACT), engine("decode", offload=offload, **EXACT)
    prompt, reply = random_tokens(3 * PAGE - 2), tokens(6, logprobs=1)
    prompt += [*hand_over(first, second, prompt, tokens(4)).token_ids, 7]
    imported, replied = second._scheduler.reuse.index._snapshots.values()
    assert replied.rows[:2].tolist() == imported.rows[:2].tolist()
    second.cache.pools.arena.pages.units.fill_(255)
    (turn,) = second.generate([prompt], reply)
    (kept,) = engine(offload="never", prefix_interval=0, **EXACT).generate([prompt], reply)
    assert turn.cached_tokens == 3 * PAGE
    assert turn.logprobs == [pytest.approx(step, abs=1e-4) for step in kept.logprobs]
    assert_settled(first, second)
