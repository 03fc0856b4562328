"""Runs the engine in a thread of its own, and carries requests to it and tokens back to the event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from msgspec import structs

from hisparse.engine.engine import Engine
from hisparse.engine.sequence import Completion, FinishReason, Sampling
from hisparse.errors import HisparseError, first_line
from hisparse.metrics.requests import Timing
from hisparse.metrics.snapshot import Metrics
from hisparse.server.protocol import ApiError
from hisparse.transport.wire import Ticket

_IDLE_SECONDS = 0.02  # Between steps with no request, which only free ended leases.
_LEASE_GRACE_SECONDS = 5
_log = logging.getLogger(__name__)
T = TypeVar("T")


class Submission(NamedTuple):
    prompt: list[int]
    sampling: Sampling
    priority: int
    export: bool
    ticket: Ticket | None


class Update(NamedTuple):
    """Of `result`, the event loop may read only what the engine no longer changes."""

    choice: int
    token_ids: list[int]
    finish_reason: FinishReason | None
    result: Completion
    fetched_rows: int = 0  # So far.
    logprobs: Sequence[dict[int, float]] = ()


class Job:
    """The completions of one HTTP request. Make it on the event loop."""

    def __init__(self, submissions: list[Submission], arrived: float | None = None) -> None:
        self.submissions, self.timings = submissions, [Timing(arrived) for _ in submissions]
        self.updates: asyncio.Queue[Update | ApiError] = asyncio.Queue()
        self.loop = asyncio.get_running_loop()
        self.submitted: asyncio.Future[Exception | None] = self.loop.create_future()
        self.ticket_sent = False  # To the client, who may then pass it on.
        self.results: list[Completion] = []  # The engine's thread owns these two.
        self.sent = [0] * len(submissions)

    def answer(self, error: Exception | None) -> None:
        if not self.submitted.done():
            self.submitted.set_result(error)

    def end(self, error: ApiError) -> None:
        """Ends its reply, whether or not the engine has taken it yet."""
        self.answer(error)
        self.updates.put_nowait(error)


class Worker:
    """After an error that the engine cannot go on from, `failure` is set and `on_failure` is called."""

    def __init__(self, engine: Engine, on_failure: Callable[[], None] = lambda: None) -> None:
        self.engine, self._on_failure = engine, on_failure
        self.failure: str | None = None
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._owners: dict[int, tuple[Job, int]] = {}  # By the engine's id.
        self._arriving: set[Job] = set()  # In the inbox.
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="hisparse-engine", daemon=True)
        self._thread.start()

    async def call(self, function: Callable[[], T]) -> T:
        """Runs a function on the engine's thread, between two steps."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(run)
        return await asyncio.wrap_future(future)

    async def submit(self, job: Job) -> None:
        """Queues all of the job's completions or, if it raises, none."""
        self._arriving.add(job)
        self._inbox.put(lambda: self._submit(job))
        if error := await job.submitted:
            raise error

    def metrics(self) -> Metrics:
        """The engine's, with the requests that came during its step as waiting. Any thread may call it."""
        now = self.engine.metrics()
        arriving = sum(len(job.submissions) - len(job.results) for job in self._arriving.copy())
        return structs.replace(now, waiting=now.waiting + arriving)

    def abort(self, job: Job, choice: int | None = None) -> None:
        """Frees one completion, or all. With all, also an export whose ticket was never sent."""
        self._inbox.put(lambda: self._abort(job, choice))

    def close(self) -> None:
        """Gives decoders a moment to fetch the last exports, then stops the thread."""
        self._stopping = True
        self._thread.join()

    def _run(self) -> None:
        if self.engine.cache.device.type == "cuda":
            torch.cuda.set_device(self.engine.cache.device)
        while not self._stopping:
            self._turn()
        self._turn()  # For the last aborts.
        end = time.monotonic() + _LEASE_GRACE_SECONDS
        while not self.failure and time.monotonic() < end and self.engine.status().exports.pending:
            self._turn()

    def _turn(self) -> None:
        try:
            with suppress(queue.Empty):
                if self.failure or not self.engine.unfinished:
                    self._inbox.get(timeout=_IDLE_SECONDS)()
                for _ in range(self._inbox.qsize()):
                    self._inbox.get_nowait()()
            if not self.failure:
                self._deliver([self._update(result) for result in self.engine.step()])
        except Exception as error:
            _log.exception("A step failed")
            message = f"the engine failed: {first_line(error)}"
            # After any other error, the GPU's state is unknown.
            if self.engine.failure or not isinstance(error, HisparseError | torch.OutOfMemoryError):
                self.failure = message
                self._on_failure()
            self._end_all(ApiError(500, message))

    def _end_all(self, error: ApiError) -> None:
        """Each reply then ends, which aborts its job."""
        self._deliver([(job, error) for job in {job for job, _ in self._owners.values()}])

    def _submit(self, job: Job) -> None:
        refusal = None
        try:
            if self.failure:
                raise ApiError(503, self.failure)
            for choice, (prompt, sampling, priority, export, ticket) in enumerate(job.submissions):
                result = self.engine.submit(
                    prompt, sampling, priority, export=export, ticket=ticket, timing=job.timings[choice]
                )
                job.results.append(result)
                self._owners[result.id] = (job, choice)
        except Exception as error:
            refusal = error
        self._arriving.discard(job)
        with suppress(RuntimeError):  # The loop has closed.
            job.loop.call_soon_threadsafe(job.answer, refusal)
        if refusal:
            self._abort(job, None)

    def _abort(self, job: Job, choice: int | None) -> None:
        for result in job.results if choice is None else [job.results[choice]]:
            if owner := self._owners.pop(result.id, None):
                if not self.failure:
                    self.engine.abort(result.id)
                elif (ticket := job.submissions[owner[1]].ticket) and not result.token_ids:
                    self.engine.decline(ticket)
            if choice is None and result.ticket and not job.ticket_sent:
                self.engine.revoke(result.ticket)

    def _update(self, result: Completion) -> tuple[Job, Update]:
        job, choice = self._owners.pop(result.id) if result.finish_reason else self._owners[result.id]
        new, job.sent[choice] = slice(job.sent[choice], None), len(result.token_ids)
        logprobs = (result.logprobs or [])[new]
        return job, Update(
            choice, result.token_ids[new], result.finish_reason, result, result.fetched_rows, logprobs
        )

    def _deliver(self, updates: list[tuple[Job, Any]]) -> None:
        """With one wake-up of the event loop for the whole step."""

        def put() -> None:
            for job, update in updates:
                job.updates.put_nowait(update)

        if updates:
            with suppress(RuntimeError):  # The loop has closed.
                updates[0][0].loop.call_soon_threadsafe(put)
