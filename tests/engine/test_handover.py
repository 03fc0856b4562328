"""Prefill in one engine and decode in another, over real NIXL. The oracle is an engine that does both."""

import pytest
from msgspec import structs

from hisparse import RequestError
from hisparse.transport.ring import Slot
from tests.conftest import HAS_GPU
from tests.engines import FP8_PAGE_BYTES, assert_settled, finish, prefill, tokens
from tests.support import TINY_MODEL, random_tokens, write_model


def decode(engine, prompt, sampling, ticket):
    result = engine.submit(prompt, sampling, ticket=ticket)
    while engine.unfinished:
        engine.step()
    return result


def hand_over(first, second, prompt, sampling):
    return decode(second, prompt, sampling, prefill(first, prompt, sampling))


@pytest.mark.long_except("theirs0", "theirs1")
@pytest.mark.parametrize(
    ("theirs", "ours", "dtype"),
    [
        ({"offload": "never"}, {"hot_rows": 9}, "bfloat16"),
        ({"spill_transport": "nixl"}, {"offload": "auto", "transfer": {"path": "direct"}}, "float32"),
        ({"hot_rows": 64}, {"offload": "never", "prefix_interval": 0}, "float32"),
    ],
)
def test_the_tokens_are_those_of_one_engine_whatever_the_settings(engine, theirs, ours, dtype):
    first, second = engine("prefill", dtype=dtype, **theirs), engine("decode", dtype=dtype, **ours)
    single = engine(dtype=dtype, offload="never")
    cases = [(1, tokens(5)), (254, tokens(6, temperature=1.0, seed=3)), (512, tokens(5)), (300, tokens(1))]
    for length, sampling in cases:
        prompt, before = random_tokens(length, seed=length), second.computed_tokens
        result = hand_over(first, second, prompt, sampling)
        assert result.token_ids == single.generate([prompt], sampling)[0].token_ids
        assert (result.cached_tokens, result.transfer_error) == (length, None)
        assert second.computed_tokens - before == sampling.max_tokens - 1
    assert (first.status().nixl_spill_bytes > 0) == ("spill_transport" in theirs)
    assert_settled(first, second)


@pytest.mark.long_except("float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_tokens_would_show_a_lost_chunk(engine, monkeypatch, dtype):
    """The chunk holds every offloaded row: losing a third of one layer's does not always change a token."""
    drain, calls = Slot.drain, iter(range(1000))
    monkeypatch.setattr(Slot, "drain", lambda *arguments: next(calls) == 0 or drain(*arguments))
    first, second = (engine(dtype=dtype, transfer={"chunk_bytes": 98304}) for _ in range(2))
    found = hand_over(first, second, prompt := random_tokens(700), tokens(12))
    assert found.cached_tokens == 700 and found.token_ids != first.generate([prompt], tokens(12))[0].token_ids


@pytest.mark.long
def test_pages_that_the_decoder_holds_are_not_sent(engine):
    first, second = (engine(role, dtype="float32") for role in ("prefill", "decode"))
    single = engine(dtype="float32", offload="never")
    base, sent = random_tokens(1000), []
    # An import that ends inside a page, a longer one, one that parts from them, and an unrelated one.
    for prompt in (base[:600], base[:856], base[:256] + random_tokens(600, 1), random_tokens(856, 2)):
        before = second.status().imports.bytes
        result = hand_over(first, second, prompt, tokens(6))
        assert result.token_ids == single.generate([prompt], tokens(6))[0].token_ids
        sent.append(second.status().imports.bytes - before)
    for _ in range(2):  # The second time, only the state is missing.
        result = hand_over(first, second, base[:768], tokens(6))
        assert result.token_ids == single.generate([base[:768]], tokens(6))[0].token_ids
        assert result.cached_tokens == 768
    page = sent[3] - sent[2]
    assert page > FP8_PAGE_BYTES and sent[3] - sent[1] == 2 * page
    assert_settled(first, second)


@pytest.mark.long_except("prompt", "weights")
@pytest.mark.parametrize("difference", ["prompt", "seed", "weights", "dtype", "config"])
def test_a_ticket_for_anything_else_ends_in_a_recompute(engine, tmp_path, difference):
    prompt, sampling = random_tokens(300), tokens(5, temperature=1.0, seed=1)
    options, cause = {"dtype": "float32"}, "for another request"
    if difference == "weights":
        options["model"], cause = (
            write_model(tmp_path, HAS_GPU, 1, **TINY_MODEL),
            "the weights' fingerprint is",
        )
    elif difference == "config":
        options["model"], cause = (
            write_model(tmp_path, HAS_GPU, **TINY_MODEL | {"rope_theta": 500}),
            "rope_theta is 500",
        )
    elif difference == "dtype":
        options["dtype"], cause = "bfloat16", "dtype is torch.bfloat16 at the sender"
    first, second = engine(**options), engine(dtype="float32", prefix_interval=0)
    ticket = prefill(
        first,
        [*prompt[:-1], 1] if difference == "prompt" else prompt,
        structs.replace(sampling, seed=2) if difference == "seed" else sampling,
    )
    result = decode(second, prompt, sampling, ticket)
    assert cause in result.transfer_error and result.cached_tokens == 0
    assert result.token_ids == second.generate([prompt], sampling)[0].token_ids
    assert_settled(first, second)


@pytest.mark.long
def test_tight_host_pools_make_hand_overs_wait_their_turn(engine):
    tight = {"host_bytes": 40 * FP8_PAGE_BYTES, "dtype": "float32", "max_requests": 3}
    first, second = engine("prefill", offload="auto", **tight), engine("decode", **tight)
    prompts = [random_tokens(500 + number, seed=number) for number in range(8)]
    exported, results = [first.submit(prompt, export=True) for prompt in prompts], []
    for _ in range(30):
        first.step()
    assert 0 < first.status().exports.pending < 8 and first.status().waiting
    while len(results) < 8 or second.unfinished:
        first.step(), second.step()
        while len(results) < 8 and exported[len(results)].finish_reason:
            results.append(
                second.submit(prompts[len(results)], tokens(20), ticket=exported[len(results)].ticket)
            )
    expected = engine(dtype="float32", offload="never").generate(prompts, tokens(20))
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    assert second.computed_tokens == 8 * 19
    assert_settled(first, second)


def test_a_host_pool_too_small_for_a_snapshot_ends_in_a_recompute(engine):
    roomy, small, prompt = engine(), engine(offload="never", host_bytes=FP8_PAGE_BYTES), random_tokens(300)
    result = small.submit(prompt, export=True)
    finish(small)
    assert result.ticket is None and "no room" in result.transfer_error
    other = small.submit([5, 6], tokens(60))
    result = small.submit(prompt, tokens(4), ticket=prefill(roomy, prompt, tokens(4)))
    while not result.finish_reason:
        small.step()
    assert "no room" in result.transfer_error and not other.finish_reason  # It waited for nobody.
    small.abort(other.id)
    assert result.token_ids == small.generate([prompt], tokens(4))[0].token_ids
    assert_settled(roomy, small)


def test_a_role_refuses_the_other_ones_work_and_an_abort_ends_the_lease(engine):
    first, second = engine("prefill"), engine("decode")
    ticket = prefill(first, [3, 4], tokens(1))
    for target, options, cause in (
        (first, {"ticket": ticket}, "prefill role does not import"),
        (second, {"export": True}, "decode role does not export"),
        (second, {"ticket": "text"}, "must be a Ticket"),
    ):
        with pytest.raises(RequestError, match=cause):
            target.submit([3, 4], **options)
    second.abort(second.submit([3, 4], ticket=ticket).id)
    assert_settled(first, second)
    assert first.status().exports.failures == {}
