"""Each field of a request does what it says. The oracle is transformers."""

from collections import Counter

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from hisparse.server.fields import NO_EFFECT, REFUSED
from tests import oracle
from tests.servers import CHAT, COMPLETIONS, cached_tokens, token_ids
from tests.support import random_tokens

PROMPT, END = random_tokens(12), 1


@pytest.fixture(scope="module")
def reference(folder):
    return oracle.load_reference(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def plain(local):
    return token_ids(local.complete(PROMPT))


def assert_greedy_under(reference, reply, *processors):
    logits = oracle.reference_logits(reference, PROMPT + reply[:-1])[len(PROMPT) - 1 :]
    process = transformers.LogitsProcessorList(processors)
    scores = [process(torch.tensor([PROMPT + reply[:at]]), line[None]) for at, line in enumerate(logits)]
    assert reply == [int(line.argmax()) for line in scores]


def biased(bias):
    return transformers.SequenceBiasLogitsProcessor({(token,): float(value) for token, value in bias.items()})


def test_salts_a_a_b_find_0_512_and_0_cached_tokens(local):
    replies = [local.complete(random_tokens(520), max_tokens=1, cache_salt=salt) for salt in "aab"]
    assert [*map(cached_tokens, replies)] == [0, 512, 0]


def test_logit_bias_and_then_the_repetition_penalty(local, reference, plain):
    bias = {plain[0]: -100, PROMPT[0]: 6, 9: 7}
    replies = [token_ids(local.complete(PROMPT, logit_bias=bias, repetition_penalty=p)) for p in (1, 3, 0.3)]
    assert len({*map(tuple, [plain, *replies])}) == 4
    for reply, penalty in zip(replies, (1.0, 3.0, 0.3), strict=True):
        assert_greedy_under(
            reference, reply, biased(bias), transformers.RepetitionPenaltyLogitsProcessor(penalty)
        )


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 1), (-1.5, 2)])
def test_presence_and_frequency_penalties_count_the_reply_alone(local, reference, presence, frequency):
    def penalise(ids, scores):
        """transformers has neither, so this is OpenAI's formula."""
        counts = Counter(ids[0, len(PROMPT) :].tolist())
        return biased({0: 0} | {t: -presence - frequency * n for t, n in counts.items()})(ids, scores)

    bias = {PROMPT[0]: 3}
    reply = local.complete(PROMPT, logit_bias=bias, presence_penalty=presence, frequency_penalty=frequency)
    assert token_ids(reply) != token_ids(local.complete(PROMPT, logit_bias=bias))
    assert_greedy_under(reference, token_ids(reply), biased(bias), penalise)


def test_bad_words_of_one_token_and_of_several(local, reference, tokenizer):
    a, b, c = tokenizer.encode("abc").ids
    bias = {a: 60, b: 40, c: 20}
    for words, expected in ((["a"], "bbbbbb"), (["aaa", "ab"], "aacaac")):
        reply = local.complete(PROMPT, max_tokens=6, logit_bias=bias, bad_words=words)
        banned = transformers.NoBadWordsLogitsProcessor([tokenizer.encode(word).ids for word in words])
        assert_greedy_under(reference, token_ids(reply), biased(bias), banned)
        assert reply["choices"][0]["text"] == expected


def test_min_tokens_holds_off_every_way_to_stop(local, reference, tokenizer):
    (a,) = tokenizer.encode("a").ids
    for last, fields in ((END, {}), (a, {"stop_token_ids": [a]})):
        reply = local.complete(PROMPT, logit_bias={last: 50}, min_tokens=3, ignore_eos=False, **fields)
        least = transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), 3, [END, last])
        assert_greedy_under(reference, token_ids(reply), biased({last: 50}), least)
        assert (token_ids(reply)[3:], reply["choices"][0]["finish_reason"]) == ([last], "stop")
    assert local.complete(PROMPT, logit_bias={a: 50}, min_tokens=3, stop="a")["choices"][0]["text"] == "aaa"
    (choice,) = local.complete(PROMPT, max_tokens=5, min_tokens=5, ignore_eos=True)["choices"]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (5, "length")


def test_what_stops_a_reply_is_in_its_text_only_if_asked_for(local, tokenizer):
    (a,) = tokenizer.encode("a").ids
    for fields, whole in (({"stop_token_ids": [a]}, "a"), ({"stop": "aa"}, "aa")):
        for included in (False, True):
            reply = local.complete(PROMPT, logit_bias={a: 50}, include_stop_str_in_output=included, **fields)
            assert (reply["choices"][0]["text"], token_ids(reply)) == (whole * included, [a] * len(whole))


def test_special_tokens_are_shown_if_asked_for(local, tokenizer):
    for skip in (True, False):
        reply = local.complete([0, 70], logit_bias={END: 50}, echo=True, skip_special_tokens=skip)
        assert reply["choices"][0]["text"] == tokenizer.decode([0, 70] + [END] * 8, skip_special_tokens=skip)


def test_top_k_and_min_p_narrow_the_draws_to_transformers_tokens(local, reference):
    logits = oracle.reference_logits(reference, PROMPT[:2])[-1:]
    for fields, warper in (
        ({"top_k": 3}, transformers.TopKLogitsWarper(3)),
        ({"min_p": 0.6}, transformers.MinPLogitsWarper(0.6)),
    ):
        reply = local.complete(PROMPT[:2], max_tokens=1, n=48, temperature=1, seed=0, **fields)
        kept = warper(None, logits)[0].isfinite().nonzero()[:, 0].tolist()
        assert {choice["token_ids"][0] for choice in reply["choices"]} == set(kept) and len(kept) > 1


def test_logprobs_are_the_models_own_whole_streamed_and_in_a_chat(local, reference):
    fields = {
        "temperature": 2,
        "seed": 1,
        "logit_bias": {END: -100, 9: 3},
        "return_tokens_as_token_ids": True,
    }
    chat = local.chat("Hi", logprobs=True, top_logprobs=3, **fields)
    prompt, reply = chat["prompt_token_ids"], token_ids(chat)
    expected = oracle.reference_logits(reference, prompt + reply[:-1])[len(prompt) - 1 :].log_softmax(1)
    whole = local.complete(prompt, logprobs=3, **fields)["choices"][0]["logprobs"]
    events = local.events(COMPLETIONS, fields | {"prompt": prompt, "max_tokens": 8, "logprobs": 3})
    assert whole == {key: [v for e in events for v in e["choices"][0]["logprobs"][key]] for key in whole}
    assert whole["tokens"] == [f"token_id:{token}" for token in reply]
    entries = chat["choices"][0]["logprobs"]["content"]
    for at, (token, line, entry) in enumerate(zip(reply, expected, entries, strict=True)):
        values = {f"token_id:{t}": pytest.approx(float(line[t]), abs=1e-3) for t in range(len(line))}
        likeliest = [f"token_id:{t}" for t in line.topk(3).indices]
        assert entry["logprob"] == whole["token_logprobs"][at] == values[f"token_id:{token}"]
        assert whole["top_logprobs"][at] == {name: values[name] for name in (*likeliest, entry["token"])}
        assert [(e["token"], e["logprob"]) for e in entry["top_logprobs"]] == [
            (n, values[n]) for n in likeliest
        ]


def test_a_token_is_named_by_its_text_unless_it_is_part_of_a_character(local, tokenizer):
    (a,), (half, _) = tokenizer.encode("a").ids, tokenizer.encode("é").ids
    found = local.complete("é", max_tokens=2, logprobs=0, logit_bias={a: 50})["choices"][0]["logprobs"]
    assert (found["tokens"], found["text_offset"], [*found["top_logprobs"][0]]) == (["a", "a"], [0, 1], ["a"])
    for token, name, spelling in ((a, "a", [97]), (half, f"token_id:{half}", None)):
        (choice,) = local.chat("Hi", max_tokens=1, logprobs=True, logit_bias={token: 50})["choices"]
        assert [(entry["token"], entry["bytes"]) for entry in choice["logprobs"]["content"]] == [
            (name, spelling)
        ]


def test_the_fields_that_shape_a_stream(local):
    body = {"prompt": PROMPT, "max_tokens": 9, "ignore_eos": True, "return_token_ids": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, last = local.events(
        COMPLETIONS, body | {"stream_interval": 4, "request_id": "mine", "stream_options": options}
    )
    sizes = [len(token_ids(event)) for event in events]
    assert sum(sizes) == 9 and all(size >= 4 for size in sizes[1:-1])
    assert [e["usage"]["completion_tokens"] for e in events] == [
        sum(sizes[: n + 1]) for n in range(len(sizes))
    ]
    assert [e["choices"][0].get("prompt_token_ids") for e in events] == [PROMPT] + [None] * (len(sizes) - 1)
    assert {event["id"] for event in (*events, last)} == {"cmpl-mine"}


def test_a_field_that_is_not_implemented_is_named_unless_it_changes_nothing(local, plain):
    for name in REFUSED:
        status, reply = local.request(CHAT, {"messages": [{"role": "user"}], name: "other"})
        assert (status, reply["error"]["param"]) == (400, name) and name in reply["error"]["message"]
    neutral = {name: values[0] if values else None for name, values in REFUSED.items()}
    assert token_ids(local.complete(PROMPT, **neutral | dict.fromkeys(NO_EFFECT, 1))) == plain


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 17},
        {"top_k": -2},
        {"min_p": 1.5},
        {"repetition_penalty": 0},
        {"presence_penalty": "nan"},
        {"logit_bias": {"258": 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {"5": 101}},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": [*range(258)], "min_tokens": 1},
        {"bad_words": [""]},
        {"bad_words": ["a"] * 129},
        {"logprobs": 21},
        {"logprobs": 20, "n": 128, "max_tokens": 1000},
        {"cache_salt": ""},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_value_gets_a_400_that_names_its_field(local, fields):
    status, reply = local.request(COMPLETIONS, {"prompt": "a"} | fields)
    assert status == 400 and next(iter(fields)) in reply["error"]["message"]
