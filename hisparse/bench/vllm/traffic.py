"""Makes up agents' traffic, and tokens for the prompts of any workload."""

import itertools
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from hisparse.planner.node.traffic import number_blocks, number_conversations
from hisparse.traces.workload import BLOCK_TOKENS, Arrival
from hisparse.units import ceil_div

_SYSTEM_BLOCKS = 8


def generate(seed: int, conversations: int = 96, turns: int = 12) -> list[Arrival]:
    """Coding agents in mid-conversation, with one system prompt. Lengths and pauses are log-normal."""
    rng, fresh, arrivals = np.random.default_rng(seed), itertools.count(_SYSTEM_BLOCKS), []

    def draw(median: int, spread: float, least: int, most: int) -> int:
        return int(np.clip(median * rng.lognormal(0, spread), least, most))

    for session in range(conversations):
        ids, length, due = [*range(_SYSTEM_BLOCKS)], draw(100_000, 0.4, 20_000, 220_000), 2000 * session
        for _ in range(turns):
            ids = [*ids, *itertools.islice(fresh, ceil_div(length, BLOCK_TOKENS) - len(ids))]
            arrivals.append(Arrival(due, length, reply := draw(230, 0.8, 2, 4000), ids, session))
            ids = ids[: length // BLOCK_TOKENS]
            length += reply + draw(550, 1.2, 1, 20_000)
            due += draw(18_000, 0.7, 1000, 60_000)
    return sorted(arrivals, key=lambda arrival: arrival.timestamp)


def excerpt(arrivals: Sequence[Arrival], conversations: int, reply_tokens: int) -> list[Arrival]:
    """The turns of the first conversations, with replies no longer than that."""
    numbers = number_conversations(arrivals, [*number_blocks(arrivals)])
    kept = (one for one, number in zip(arrivals, numbers, strict=True) if number < conversations)
    return [structs.replace(one, output_length=min(one.output_length, reply_tokens)) for one in kept]


class Prompts:
    """Random tokens, alike where the hash ids are.

    A prompt's last, partial block gets another id once it has grown. A turn that goes on from there keeps
    its tokens, or else no prompt would begin with the whole of the one before.
    """

    def __init__(self, arrivals: Sequence[Arrival], vocabulary: int) -> None:
        self._arrivals, self._vocabulary = arrivals, vocabulary
        self._numbers = [*number_blocks(arrivals)]
        self.conversations = [*number_conversations(arrivals, self._numbers)]
        self._blocks: dict[int, np.ndarray] = {}
        self._tails: dict[int, tuple[list[int], np.ndarray]] = {}  # By conversation, after its last block.

    def make(self, turn: int) -> tuple[np.ndarray, int]:
        """A turn's tokens, and how many of them earlier prompts began with. The last is always computed."""
        numbers, length = self._numbers[turn].tolist(), self._arrivals[turn].input_length
        old = [self._blocks[number] for number in itertools.takewhile(self._blocks.__contains__, numbers)]
        known = len(old) * BLOCK_TOKENS
        new = np.random.default_rng(turn).integers(2, self._vocabulary, length - known, np.int32)
        last_block, tail = self._tails.get(self.conversations[turn], (None, new[:0]))
        if last_block == numbers[: len(old)][-1:] and len(tail) <= len(new):
            new[: len(tail)], known = tail, known + len(tail)
        *whole, tail = np.split(new, range(BLOCK_TOKENS, len(new) + 1, BLOCK_TOKENS))
        self._blocks.update(zip(numbers[len(old) :], whole, strict=True))
        self._tails[self.conversations[turn]] = numbers[-1:], tail
        return np.concatenate([*old, new]), min(known, length - 1)
