"""Stock vLLM as the oracle, in a process of its own that does not load our plugin."""

import contextlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

from tests.in_vllm.engines import ON_GPU, PROMPTS, generate, running
from tests.in_vllm.stepped import Stepped, name_of

_process = {}  # The engine, in its own process.


class Stock:
    """It starts in the background."""

    def __init__(self, model, **options):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._pool.submit(_start, model, options)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self._pool:
            self._ask(_stop)

    def alone(self):
        return self._ask(_alone)

    def follow(self, run):
        """The replies to a run's requests, with every step scheduled as it was there."""
        return self._ask(_follow, run.script)

    def _ask(self, function, *arguments):
        self._started.result()
        return self._pool.submit(function, *arguments).result()


def _start(model, options):
    os.environ["VLLM_PLUGINS"] = "adapter"
    _process["exit"] = contextlib.ExitStack()
    _process["llm"] = _process["exit"].enter_context(running(model, **options))


def _stop():
    _process["exit"].close()


def _alone():
    llm, replies = _process["llm"], {}
    every = [name for name in PROMPTS if name not in ("far", "echo")]  # Those are for drafts, which follow.
    for names in ([name] for name in every) if ON_GPU else [every]:
        llm.reset_prefix_cache()
        replies |= generate(llm, *names)
    return replies


def _follow(script):
    with Stepped(_process["llm"]) as run:
        for call, *arguments in script:
            if call == "step":
                with _held_to(run.scheduler, arguments[0]):
                    run.step()
                assert run.schedules[-1] == arguments[0], (run.schedules[-1], arguments[0])
            else:
                getattr(run, call)(*arguments)
        run.drain()
        return run.replies()


@contextlib.contextmanager
def _held_to(scheduler, schedule):
    """Preempts, delays and limits prefix hits as the schedule says. The engine has room for all else."""
    cache = scheduler.kv_cache_manager
    for request in list(scheduler.running):
        if name_of(request.request_id) in schedule.preempted:
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic())
        elif name_of(request.request_id) not in schedule.tokens:
            request.next_decode_eligible_step = scheduler.current_step + 2
    find = cache.get_computed_blocks

    def find_as_scheduled(request, _=None):
        start = schedule.tokens[name_of(request.request_id)][0]
        return find(request, start and start + scheduler.prefix_replay_tokens)

    cache.get_computed_blocks = find_as_scheduled
    scheduler._handle_blocked_waiting_request = lambda request: name_of(request.request_id) in schedule.tokens
    try:
        yield
    finally:
        del cache.get_computed_blocks, scheduler._handle_blocked_waiting_request
