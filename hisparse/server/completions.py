"""`POST /v1/completions`: the limits on a request, and its life from the body to the last byte."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from hisparse.engine.engine import check_context
from hisparse.errors import ContextError
from hisparse.server.protocol import ApiError, CompletionRequest
from hisparse.server.reply import Reply
from hisparse.server.responses import json_response
from hisparse.server.settings import ServerSettings
from hisparse.server.worker import Job, Submission, Worker

BODY_SECONDS = 60
MAX_BODIES = 64  # All bodies that are not yet tokenized may take the memory of so many of the largest.
_PARSED_AT_ONCE = 8  # Parsing and tokenizing take many times a body's size.
CHARACTERS_PER_TOKEN = 32  # A text longer than this for each token of the context is refused unread.


class Completions:
    """An ASGI endpoint rather than a function, so that it lasts until a stream has ended."""

    def __init__(self, worker: Worker, settings: ServerSettings) -> None:
        self._worker, self._settings = worker, settings
        self._accepted = self._body_bytes = 0
        self._parsing = asyncio.Semaphore(_PARSED_AT_ONCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack:
            asked, job = await self._submit(Request(scope, receive), stack)
            stack.callback(asyncio.create_task(self._watch(receive, job)).cancel)
            reply = Reply(asked, self._settings.model_names[0], self._worker, job)
            if asked.stream:
                headers = {"Cache-Control": "no-cache"}
                await StreamingResponse(reply.events(), 200, headers, "text/event-stream")(
                    scope, receive, send
                )
            else:
                await json_response(await reply.whole())(scope, receive, send)

    async def _submit(self, request: Request, stack: ExitStack) -> tuple[CompletionRequest, Job]:
        """Takes places in the queue and in the engine, which the end of `stack` gives back."""
        ticket = None
        try:
            async with self._body(request) as body, self._parsing:
                asked = await run_in_threadpool(CompletionRequest.parse, bytes(body))
                ticket = asked.kv_transfer_params.ticket()
                self._enqueue(asked, stack)
                job = Job(await run_in_threadpool(self._submissions, asked))
            stack.callback(self._worker.abort, job)
            await self._worker.submit(job)
        except Exception:
            if ticket:  # Or else the prefill worker would keep the prompt until its lease ran out.
                self._worker.decline(ticket)
            raise
        return asked, job

    @asynccontextmanager
    async def _body(self, request: Request) -> AsyncIterator[bytearray]:
        limit, body = self._settings.max_body_bytes, bytearray()
        _check_size(int(request.headers.get("content-length", 0)), limit)
        try:
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    async for piece in request.stream():
                        body += piece
                        self._body_bytes += len(piece)
                        _check_size(len(body), limit)
                        if self._body_bytes > MAX_BODIES * limit:
                            raise ApiError(429, "too many large bodies are arriving at once", "queue_full")
            except TimeoutError as error:
                raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s") from error
            yield body
        finally:
            self._body_bytes -= len(body)
            body.clear()

    def _enqueue(self, asked: CompletionRequest, stack: ExitStack) -> None:
        settings, choices = self._settings, len(asked.prompts) * asked.n
        if asked.model and asked.model not in settings.model_names:
            message = f"the model {asked.model!r:.200} is not served here; {settings.model_names[0]!r} is"
            raise ApiError(404, message, "model_not_found", "model")
        if self._accepted + choices > settings.max_queue:
            status = 400 if choices > settings.max_queue else 429
            raise ApiError(
                status, f"the queue holds at most {settings.max_queue:,} completions", "queue_full"
            )
        self._count(choices)
        stack.callback(self._count, -choices)

    def _count(self, change: int) -> None:
        self._accepted += change

    def _submissions(self, asked: CompletionRequest) -> list[Submission]:
        engine, params = self._worker.engine, asked.kv_transfer_params
        context, submissions = engine.cache.settings.max_tokens, list[Submission]()
        if asked.stops and not engine.vocabulary.has_text:
            raise ApiError(400, "the model has no tokenizer, so stop strings cannot be found", param="stop")
        for prompt in asked.prompts:
            if isinstance(prompt, str) and len(prompt) > (most := CHARACTERS_PER_TOKEN * context):
                raise ContextError(f"the prompt is longer than the limit of {most:,} characters")
            tokens = engine.vocabulary.encode(prompt, context)
            for sample in range(asked.n):
                sampling, first = asked.sampling(self._settings.sampling, sample), not submissions
                check_context(len(tokens), sampling, context)
                export, ticket = first and params.do_remote_decode, params.ticket() if first else None
                submissions.append(Submission(tokens, sampling, -asked.priority, export, ticket))
        return submissions

    async def _watch(self, receive: Receive, job: Job) -> None:
        """Ends the reply when its client leaves, even if no token is on its way."""
        while (await receive())["type"] != "http.disconnect":
            pass
        job.updates.put_nowait(ApiError(499, "the client has disconnected"))


def _check_size(body_bytes: int, limit: int) -> None:
    if body_bytes > limit:
        raise ApiError(413, f"the body is larger than the limit of {limit:,} bytes", "body_too_large")
