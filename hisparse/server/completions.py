"""A request to either route that generates: its life from the body to the last byte."""

import asyncio
import time
from contextlib import ExitStack

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from hisparse.engine.engine import check_context
from hisparse.server.intake import Intake
from hisparse.server.protocol import ApiError, GenerationRequest, ticket_in
from hisparse.server.reply import Reply
from hisparse.server.settings import ServerSettings
from hisparse.server.styles import Encoded, Style
from hisparse.server.worker import Job, Submission, Worker

MAX_LOGPROB_ENTRIES = 1 << 20  # Of a request. Each takes hundreds of bytes until the reply has been read.


class Completions:
    """An ASGI endpoint rather than a function, so that it lasts until a stream has ended."""

    def __init__(self, worker: Worker, settings: ServerSettings, intake: Intake, style: Style) -> None:
        self._worker, self._settings, self._intake, self._style = worker, settings, intake, style

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack:
            reply = await self._start(Request(scope, receive), stack)
            await (await reply.response())(scope, receive, send)

    async def _start(self, request: Request, stack: ExitStack) -> Reply:
        """Takes places in the queue and in the engine, which the end of `stack` gives back."""
        intake, worker, ticket = self._intake, self._worker, None
        try:
            async with intake.body(request) as body:
                arrived = time.perf_counter()
                async with intake.parsing:
                    try:
                        asked = await run_in_threadpool(self._style.request.parse, bytes(body))
                    except ApiError:
                        ticket = await run_in_threadpool(ticket_in, bytes(body))
                        raise
                    ticket = asked.kv_transfer_params.ticket()
                    intake.check_open()
                    self._check_model(asked.model)
                    give_back = stack.enter_context(intake.places(asked.choices))
                    prompts, submissions = await run_in_threadpool(self._prepare, asked)
            stack.enter_context(intake.running(job := Job(submissions, arrived)))
            model = self._settings.model_names[0]
            reply = Reply(asked, prompts, job, self._style, model, worker.engine.vocabulary)
            note = stack.enter_context(
                intake.journal.following(reply.id, job, reply.choices, request.headers)
            )
            stack.callback(worker.abort, job)
            stack.callback(asyncio.create_task(self._watch(request.receive, job)).cancel)
            await worker.submit(job)
        except BaseException:
            if ticket:  # Or else the prefill worker would keep the prompt until its lease ran out.
                worker.engine.decline(ticket)
            raise

        def finished(choice: int, ending: str) -> None:
            worker.abort(job, choice)  # The engine knows no stop strings.
            give_back(choice)
            note(choice, ending)

        stack.callback(asyncio.create_task(reply.follow(finished)).cancel)
        return reply

    def _check_model(self, name: str | None) -> None:
        if name and name not in (served := self._settings.model_names):
            message = f"the model {name!r:.200} is not served here; {served[0]!r} is"
            raise ApiError(404, message, "model_not_found", "model")

    def _prepare(self, asked: GenerationRequest) -> tuple[list[Encoded], list[Submission]]:
        engine, params, submissions = self._worker.engine, asked.kv_transfer_params, list[Submission]()
        if asked.stops and not engine.vocabulary.has_text:
            raise ApiError(400, "the model has no tokenizer, so stop strings cannot be found", param="stop")
        prompts = self._style.encode(asked)
        sampling = engine.vocabulary.resolve(asked.sampling(self._settings.sampling, prompts[0].max_tokens))
        if sampling.logprobs is not None:
            entries = asked.choices * sampling.max_tokens * (sampling.logprobs + 1)
            if entries > MAX_LOGPROB_ENTRIES:
                message = f"up to {entries:,} logprobs exceed the limit of {MAX_LOGPROB_ENTRIES:,}"
                raise ApiError(400, message, param="logprobs")
        for prompt in prompts:
            check_context(len(prompt.tokens), sampling, engine.cache.settings.max_tokens)
            for own in asked.samples(sampling):
                first = not submissions
                export, ticket = first and params.do_remote_decode, params.ticket() if first else None
                submissions.append(Submission(prompt.tokens, own, -asked.priority, export, ticket))
        return prompts, submissions

    async def _watch(self, receive: Receive, job: Job) -> None:
        """Ends the reply when its client leaves, even if no token is on its way."""
        while (await receive())["type"] != "http.disconnect":
            pass
        job.end(ApiError(499, "the client has disconnected"))
