"""What all requests to generate share: memory for bodies, places in the queue, the journal, the shutdown."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from starlette.requests import Request

from hisparse.server.journal import Journal
from hisparse.server.protocol import ApiError
from hisparse.server.settings import ServerSettings
from hisparse.server.worker import Job

BODY_SECONDS = 60
MAX_BODIES = 64  # All bodies that are not yet tokenized may take the memory of so many of the largest.
_PARSED_AT_ONCE = 8  # Parsing and tokenizing take many times a body's size.


class Intake:
    """Use it on the event loop."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.journal = Journal(settings.log_requests)
        self.parsing = asyncio.Semaphore(_PARSED_AT_ONCE)
        self._taken = self._body_bytes = 0
        self._reading: dict[asyncio.Timeout, bytearray] = {}
        self._jobs: set[Job] = set()
        self._closed = False

    def close(self) -> None:
        """Ends every request with a 503, wherever it is, without waiting for the engine's step."""
        self._closed = True
        for timeout in self._reading:
            if not timeout.expired():
                timeout.reschedule(0)
        for job in self._jobs:
            job.end(_shutting_down())

    def check_open(self) -> None:
        if self._closed:
            raise _shutting_down()

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        limit, body = self._settings.max_body_bytes, bytearray()
        self.check_open()
        _check_size(int(request.headers.get("content-length", 0)), limit)
        timeout = asyncio.timeout(BODY_SECONDS)
        try:
            try:
                async with timeout:
                    self._reading[timeout] = body
                    async for piece in request.stream():
                        if timeout not in self._reading:
                            raise _crowded()
                        body += piece
                        self._body_bytes += len(piece)
                        _check_size(len(body), limit)
                        if self._body_bytes > MAX_BODIES * limit:
                            self._refuse_largest(timeout)
            except TimeoutError as error:
                self.check_open()
                if timeout not in self._reading:
                    raise _crowded() from error
                raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s") from error
            finally:
                self._reading.pop(timeout, None)
            yield body
        finally:
            self._body_bytes -= len(body)
            body.clear()

    @contextmanager
    def places(self, choices: int) -> Iterator[Callable[[int], None]]:
        """Takes a place for each choice. Yields a function that gives a choice's place back early."""
        if self._taken + choices > (most := self._settings.max_queue):
            status = 400 if choices > most else 429
            raise ApiError(status, f"the queue holds at most {most:,} completions", "queue_full")
        held = set(range(choices))

        def give_back(choice: int) -> None:
            self._taken -= choice in held
            held.discard(choice)

        self._taken += choices
        try:
            yield give_back
        finally:
            for choice in list(held):
                give_back(choice)

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        self.check_open()
        self._jobs.add(job)
        try:
            yield
        finally:
            self._jobs.remove(job)

    def _refuse_largest(self, own: asyncio.Timeout) -> None:
        """Not simply the latest, or large bodies that stall would keep every small one out."""
        largest = max([own, *self._reading], key=lambda timeout: len(self._reading[timeout]))
        if largest is own:
            raise _crowded()
        self._body_bytes -= len(body := self._reading.pop(largest))
        body.clear()
        if not largest.expired():
            largest.reschedule(0)


def _crowded() -> ApiError:
    return ApiError(429, "too many large bodies are arriving at once", "queue_full")


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def _check_size(body_bytes: int, limit: int) -> None:
    if body_bytes > limit:
        raise ApiError(413, f"the body is larger than the limit of {limit:,} bytes", "body_too_large")
