"""No path shares rows between salts, and a ticket is good only for the request that made it."""

import pytest

from hisparse import Sampling
from hisparse.engine.identity import request_label
from tests.engines import EXACT, assert_settled, finish, prefill, tokens
from tests.support import random_tokens

PROMPT = random_tokens(260)


def test_a_prefix_is_reused_only_under_its_salt(make_engine):
    engine, salts = make_engine(), ("a", "a", "b", None, None, "b")
    results = [engine.generate([PROMPT], tokens(1, cache_salt=salt))[0] for salt in salts]
    assert [result.cached_tokens for result in results] == [0, 256, 0, 0, 256, 256]
    assert len({result.token_ids[0] for result in results}) == 1


def test_a_running_prompt_and_a_reply_are_shared_only_under_their_salt(make_engine):
    engine = make_engine(max_batch_tokens=200)
    results = [engine.submit(PROMPT, tokens(1, cache_salt=salt)) for salt in "aba"]
    finish(engine)
    assert [result.cached_tokens for result in results] == [0, 0, 256]
    (first,) = engine.generate([PROMPT[:254]], tokens(4, cache_salt="c"))
    turn = PROMPT[:254] + first.token_ids
    assert [engine.generate([turn], tokens(1, cache_salt=salt))[0].cached_tokens for salt in "dc"] == [0, 256]


def test_neither_a_ticket_nor_an_imported_prompt_serves_another_salt(engine):
    sender, receiver = engine("prefill", **EXACT), engine("decode", **EXACT)

    def hand_over(sent, received):
        before, ticket = receiver.status().imports.bytes, prefill(sender, PROMPT, tokens(1, cache_salt=sent))
        result = receiver.submit(PROMPT, tokens(2, cache_salt=received), ticket=ticket)
        finish(receiver)
        return result, receiver.status().imports.bytes - before

    (first, whole), (_, again), (_, other) = hand_over("a", "a"), hand_over("a", "a"), hand_over("b", "b")
    assert first.cached_tokens == 260 and again < other == whole
    for salt in ("c", None):
        stranger, moved = hand_over("a", salt)
        assert (stranger.cached_tokens, moved, stranger.token_ids) == (0, 0, first.token_ids)
        assert "refused" in stranger.transfer_error
    assert_settled(sender, receiver)


def test_the_label_covers_what_decides_the_first_token_and_nothing_else():
    def label(**options):
        return request_label([1, 2], Sampling(temperature=1, **options))

    deciding = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"top_k": 2}, {"min_p": 0.1}, {"logprobs": 0}]
    deciding += [{"repetition_penalty": 2}, {"logit_bias": {1: 1.0}}, {"bad_words": [[3]]}]
    deciding += [{"stop_token_ids": [4]}]
    assert len({label(**options) for options in deciding}) == len(deciding)
    later = {"max_tokens": 9, "min_tokens": 9, "presence_penalty": 1, "frequency_penalty": 1}
    assert label(**later, skip_special_tokens=False, ignore_eos=True) == label()


@pytest.mark.parametrize("salt", ["", 5, "x" * 1025], ids=["empty", "number", "long"])
def test_a_bad_salt_is_refused(salt):
    with pytest.raises(ValueError, match="cache_salt"):
        Sampling(cache_salt=salt)
