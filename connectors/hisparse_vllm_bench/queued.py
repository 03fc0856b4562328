"""usage: python -m hisparse_vllm_bench.queued SETTINGS RESULT FLAG...    Times steps on the GPU alone.

With few layers, vLLM's CPU would set the pace. So the GPU waits before each step until all of it is queued.
"""

import sys
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from hisparse.errors import HisparseError
from hisparse.results.timing import Timing
from hisparse.results.vllm import VllmSettings
from hisparse_vllm_bench.rig import Rig, config_of
from hisparse_vllm_bench.side import decode

_WAIT_CYCLES = 150_000_000  # About 80 ms.


class _Wait(NamedTuple):
    begun: torch.cuda.Event
    ended: torch.cuda.Event
    tokens: int  # Of the step that follows.
    in_time: bool  # It was queued before the last one ended.


def measure(rig: Rig, settings: VllmSettings) -> dict[int, Timing]:
    """The executor must be in this process."""
    executor, waits, steps = rig.core.model_executor, list[_Wait](), {}
    stock = executor.execute_model

    def execute_model(step: Any, **options: Any) -> Any:
        begun, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begun.record()
        in_time = bool(waits) and not waits[-1].ended.query()
        torch.cuda._sleep(_WAIT_CYCLES)
        ended.record()
        waits.append(_Wait(begun, ended, step.total_num_scheduled_tokens, in_time))
        return stock(step, **options)

    executor.execute_model = execute_model
    rig.count_prompts_as_imported()
    for batch in settings.batches:
        if (running := decode(rig, settings, settings.main_context, batch).batch) < batch:
            raise HisparseError(f"only {running} requests run at once, not {batch}: lower --layers")
        torch.cuda.synchronize()
        whole = [(one, later) for one, later in pairwise(waits) if one.tokens == batch and later.in_time]
        if len(whole) < settings.timed_steps:
            raise HisparseError(f"the CPU queued only {len(whole)} steps before the GPU began them")
        times = [one.ended.elapsed_time(later.begun) * 1e3 for one, later in whole[-settings.timed_steps :]]
        steps[batch] = Timing.of(times)
    return steps


def main(settings: str, result: str, *flags: str) -> None:
    rig = Rig(config_of(flags, "BenchWorker"))
    steps = measure(rig, msgspec.json.decode(settings, type=VllmSettings))
    Path(result).write_bytes(msgspec.json.encode(steps))
    rig.core.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
