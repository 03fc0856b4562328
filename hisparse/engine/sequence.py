"""A request in the engine: what was asked, how far it has come, and what it has produced."""

import math
import random
import struct
import time
from collections import Counter, abc
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Literal, NamedTuple, cast

import numpy as np
from msgspec import Struct

from hisparse.errors import RequestError, check_range
from hisparse.metrics.requests import Timing
from hisparse.offload.request import Snapshot
from hisparse.offload.settings import MAX_TOKENS
from hisparse.transport.wire import Ticket

FinishReason = Literal["stop", "length", "abort", "error"]
NO_TOKEN = -1
MAX_LOGPROBS = 20
MAX_SALT_CHARACTERS = 1024
# Each step goes through these, so one request could slow all others.
MAX_ITEMS = {"logit_bias": 1024, "stop_token_ids": 1024, "bad_words": 256}
_RANGES = {
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
}
_TOKEN, _LOGPROB = struct.Struct("<I"), struct.Struct("<If")


class Sampling(Struct, frozen=True, kw_only=True):
    """How to continue a prompt. Temperature 0 is greedy. A seed makes the draws repeatable.

    min_tokens: until the reply has so many, it draws no end-of-text token and none of `stop_token_ids`.
    top_k: 0 keeps every token.
    presence_penalty, frequency_penalty: count the reply's tokens, and `repetition_penalty` the prompt's too.
    bad_words: texts, or lists of token ids, that the reply never completes.
    logprobs: report each token's log-probability and those of so many likeliest, as the model gave them.
    cache_salt: only requests with the same salt share cached rows.
    """

    max_tokens: int = 16
    temperature: float = 0
    top_p: float = 1
    seed: int | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    top_k: int = 0
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: abc.Mapping[int, float] | None = None
    stop_token_ids: abc.Sequence[int] = ()
    bad_words: abc.Sequence[str | abc.Sequence[int]] = ()
    logprobs: int | None = None
    skip_special_tokens: bool = True
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        check_range("max_tokens", self.max_tokens, 1, MAX_TOKENS, RequestError)
        check_range("min_tokens", self.min_tokens, 0, self.max_tokens, RequestError)
        check_range("top_k", self.top_k, 0, (1 << 63) - 1, RequestError)
        if self.seed is not None:
            check_range("seed", self.seed, -(1 << 63), (1 << 64) - 1, RequestError)
        if self.logprobs is not None:
            check_range("logprobs", self.logprobs, 0, MAX_LOGPROBS, RequestError)
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise RequestError(f"temperature must be a finite number, 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise RequestError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        for name, (low, high) in _RANGES.items():
            _check_number(name, getattr(self, name), low, high)
        for name, most in MAX_ITEMS.items():
            kind, word = (abc.Mapping, "mapping") if name == "logit_bias" else (list | tuple, "list")
            if (items := getattr(self, name)) and not (isinstance(items, kind) and len(items) <= most):
                raise RequestError(f"{name} must be a {word} of at most {most:,} items")
        for bias in (self.logit_bias or {}).values():
            _check_number("a value of logit_bias", bias, -100, 100)
        salt = self.cache_salt
        if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= MAX_SALT_CHARACTERS):
            raise RequestError(f"cache_salt must be a text of 1 to {MAX_SALT_CHARACTERS:,} characters")

    def first_token_terms(self) -> dict[str, object]:
        """What else, beside temperature, top_p and seed, a hand-over depends on. Defaults are left out."""
        terms = {
            "cache_salt": self.cache_salt,
            "top_k": self.temperature and int(self.top_k),
            "min_p": self.temperature and float(self.min_p),
            "repetition_penalty": self.repetition_penalty != 1 and float(self.repetition_penalty),
            "logit_bias": sorted((self.logit_bias or {}).items()),
            "bad_words": self.bad_words,
            "stop_token_ids": sorted(self.stop_token_ids),
            "logprobs": self.logprobs is not None and [int(self.logprobs)],
        }
        return {name: value for name, value in terms.items() if value}


def _check_number(name: str, value: object, low: float, high: float) -> None:
    if not (isinstance(value, Real) and value <= high and not value < low):
        raise RequestError(f"{name} must be a number from {low} to {high}, not {value!r:.40}")


class Pick(NamedTuple):
    """A sampled token. `logprobs` has the likeliest tokens in order, then this one unless it is one.

    vllm-router gives every prefill a `min_tokens` of 1, whatever its client asked for. So an export picks
    both ways, and `unending` is its token for a reply that may not end yet, if that is another.
    """

    token: int
    logprobs: dict[int, float] | None = None
    unending: int | None = None

    def under(self, sampling: Sampling) -> "Pick":
        if self.unending is None:
            return self
        token, known = self.unending if sampling.min_tokens else self.token, self.logprobs
        return Pick(token, known and {t: known[t] for t in (*list(known)[: sampling.logprobs], token)})

    def to_bytes(self) -> bytes:
        pairs = b"".join(_LOGPROB.pack(*pair) for pair in (self.logprobs or {}).items())
        return (
            _TOKEN.pack(self.token) + pairs + (b"" if self.unending is None else _TOKEN.pack(self.unending))
        )

    @classmethod
    def from_bytes(cls, note: bytes, sampling: Sampling, vocabulary_size: int) -> "Pick | None":
        """None if a peer's `note` is not a pick for that sampling."""
        most = 0 if sampling.logprobs is None else sampling.logprobs + 2
        pairs, rest = divmod(len(note) - _TOKEN.size, _LOGPROB.size)
        if not 0 <= pairs <= most or rest % _TOKEN.size:
            return None
        end = len(note) - rest
        logprobs = dict(_LOGPROB.iter_unpack(note[_TOKEN.size : end]))
        tokens = [token for (token,) in _TOKEN.iter_unpack(note[: _TOKEN.size] + note[end:])]
        if max([*tokens, *logprobs]) >= vocabulary_size or (most and not logprobs.keys() >= {*tokens}):
            return None
        return cls(tokens[0], logprobs or None, *tokens[1:]).under(sampling)


class Completion(Struct, kw_only=True, dict=True):
    """A request's result. The engine extends it in place until `finish_reason` is set."""

    id: int
    prompt_tokens: int
    cached_tokens: int = 0  # Of the prompt's, those whose prefill was skipped.
    token_ids: list[int] = []  # The new ones, an end-of-text token included.
    text: str | None = None  # Set at the end, if the model has a tokenizer.
    finish_reason: FinishReason | None = None
    preemptions: int = 0
    ticket: Ticket | None = None  # With which another engine can import an exported request.
    transfer_error: str | None = None  # Why it was not exported, or was computed here and not imported.
    error: str | None = None  # The cause, if the finish reason is "error".
    logprobs: list[dict[int, float]] | None = None  # For each new token, if asked for: by token id.
    # Its misses in decode, over all layers. Not a field, so that results are equal wherever their rows lived.
    fetched_rows = 0


@dataclass(eq=False)
class Sequence:
    result: Completion
    tokens: list[int]  # The prompt, then the reply so far.
    sampling: Sampling  # As `Vocabulary.resolve` returns it.
    priority: int
    random: random.Random
    computed: int = 0  # Tokens in the cache.
    hashes: list[bytes] = field(default_factory=list)
    suspended: Snapshot | None = None
    export: bool = False
    waiting_since: float = field(default_factory=time.perf_counter)  # Its submission, then its last token.
    timing: Timing = field(default_factory=Timing)
    end_ids: frozenset[int] = frozenset()  # The model's end-of-text tokens.
    counts: Counter[int] = field(default_factory=Counter)  # Of the reply's tokens, if it adjusts logits.
    draw: float = field(init=False)  # For its next token, however often a failed step samples that.

    def __post_init__(self) -> None:
        self.draw = self.random.random()

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.result.token_ids.append(token)
        if self.adjusts_logits:
            self.counts[token] += 1
        self.draw = self.random.random()

    def stops_at(self, token: int) -> bool:
        sampling = self.sampling
        return token in sampling.stop_token_ids or (token in self.end_ids and not sampling.ignore_eos)

    def banned(self) -> set[int]:
        """The tokens that cannot come next."""
        sampling, tokens, banned = self.sampling, self.tokens, set[int]()
        if len(self.result.token_ids) < sampling.min_tokens:
            banned.update(self.end_ids, sampling.stop_token_ids)
        for *start, last in cast(list[list[int]], sampling.bad_words):
            if not start or tokens[-len(start) :] == start:
                banned.add(last)
        return banned

    @cached_property
    def adjusts_logits(self) -> bool:
        s = self.sampling
        penalties = s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1
        return bool(penalties or s.logit_bias or s.bad_words or s.min_tokens)

    @cached_property
    def prompt_ids(self) -> np.ndarray:
        """Each once."""
        return np.unique(self.tokens[: self.result.prompt_tokens])

    @property
    def id(self) -> int:
        return self.result.id

    @property
    def order(self) -> tuple[int, int]:
        return -self.priority, self.id

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def decodes(self) -> bool:
        """Whether all that it has to compute is the last token of its reply."""
        return self.computed + 1 == len(self.tokens) > self.result.prompt_tokens

    @property
    def cache_tokens(self) -> int:
        """The most that it will put in the cache: the last token of a reply is never fed back."""
        return self.result.prompt_tokens + self.sampling.max_tokens - 1
