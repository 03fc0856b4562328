"""usage: python -m hisparse_vllm_bench.turns JOB RESULT FLAG...    Replays a workload on one side."""

import itertools
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import msgspec
import numpy as np
from vllm.v1.engine import EngineCoreEventType, FinishReason

from hisparse.bench.vllm.replay import Output, replay
from hisparse.bench.vllm.rounds import Clock
from hisparse.bench.vllm.traffic import excerpt
from hisparse.errors import ConfigError, HisparseError
from hisparse.results.turns import TurnSettings, TurnSide
from hisparse.traces.workload import Arrival
from hisparse_vllm_bench.rig import Rig, config_of

_TILE = 64  # vLLM chooses kernels by how many tiles of so many tokens a step has.
_WARM_REPLY = 4
_REHEARSED_CONVERSATIONS = 20  # So few that their later turns are reached.
_REHEARSED_REPLY, _REHEARSED_SECONDS = 64, 40


class Server:
    """The `Engine` of a replay. A warm-up needs no clock."""

    def __init__(self, rig: Rig, clock: Clock | None = None) -> None:
        self._rig, model, self._clock = rig, rig.config.model_config, clock
        self.vocabulary, self.preemptions = model.get_vocab_size(), 0
        self._weights = np.random.default_rng(0).integers(1 << 64, size=model.max_model_len, dtype=np.uint64)

    def now(self) -> float:
        return self._clock.now() if self._clock else time.perf_counter()

    def add(self, turn: int, prompt: np.ndarray, reply_tokens: int) -> None:
        """Hashes are weighted sums: with few layers, vLLM's own would set the pace."""
        size = self._rig.history.block_pool.hash_block_size
        sums = (prompt.astype(np.uint64) * self._weights[: len(prompt)]).cumsum()[size - 1 :: size]
        self._rig.add(str(turn), prompt, reply_tokens, sums.repeat(4).view("V32").tolist())

    def step(self) -> list[Output]:
        if self._clock:
            self._clock.wait_for_turn()
        outputs = []
        for one in self._rig.outputs():
            if one.finish_reason not in (None, FinishReason.LENGTH):
                raise HisparseError(f"vLLM ended a turn early: {one.finish_reason}")
            self.preemptions += sum(event.type == EngineCoreEventType.PREEMPTED for event in one.events or ())
            stats = one.prefill_stats
            reused = (stats.num_local_cached_tokens, stats.num_external_cached_tokens) if stats else ()
            outputs.append(Output(int(one.request_id), len(one.new_token_ids), *reused))
        return outputs


def warm_up(rig: Rig, longest: int) -> None:
    """Compiles what the replay needs: steps of every size, and a resume from the host beside a decode."""
    server, rng, names = Server(rig), np.random.default_rng(1 << 32), itertools.count(-1, -1)
    text = rng.integers(2, server.vocabulary, longest, np.int32)

    def serve(*prompts: np.ndarray) -> None:
        for prompt in prompts:
            server.add(next(names), prompt, min(_WARM_REPLY, longest + 1 - len(prompt)))
        while rig.scheduler.has_requests() or rig.core.batch_queue:
            server.step()

    most = min(rig.config.scheduler_config.max_num_batched_tokens, longest)
    for tokens in range(most, 0, -_TILE):
        for size in (tokens, max(tokens - 1, 1)):  # And by whether the last is whole.
            serve(rng.permutation(text[:size]))
    for spilled in (False, True) if rig.ledger else (False,):
        text = rng.permutation(text)
        with rig.spilling_all() if spilled else nullcontext():
            for tokens in (max(longest - most, 1), max(longest - _WARM_REPLY, 1)):
                serve(text[:2], text[:tokens])
                rig.clear()


def rehearse(rig: Rig, arrivals: list[Arrival]) -> None:
    """Mixed steps compile kernels too. So some conversations are served with short replies and no pauses."""
    server = Server(rig)
    server.vocabulary //= 2  # Other texts, so that nothing of them can count as reuse.
    with suppress(HisparseError):  # No turn need end, and any other fault will recur.
        replay(server, excerpt(arrivals, _REHEARSED_CONVERSATIONS, _REHEARSED_REPLY), 0, _REHEARSED_SECONDS)
    rig.clear()


def measure(rig: Rig, settings: TurnSettings, arrivals: list[Arrival], scale: float) -> TurnSide:
    limit = rig.config.model_config.max_model_len
    if (longest := max(one.input_length + max(one.output_length, 1) for one in arrivals)) > limit:
        raise ConfigError(f"a turn of {longest:,} tokens exceeds the model's length, {limit:,}")
    rig.ask("follow_traces", list(settings.traces))
    print("hisparse: warming up", flush=True)
    warm_up(rig, longest - 1)
    rehearse(rig, arrivals)
    rig.scheduler.reset_prefix_cache(reset_connector=True)
    print("hisparse: replaying", flush=True)
    clock = Clock(lambda: rig.ask("settle"))
    server, before = Server(rig, clock), rig.ask("reads")
    clock.wait_for_turn()
    served = replay(server, arrivals, scale, settings.seconds)
    return TurnSide(
        **rig.ask("describe"),
        served=served,
        preemptions=server.preemptions,
        miss_rate=(rig.ask("reads") - before).miss_rate,
    )


def main(job: str, result: str, *flags: str) -> None:
    given = msgspec.json.decode(Path(job).read_bytes(), type=tuple[TurnSettings, list[Arrival], float])
    rig = Rig(config_of(flags, "ReplayWorker"))
    side = measure(rig, *given)
    print(f"hisparse: {side}", flush=True)
    Path(result).write_bytes(msgspec.json.encode(side))
    rig.core.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
