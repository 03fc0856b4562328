"""Sends a workload's turns to an engine, and times them."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from hisparse.bench.vllm.traffic import Prompts
from hisparse.errors import HisparseError
from hisparse.results.timing import Timing
from hisparse.results.turns import Served
from hisparse.traces.workload import Arrival


class Output(NamedTuple):
    turn: int
    tokens: int
    from_gpu: int = 0  # Prompt tokens that were reused. They come once.
    from_host: int = 0


class Engine(Protocol):
    vocabulary: int

    def now(self) -> float: ...

    def add(self, turn: int, prompt: np.ndarray, reply_tokens: int) -> None: ...

    def step(self) -> list[Output]:
        """Waits a moment if there is nothing to do."""


@dataclass
class _Turn:
    due: float
    prompt_tokens: int
    reply_tokens: int
    known: int
    tokens: int = 0
    from_gpu: int = 0
    from_host: int = 0
    first: float = 0
    last: float = 0


def replay(engine: Engine, arrivals: Sequence[Arrival], scale: float, seconds: float) -> Served:
    """A later turn waits for the last reply, and then for the gap between their timestamps, times `scale`."""
    prompts, times = Prompts(arrivals, engine.vocabulary), [one.timestamp * scale / 1000 for one in arrivals]
    firsts: dict[int, int] = {}
    followers: dict[int, int | None] = {}
    for number, conversation in reversed([*enumerate(prompts.conversations)]):
        followers[number], firsts[conversation] = firsts.get(conversation), number
    start = now = engine.now()
    due = sorted((start + times[number] - times[0], number) for number in firsts.values())
    running: dict[int, _Turn] = {}
    ended, longest = [], 0.0
    while (due or running) and now - start < seconds:
        while due and due[0][0] <= now:
            when, number = heapq.heappop(due)
            (prompt, known), reply = prompts.make(number), max(arrivals[number].output_length, 1)
            running[number] = _Turn(when, len(prompt), reply, known)
            engine.add(number, prompt, reply)
        before, outputs, now = engine.now(), engine.step(), engine.now()
        longest = max(longest, now - before)
        for number, tokens, from_gpu, from_host in outputs:
            turn = running[number]
            turn.first, turn.last = turn.first if turn.tokens else now, now
            turn.tokens += tokens
            turn.from_gpu += from_gpu
            turn.from_host += from_host
            if turn.tokens >= turn.reply_tokens:
                ended.append(running.pop(number))
                if (follower := followers[number]) is not None:
                    heapq.heappush(due, (now + times[follower] - times[number], follower))
    if not ended:
        raise HisparseError(f"no turn ended in {seconds:g} s: raise --seconds")
    return _sum_up(ended, now - start, longest)


def _sum_up(turns: list[_Turn], seconds: float, longest: float) -> Served:
    tokens = sum(turn.prompt_tokens for turn in turns)
    paces = [(turn.last - turn.first) / (turn.tokens - 1) for turn in turns if turn.tokens > 1]
    return Served(
        turns=len(turns),
        seconds=seconds,
        turns_per_second=len(turns) / seconds,
        first_token=_timing([turn.first - turn.due for turn in turns]),
        per_token=_timing(paces) if paces else None,
        prompt_tokens=tokens,
        reused=sum(turn.from_gpu + turn.from_host for turn in turns) / tokens,
        reused_from_host=sum(turn.from_host for turn in turns) / tokens,
        ideal_reuse=sum(turn.known for turn in turns) / tokens,
        longest_step_seconds=longest,
    )


def _timing(seconds: list[float]) -> Timing:
    return Timing(*np.quantile(np.multiply(seconds, 1e6), [0.5, 0.25, 0.75]).tolist())
