"""From tokens to text. The oracle is the tokenizer, given the whole reply at once."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from hisparse.checkpoint.tokenizer import byte_tokenizer
from hisparse.engine.detokenizer import Detokenizer
from hisparse.engine.source import ModelSource
from hisparse.server.choice import Choice
from hisparse.server.protocol import GenerationRequest
from hisparse.server.worker import Update

BYTES = byte_tokenizer()
LEAD, _, FOLLOWER = BYTES.encode("世").ids
RUNS = {
    "end of text": [1],
    "unknown ids": [300],
    "lead bytes": [LEAD],
    "stray bytes": [FOLLOWER],
    "replacement characters": BYTES.encode("\ufffd").ids,
    "characters": BYTES.encode("😀").ids,
}


@pytest.fixture(scope="module")
def vocabulary(folder):
    return ModelSource.open(folder).vocabulary


def streamed(detokenizer, tokens):
    return "".join(map(detokenizer.add, tokens)) + detokenizer.end()


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_give_the_text_of_the_whole(vocabulary, skip):
    rng = random.Random(0)
    for _ in range(200):
        runs = [rng.choice([*RUNS.values(), [rng.randrange(258)]]) * rng.randrange(20) for _ in range(5)]
        tokens = [token for run in runs for token in run[rng.randrange(2) :]]
        assert streamed(vocabulary.stream(skip), tokens) == BYTES.decode(tokens, skip_special_tokens=skip)


def test_a_tokenizer_whose_text_depends_on_the_token_before():
    pieces = ["▁a", "b", "▁", *(f"<0x{byte:02X}>" for byte in "世".encode())]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder, tokens = decoders.Sequence([*steps]), [2, 0, 0, 1, *[3, 4, 5] * 9, 2, 2, 0]
    assert streamed(Detokenizer(tokenizer.decode, lambda _: True), tokens) == f" a ab{'世' * 9}   a"


@pytest.mark.parametrize("run", RUNS)
def test_ten_times_the_tokens_are_ten_times_the_work(vocabulary, monkeypatch, run):
    def work(length):
        decoded = []
        with monkeypatch.context() as patch:
            patch.setattr(vocabulary, "decode", lambda ids, **more: decoded.extend(ids) or BYTES.decode(ids))
            streamed(vocabulary.stream(), [70] + RUNS[run] * length)
        return len(decoded)

    assert 0 < work(1000) <= 11 * work(100)


def spelled(letters, thought_end=None, **fields):
    detokenizer = Detokenizer(lambda tokens: "".join(map(chr, tokens)), lambda _: True)
    choice = Choice(0, detokenizer, GenerationRequest(**fields), thought_end)
    return [choice.extend(Update(0, [ord(letter)], None, None)) or choice.take() for letter in letters]


def test_text_that_may_begin_a_stop_string_is_held_back():
    pieces = spelled("xaabxabcd", stop="abc")
    assert [piece.text for piece in pieces] == ["x", "", "a", "", "abx", "", "", "", ""]
    assert sum(len(piece.token_ids) for piece in pieces) == 8


def test_a_stop_string_counts_if_it_ends_after_min_tokens():
    assert "".join(piece.text for piece in spelled("abxabx", stop="ab", min_tokens=2)) == "abx"
    assert "".join(piece.text for piece in spelled("abxabx", stop="ab", min_tokens=1)) == ""


def test_reasoning_ends_at_its_token():
    pieces = spelled("xa|b|", ord("|"), stop="ab")
    assert [(piece.reasoning, piece.text) for piece in pieces] == [
        ("x", ""),
        ("", ""),
        ("a", ""),
        ("", "b"),
        ("", "|"),
    ]
