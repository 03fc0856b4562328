"""`hisparse bench vllm --workload` on stand-ins for vLLM. tests/in_vllm/test_bench.py runs it."""

import json
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
import pytest

from hisparse.bench.vllm import rounds, sides
from hisparse.bench.vllm.replay import Output, replay
from hisparse.bench.vllm.traffic import excerpt, generate
from hisparse.errors import HisparseError
from hisparse.results.turns import TurnSide
from hisparse.traces.workload import Arrival
from tests.support import assert_one_line


def common(first, second):
    differ = np.flatnonzero(first[: len(second)] != second[: len(first)])
    return int(differ[0]) if len(differ) else min(len(first), len(second))


def test_an_excerpt_has_every_turn_of_the_first_conversations_with_short_replies():
    turns = [("b", 9), ("a", 2), ("c", 9), ("b", 3), ("c", 1), ("a", 7)]
    arrivals = [Arrival(time, 100, reply, [], session) for time, (session, reply) in enumerate(turns)]
    kept = [(one.timestamp, one.output_length) for one in excerpt(arrivals, conversations=2, reply_tokens=4)]
    assert kept == [(0, 4), (1, 2), (3, 3), (5, 4)]


class Perfect:
    """It forgets nothing. A step takes a second; a turn's first token takes three, and each other one."""

    vocabulary = 1 << 30

    def __init__(self):
        self.clock, self.prompts, self.sent, self._coming = 100, {}, {}, []

    def now(self):
        return self.clock

    def add(self, turn, prompt, reply_tokens):
        known = min(max((common(prompt, old) for old in self.prompts.values()), default=0), len(prompt) - 1)
        self.prompts[turn], self.sent[turn] = prompt, self.clock - 100
        outputs = [Output(turn, 1, known // 4, known - known // 4), *[Output(turn, 1)] * (reply_tokens - 1)]
        self._coming += enumerate(outputs, self.clock + 3)

    def step(self):
        self.clock += 1
        return [output for when, output in self._coming if when == self.clock]


TURNS = [
    Arrival(8000, 700, 5, [1, 2], "a"),
    Arrival(9000, 1024, 0, [1, 3], "b"),
    Arrival(12000, 1100, 2, [1, 4, 5], "a"),
    Arrival(12000, 1024, 1, [1, 3], "b"),
    Arrival(14000, 1100, 1, [9, 4, 5], "a"),  # It starts anew, so the later ids mean other tokens.
]


def test_a_turn_waits_for_the_last_reply_and_then_for_its_scaled_pause():
    served = replay(engine := Perfect(), TURNS, scale=0.5, seconds=60)
    # The replies of "a" end at 7, 13 and 17. "b" is due at 0.5, and again at 4 + 1.5.
    assert engine.sent == {0: 0, 1: 1, 2: 9, 3: 6, 4: 14}
    assert (served.turns, served.seconds, served.turns_per_second) == (5, 17, 5 / 17)
    assert msgspec.structs.astuple(served.first_token) == (3e6, 3e6, 3.5e6)
    assert (served.per_token.median, served.longest_step_seconds, served.prompt_tokens) == (1e6, 1, 4948)
    assert served.reused == served.ideal_reuse == (512 + 700 + 1023) / 4948
    assert served.reused_from_host == (384 + 525 + 768) / 4948


def test_only_the_turns_that_end_in_time_count():
    served = replay(Perfect(), TURNS, scale=0.5, seconds=5)
    assert (served.turns, served.seconds, served.ideal_reuse, served.per_token) == (1, 5, 0.5, None)
    with pytest.raises(HisparseError, match="no turn ended in 2 s"):
        replay(Perfect(), TURNS, scale=0.5, seconds=2)


@pytest.mark.parametrize("sessions", [True, False])
def test_generated_turns_extend_their_prompts_and_the_ideal_is_what_a_search_finds(sessions):
    arrivals = generate(1, conversations=3, turns=5)
    assert arrivals == generate(1, 3, 5) != generate(2, 3, 5)
    given = [
        msgspec.structs.replace(one, output_length=2, session=one.session if sessions else None)
        for one in arrivals
    ]
    served = replay(engine := Perfect(), given, scale=0.1, seconds=1000)
    assert served.turns == 15 and served.ideal_reuse == served.reused > 0.7
    for session in range(3):
        own = [turn for turn, one in enumerate(arrivals) if one.session == session]
        for earlier, later in pairwise(own):
            assert common(engine.prompts[earlier], engine.prompts[later]) == arrivals[earlier].input_length
            assert engine.sent[later] > engine.sent[earlier] + 4


def test_a_malformed_line_is_refused_by_its_number(run, tmp_path):
    (tmp_path / "turns").write_bytes(msgspec.json.encode(TURNS[0]) + b'\n{"timestamp": 1}\n')
    assert_one_line(run("bench", "vllm", "--workload", tmp_path / "turns"), "turns, line 2")


@pytest.mark.parametrize("fails", [False, True])
def test_every_side_gets_the_same_scaled_budgets(run, monkeypatch, fails):
    given, served = [], replay(Perfect(), TURNS, scale=0.5, seconds=60)

    def side(flags):
        config = json.loads((Path(flags[1]) / "config.json").read_text())
        assert (config["num_hidden_layers"], config["compress_ratios"]) == (6, [128, 4] * 3)
        given.append(flags[2:])
        if fails and len(given) % 3 == 2:
            return HisparseError("no room in /dev/shm")
        own = msgspec.structs.replace(served, turns_per_second=len(given))
        sizes = {"card_bytes": 0, "weights_bytes": 0, "pool_bytes": 1}
        return TurnSide(device="cpu", served=own, preemptions=0, miss_rate=0, **sizes)

    monkeypatch.setattr(rounds, "run", lambda _, flags, *__: {label: side(flags[label]) for label in flags})
    monkeypatch.setattr(sides, "vllm_version", lambda: "0.35.0")
    command = ["bench", "vllm", "--seed", "0", "--layers", "6", "--pool-gib", "14", "--host-gib", "70"]
    status, table, _ = run(*command)
    stock, offload, ours = given
    assert f"--kv-cache-memory-bytes={2 << 30}" in stock and offload == [*stock, "--kv-offloading-size=10.0"]
    assert json.loads(ours[-1])["kv_connector_extra_config"] == {"host_pool_gib": 10, "remember": True}
    assert ours[:-2] == stock
    assert status == 0 and "3.00x stock's" in table and "cut to 6 layers" in table and "14.3%" in table
    assert ("no room in /dev/shm" in table, "1.50x its offload's" in table) == (fails, not fails)
    result = json.loads(run(*command, "--json")[1])
    assert (result["version"], result["turns"], result["stock_offload"] is None) == (1, 96 * 12, fails)
    given.clear()
    fails = False
    result = json.loads(run(*command, "--json", "--no-stock-offload")[1])
    assert given == [stock, ours] and result["offloaded"]["served"]["turns_per_second"] == 2
    assert result["stock_offload"] is result["stock_offload_failure"] is None
