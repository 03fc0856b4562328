"""What the planner needs to know of requests: their lengths, what they share, and what a cache saves."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hisparse.errors import TraceError
from hisparse.traces.workload import BLOCK_TOKENS, Arrival


class Prompts(NamedTuple):
    """Of a workload. Tokens are means over its requests."""

    conversations: int
    tokens: float
    reply_tokens: float
    cache_tokens: np.ndarray  # Sizes of a cache that forgets the oldest first, in rising order,
    reused_tokens: np.ndarray  # and what each saves. Both begin with 0.

    def reused(self, cache_tokens: float) -> float:
        return float(
            self.reused_tokens[np.searchsorted(self.cache_tokens, max(cache_tokens, 0), "right") - 1]
        )


class Traffic(NamedTuple):
    tokens: float  # Of a request that is decoding. Those with long replies are so for longer.
    longest_tokens: int
    prompts: Prompts | None = None  # None is decode alone.
    # The blocks that several conversations have: each chance that a decoding request has one, and how many.
    shared: tuple[np.ndarray, np.ndarray] = (np.zeros(0), np.zeros(0))

    @classmethod
    def of(cls, arrivals: Sequence[Arrival]) -> "Traffic":
        prompts, replies = np.array([(one.input_length, one.output_length) for one in arrivals]).T
        if not replies.any():
            raise TraceError("the workload has no output token")
        chances, blocks = replies / replies.sum(), list(number_blocks(arrivals))
        conversations = np.array(list(number_conversations(arrivals, blocks)))
        reuse = _reuse(blocks, len(arrivals))
        return cls(
            tokens=float(chances @ (prompts + replies / 2)),
            longest_tokens=int((prompts + replies).max()),
            prompts=Prompts(
                int(conversations.max()) + 1, float(prompts.mean()), float(replies.mean()), *reuse
            ),
            shared=_shared(blocks, conversations, chances),
        )

    def saved_tokens(self, requests: int) -> float:
        """How many of the tokens of so many decoding requests are a second copy of a prefix."""
        chances, blocks = self.shared
        return BLOCK_TOKENS * float(blocks @ (requests * chances - 1 + (1 - chances) ** requests))


def number_blocks(arrivals: Sequence[Arrival]) -> Iterator[np.ndarray]:
    """Each prompt's whole blocks. Two get one number only if all before them are alike too."""
    numbers: dict[tuple[int, int], int] = {}
    for arrival in arrivals:
        own = [-1]
        for hash_id in arrival.hash_ids[: arrival.input_length // BLOCK_TOKENS]:
            own.append(numbers.setdefault((own[-1], hash_id), len(numbers)))
        yield np.array(own[1:], np.int64)


def number_conversations(arrivals: Sequence[Arrival], blocks: list[np.ndarray]) -> Iterator[int]:
    """Without a session, a prompt continues one whose blocks it has, if it has room for that one's reply."""
    numbers: dict[Hashable, int] = defaultdict(lambda: len(numbers))
    ends: dict[int, tuple[Hashable, int]] = {}  # By a request's last block: its conversation and length.
    for place, (arrival, own) in enumerate(zip(arrivals, blocks, strict=True)):
        name: Hashable = str(arrival.session)
        if arrival.session in (None, ""):
            last = next((block for block in reversed(own.tolist()) if block in ends), None)
            follows = last is not None and ends[last][1] <= arrival.input_length
            name = ends.pop(last)[0] if last is not None and follows else (place,)
            if len(own):
                ends[int(own[-1])] = name, arrival.input_length + arrival.output_length
        yield numbers[name]


def _shared(
    blocks: list[np.ndarray], conversations: np.ndarray, chances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    uses, lengths = np.concatenate(blocks), [*map(len, blocks)]
    users = np.repeat(conversations, lengths)
    first_user = users[np.unique(uses, return_index=True)[1]]
    shared = np.unique(uses[users != first_user[uses]])
    return np.unique(np.bincount(uses, np.repeat(chances, lengths))[shared].round(4), return_counts=True)


def _reuse(blocks: list[np.ndarray], requests: int) -> tuple[np.ndarray, np.ndarray]:
    """A block is reused if the cache holds it and all that were used since. A prompt's end is oldest."""
    last_user = np.full(sum(map(len, blocks)), -1)
    kept = np.zeros(requests, np.int64)  # For each request, the blocks whose last user it is.
    depths = [np.zeros(1, np.int64)]
    for place, own in enumerate(blocks):
        users, counts = np.unique(last_user[own], return_counts=True)
        earlier, counts = users[users >= 0], counts[users >= 0]
        depths += [
            kept[u + 1 : place].sum() + np.arange(1, n + 1) for u, n in zip(earlier, counts, strict=True)
        ]
        kept[earlier] -= counts
        kept[place], last_user[own] = len(own), place
    sizes, counts = np.unique(np.concatenate(depths), return_counts=True)
    return sizes * BLOCK_TOKENS, (counts.cumsum() - 1) * BLOCK_TOKENS / requests
