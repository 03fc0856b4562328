"""A request in the engine: what was asked, how far it has come, and what it has produced."""

import math
import random
import time
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal

from msgspec import Struct

from hisparse.errors import RequestError, check_range
from hisparse.offload.request import Snapshot
from hisparse.offload.settings import MAX_TOKENS
from hisparse.transport.wire import Ticket

FinishReason = Literal["stop", "length", "abort", "error"]


class Sampling(Struct, frozen=True, kw_only=True):
    """How to continue a prompt. Temperature 0 is greedy. A seed makes the draws repeatable."""

    max_tokens: int = 16
    temperature: float = 0
    top_p: float = 1
    seed: int | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        check_range("max_tokens", self.max_tokens, 1, MAX_TOKENS, RequestError)
        if self.seed is not None:
            check_range("seed", self.seed, -(1 << 63), (1 << 64) - 1, RequestError)
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise RequestError(f"temperature must be a finite number, 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise RequestError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")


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
    # Its misses in decode, over all layers. Not a field, so that results are equal wherever their rows lived.
    fetched_rows = 0


@dataclass(eq=False)
class Sequence:
    result: Completion
    tokens: list[int]  # The prompt, then the reply so far.
    sampling: Sampling
    priority: int
    random: random.Random
    computed: int = 0  # Tokens in the cache.
    hashes: list[bytes] = field(default_factory=list)
    marks: set[int] = field(default_factory=set)  # Lengths at which to keep a snapshot.
    suspended: Snapshot | None = None
    export: bool = False
    waiting_since: float = field(default_factory=time.perf_counter)  # Its submission, then its last token.
    draw: float = field(init=False)  # For its next token, however often a failed step samples that.

    def __post_init__(self) -> None:
        self.draw = self.random.random()

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.result.token_ids.append(token)
        self.draw = self.random.random()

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
