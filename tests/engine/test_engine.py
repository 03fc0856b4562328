import json
import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers

from hisparse import CapacityError, Engine, EngineSettings, RequestError, Sampling
from hisparse.engine.sampling import sample
from hisparse.engine.sequence import Pick
from tests import oracle
from tests.engines import LAYOUT, assert_nothing_leaked, every_mode, finish, tokens
from tests.late import resume_in_background
from tests.support import TINY_MODEL, random_tokens, write_model


@pytest.fixture(scope="module")
def reference(folder):
    return oracle.load_reference(folder)


def test_chunked_and_mixed_batches_give_transformers_tokens(make_engine, reference, device):
    engine = make_engine(offload="always", max_batch_tokens=100, max_requests=3)
    prompts = [random_tokens(length, seed=length) for length in (1, 127, 255, 2, 258, 129)]
    results = engine.generate(prompts, tokens(12))
    for prompt, result in zip(prompts, results, strict=True):
        assert (len(result.token_ids), result.finish_reason) == (12, "length")
        oracle.assert_greedy(reference, prompt, result.token_ids)
    assert engine.cache.stats().total_reads.misses > 50
    assert (engine._runner.replays > 5) == (device.type == "cuda")
    assert_nothing_leaked(engine)


@pytest.mark.long_except("fp8")
@pytest.mark.parametrize(
    ("dtype", "kv_format"), [("bfloat16", "fp8"), ("bfloat16", "bfloat16"), ("float32", "float32")]
)
def test_tokens_do_not_depend_on_the_offload_mode(make_engine, dtype, kv_format):
    shared = random_tokens(600)
    prompts = [[*shared, 5], [*shared, 6, 7], random_tokens(300, seed=1)]
    results = [
        make_engine(dtype=dtype, kv_format=kv_format, offload=offload).generate(prompts, tokens(20))
        for offload in ("always", "never", "auto")
    ]
    assert results[0] == results[1] == results[2]
    assert [result.cached_tokens for result in results[0]] == [0, 512, 0]


@pytest.mark.long_except("auto")
@every_mode
def test_a_continued_prompt_recomputes_at_most_a_page_and_gives_the_same_tokens(make_engine, offload):
    first = random_tokens(4000)
    second = first + random_tokens(50, seed=1)
    engine = make_engine(offload=offload, max_context=4200)
    engine.generate([first], tokens(3))
    engine.cache.pools.arena.pages.units.fill_(255)
    engine.cache.pools.lines.windows.fill_(255)
    for rings in engine.cache.pools.lines.ring_stacks.values():
        rings.fill_(math.nan)
    before = engine.computed_tokens
    (hit,) = engine.generate([second], tokens(10))
    assert hit.cached_tokens == 3840 and engine.computed_tokens - before == 160 + 50 + 9
    (miss,) = make_engine(offload="never", max_context=4200, prefix_interval=0).generate([second], tokens(10))
    assert miss.cached_tokens == 0 and hit.token_ids == miss.token_ids
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("late", [False, True])
def test_a_large_resume_and_the_saves_run_beside_a_decode(make_engine, reference, monkeypatch, late):
    engine, prompt = make_engine(offload="always"), random_tokens(520)
    held = resume_in_background(engine.cache, monkeypatch, late)
    first = engine.submit(prompt, tokens(2))
    engine.step()
    assert len(held) == late and not first.token_ids  # It has stopped at the edge that is being saved.
    finish(engine)
    engine.cache.pools.lines.windows.fill_(255)
    other = engine.submit(edge := random_tokens(255, seed=1), tokens(6))
    engine.step(), engine.step()
    assert len(held) == late  # Its first page is being saved, which its next step must wait for.
    turn = engine.submit(prompt := [*prompt, 7], tokens(4))
    assert engine.step() == [other] and len(held) == late
    assert engine.step() == [other, turn] and turn.cached_tokens == 512
    finish(engine)
    oracle.assert_greedy(reference, prompt, turn.token_ids)
    oracle.assert_greedy(reference, edge, other.token_ids)
    assert_nothing_leaked(engine)


@pytest.mark.long
def test_a_conversation_resumes_from_the_last_page_of_the_reply(make_engine, reference):
    engine, prompt = make_engine(offload="always"), random_tokens(250)
    (first,) = engine.generate([prompt], tokens(270))
    prompt += [*first.token_ids, 9, 9]
    (second,) = engine.generate([prompt], tokens(5))
    assert second.cached_tokens == 512 and len(engine._scheduler.reuse.index._snapshots) == 1
    oracle.assert_greedy(reference, prompt, second.token_ids)


def test_snapshots_are_kept_at_intervals_and_where_prompts_part(make_engine):
    engine, base = make_engine(max_context=2048, prefix_interval=512), random_tokens(1792)

    def cached(shared_tokens, seed):
        return engine.generate([base[:shared_tokens] + random_tokens(300, seed)], tokens(1))[0].cached_tokens

    assert [engine.generate([base], tokens(1))[0].cached_tokens for _ in range(2)] == [0, 1536]
    assert [cached(1100, 1), cached(800, 2), cached(800, 3), cached(255, 4)] == [1024, 512, 768, 0]
    assert engine.generate([[3, *base[1:]]], tokens(1))[0].cached_tokens == 0


@every_mode
def test_unused_prefixes_make_way(make_engine, offload):
    engine = make_engine(offload=offload, host_bytes=16 * LAYOUT.host_page_bytes)
    prompts = [random_tokens(520, seed) for seed in range(8)]
    first = [engine.generate([prompt], tokens(2))[0] for prompt in prompts]
    again = [engine.generate([prompts[index]], tokens(2))[0] for index in (7, 0)]
    assert [result.cached_tokens for result in again] == [512, 0]
    assert [result.token_ids for result in again] == [first[7].token_ids, first[0].token_ids]
    assert_nothing_leaked(engine)


def test_a_step_that_fails_leaves_no_wrong_state(make_engine, reference):
    engine, prompt = make_engine(offload="always"), random_tokens(250)
    result, runner = engine.submit(prompt, tokens(12)), engine._runner

    def interrupted(token_ids, step):
        raise KeyboardInterrupt

    for _ in range(3):
        engine.step(), engine.step()
        engine._runner = interrupted
        with pytest.raises(KeyboardInterrupt):
            engine.step()
        engine._runner = runner
    finish(engine)
    (later,) = engine.generate([prompt + result.token_ids], tokens(3))
    assert (result.cached_tokens, later.cached_tokens) == (0, 256)
    oracle.assert_greedy(reference, prompt, result.token_ids + later.token_ids)


def test_a_step_that_fails_after_sampling_does_not_change_a_seeded_reply(make_engine, monkeypatch):
    def sample_then_fail(*arguments):
        sample(*arguments)
        raise torch.OutOfMemoryError

    engine, prompt, sampling = make_engine(), random_tokens(50), tokens(12, temperature=1.0, seed=3)
    (undisturbed,), result = engine.generate([prompt], sampling), engine.submit(prompt, sampling)
    engine.step(), engine.step()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr("hisparse.engine.engine.sample", sample_then_fail)
        engine.step()
    finish(engine)
    assert result.token_ids == undisturbed.token_ids and len(set(result.token_ids)) > 6


def test_prefixes_stay_when_evicting_them_would_not_help(make_engine):
    engine = make_engine(offload="always", max_context=2400, host_bytes=26 * LAYOUT.host_page_bytes)
    known = random_tokens(300)
    engine.generate([known], tokens(1))
    long = [engine.submit([token], tokens(2300)) for token in (2, 3, 4)]
    engine.step()
    assert [len(result.token_ids) for result in long] == [1, 1, 0]
    for result in long:
        engine.abort(result.id)
    assert {result.finish_reason for result in long} == {"abort"}
    assert engine.generate([known], tokens(1))[0].cached_tokens == 256


@pytest.mark.long
def test_a_reply_does_not_replace_a_snapshot_that_another_prompt_ends_at(make_engine):
    engine, prompt = make_engine(), random_tokens(250)
    first = engine.submit(prompt, tokens(270))
    while len(first.token_ids) < 20:
        engine.step()
    other = [*prompt, *first.token_ids[:10], 5, 5]
    hit = engine.submit(other, tokens(1))
    finish(engine)
    assert hit.cached_tokens == engine.generate([other], tokens(1))[0].cached_tokens == 256


def test_a_request_that_waits_for_a_shared_prefix_keeps_its_place(make_engine):
    engine, prompt = make_engine(max_requests=2, max_batch_tokens=200), random_tokens(600)
    _, twin, later = (engine.submit(each, tokens(30)) for each in (prompt, prompt, [3]))
    while not twin.token_ids:
        engine.step()
    assert (twin.cached_tokens, later.token_ids) == (512, [])


def test_a_request_that_can_never_run_is_refused_at_once(make_engine):
    engine = make_engine(offload="always", host_bytes=2 * LAYOUT.host_page_bytes)
    with pytest.raises(CapacityError, match="host pool") as refusal:
        engine.generate([[1], random_tokens(600)])
    assert refusal.value.permanent
    for prompt, cause in (
        ([1] * 1020, "context of 1,024"),
        ([], "empty"),
        ([1, 258], "token id 258 at place 1"),
        ([-1], "outside the vocabulary"),
        ([True], "not a token id"),
        ([1.0], "not a token id"),
        (None, "text or a list"),
        ("\ud800", "cannot be tokenized"),
    ):
        with pytest.raises(RequestError, match=cause):
            engine.submit(prompt)
    for options in ({"max_tokens": 0}, {"temperature": math.nan}, {"top_p": 0}, {"seed": 1.5}):
        with pytest.raises(RequestError, match=next(iter(options))):
            Sampling(**options)
    assert engine.unfinished == 0 and engine.step() == []


def test_a_reply_stops_at_the_end_token(tmp_path):
    folder, settings = write_model(tmp_path, **TINY_MODEL), EngineSettings(max_context=64, device="cpu")
    (free,) = Engine(folder, settings).generate(["Hello"], tokens(10))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [free.token_ids[3]]}))
    (stopped,) = Engine(folder, settings).generate(["Hello"], Sampling(max_tokens=10))
    assert (stopped.prompt_tokens, stopped.finish_reason) == (5, "stop")
    assert stopped.token_ids == free.token_ids[: free.token_ids.index(free.token_ids[3]) + 1]


def test_a_seed_gives_the_same_tokens_in_any_batch(make_engine):
    engine, prompt = make_engine(), random_tokens(20)
    (alone,) = engine.generate([prompt], tokens(15, temperature=1, top_p=0.9, seed=1))
    others = [
        engine.submit(prompt, tokens(15, temperature=t, top_p=0.9, seed=s))
        for t, s in ((0, 1), (1, 2), (1, 1))
    ]
    finish(engine)
    assert [result.token_ids == alone.token_ids for result in others] == [False, False, True]


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, [1, 4, 0, 2, 3]),
        (0.5, 1, [1, 16, 0, 4, 9]),
        (1, 0.69, [0, 4, 0, 0, 3]),
        (1, 1e-9, [0, 1, 0, 0, 0]),
        (1e-300, 1, [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_tempered_nucleus(device, temperature, top_p, weights):
    sampling, rng = Sampling(temperature=temperature, top_p=top_p), random.Random(0)
    logits = torch.tensor([1.0, 4, 0, 2, 3], device=device).log().expand(20_000, -1)
    sequences = [SimpleNamespace(sampling=sampling, draw=rng.random(), adjusts_logits=False) for _ in logits]
    counts = Counter(pick.token for pick in sample(logits, sequences))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / len(logits) for token in range(5)] == pytest.approx(
        [w / sum(weights) for w in weights], abs=0.012
    )


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(5, 1.0, 0), (0, 1.0, 0.2), (6, 0.7, 0), (12, 0.9, 0.3), (1000, 1.0, 1)]
)
def test_filters_combine_as_in_transformers(device, top_k, top_p, min_p):
    logits = scores = torch.randn(1, 30)
    warpers = [transformers.TemperatureLogitsWarper(1.5), transformers.TopKLogitsWarper(top_k or 30)]
    for warper in (*warpers, transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    sampling = Sampling(temperature=1.5, top_k=top_k, top_p=top_p, min_p=min_p)
    evenly = [SimpleNamespace(sampling=sampling, draw=n / 2000, adjusts_logits=False) for n in range(2000)]
    counts = Counter(pick.token for pick in sample(logits.to(device).expand(2000, -1), evenly))
    assert [counts[token] / 2000 for token in range(30)] == pytest.approx(
        scores.softmax(1)[0].tolist(), abs=0.001
    )


def test_options_stay_with_their_own_request_in_a_batch(make_engine):
    engine, prompt = make_engine(), random_tokens(10)
    options = [{"logit_bias": {5: 9}, "frequency_penalty": 2}, {}, {"repetition_penalty": 0.2, "logprobs": 1}]
    options += [{"temperature": 1, "seed": 1, "top_k": 4, "logprobs": 3, "bad_words": ["a", [5, 6]]}]
    together = [engine.submit(prompt, tokens(5, **each)) for each in options]
    finish(engine)
    for each, result in zip(options, together, strict=True):
        (alone,) = engine.generate([prompt], tokens(5, **each))
        assert result.token_ids == alone.token_ids
        assert result.logprobs == (
            alone.logprobs and [pytest.approx(row, abs=1e-3) for row in alone.logprobs]
        )


def test_a_peers_note_must_be_a_pick_for_the_request():
    pick, asked = Pick(7, {3: -0.5, 7: -2.0}), Sampling(logprobs=1)
    assert Pick.from_bytes(pick.to_bytes(), asked, 8) == pick and Pick(7).to_bytes() == b"\x07\0\0\0"
    for wrong in (Pick(7), Pick(7, {3: 0}), Pick(7, {8: 0, 7: 0}), Pick(7, {7: 0}, 6)):
        assert Pick.from_bytes(wrong.to_bytes(), asked, 8) is None
    assert Pick.from_bytes(pick.to_bytes(), Sampling(), 8) is Pick.from_bytes(b"", Sampling(), 8) is None
