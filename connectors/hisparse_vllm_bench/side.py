"""Measures one side of the benchmark: stock vLLM, or vLLM with the connector."""

import time
from collections.abc import Iterator

from hisparse.errors import ConfigError, HisparseError
from hisparse.results.timing import Timing
from hisparse.results.vllm import MOST_STEPS, Point, Side, VllmSettings
from hisparse.units import format_tokens
from hisparse_vllm_bench.rig import STAGGER, Rig


def measure(rig: Rig, settings: VllmSettings) -> Side:
    main, limit = settings.main_context, rig.config.model_config.max_model_len
    if (longest := max(settings.contexts)) + STAGGER + MOST_STEPS > limit:
        raise ConfigError(f"a context of {longest:,} tokens and a reply exceed the model's length, {limit:,}")
    rig.count_prompts_as_imported()
    points = [decode(rig, settings, context, None) for context in settings.contexts]
    first_token: dict[str, float] = {}
    for mode in _modes(rig):
        points += [
            decode(rig, settings, main, batch, spilled=mode == "spilled") for batch in settings.batches
        ]
        if settings.first_token:
            print(f"hisparse: the first token of {format_tokens(main)} tokens, {mode}", flush=True)
            for _ in range(1 + (not first_token)):  # The first run compiles.
                first_token[mode] = rig.first_token_seconds(main)
                rig.clear()
            print(f"hisparse: {first_token[mode]:.2f} s", flush=True)
    scheduler = rig.config.scheduler_config
    return Side(
        **rig.ask("describe"),
        max_model_len=limit,
        max_num_seqs=scheduler.max_num_seqs,
        max_num_batched_tokens=scheduler.max_num_batched_tokens,
        points=points,
        first_token_seconds=first_token,
    )


def _modes(rig: Rig) -> Iterator[str]:
    yield "roomy"
    if rig.ledger:
        with rig.spilling_all():
            yield "spilled"


def decode(rig: Rig, settings: VllmSettings, context: int, batch: int | None, spilled: bool = False) -> Point:
    """`batch` None is the most that vLLM runs at once."""
    print(f"hisparse: {batch or 'the most'} requests of {format_tokens(context)} tokens", flush=True)
    rig.ask("follow_traces", list(settings.traces), context, MOST_STEPS)
    rig.fill(context, batch or rig.config.scheduler_config.max_num_seqs, MOST_STEPS)
    for _ in range(settings.warm_steps // (1 + settings.speculative_tokens)):
        rig.step()
    for _ in range(settings.tries):  # Requests grow, so vLLM may still preempt one.
        running, before, seconds = len(rig.scheduler.running), rig.ask("reads"), []
        rig.step(), rig.step()  # Reading the counters has emptied the GPU's queue.
        for _ in range(settings.timed_steps):
            start = time.perf_counter()
            seconds.append((rig.step(), time.perf_counter() - start))
        if steady := 0 < running == len(rig.scheduler.running) <= min(tokens for tokens, _ in seconds):
            break
    if not steady:
        raise HisparseError(
            f"vLLM does not keep a steady batch of requests of {format_tokens(context)} tokens"
        )
    reads, limited_by = rig.ask("reads") - before, _limit(rig, context, running, batch)
    rig.ask("check_next_step")
    rig.step()
    checked = rig.ask("checked_rows")
    rig.clear()
    rig.ask("follow_traces", [], 0, 0)
    point = Point(
        context=context,
        asked=batch,
        spilled=spilled,
        batch=running,
        limited_by=limited_by,
        step=Timing.of([taken * 1e6 for _, taken in seconds]),
        tokens_per_second=sum(tokens for tokens, _ in seconds) / sum(taken for _, taken in seconds),
        miss_rate=reads.miss_rate,
        checked_rows=checked,
    )
    print(f"hisparse: {point}", flush=True)
    return point


def _limit(rig: Rig, context: int, running: int, batch: int | None) -> str:
    if running == (batch or rig.config.scheduler_config.max_num_seqs):
        return "requests"
    if (
        rig.ledger
        and rig.history.block_pool.available_host_pages <= context // rig.history.block_size + running + 2
    ):
        return "host"
    builtin_pages = rig.scheduler.kv_cache_config.hisparse_host_num_blocks
    return (
        "host"
        if builtin_pages and (running + 1) * context > builtin_pages * rig.history.block_size
        else "gpu"
    )
