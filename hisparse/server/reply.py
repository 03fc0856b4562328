"""Builds the reply to a completion request from the engine's updates: whole, or as a stream of events."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from hisparse.server.choice import Choice
from hisparse.server.protocol import ApiError, CompletionRequest, TransferParams
from hisparse.server.worker import Job, Worker

_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Reply:
    def __init__(self, request: CompletionRequest, model: str, worker: Worker, job: Job) -> None:
        self._request, self._worker, self._job = request, worker, job
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        vocabulary, self._choices = worker.engine.vocabulary, []
        with_ids = request.return_token_ids or not vocabulary.has_text
        for index, submission in enumerate(job.submissions):
            given = request.prompts[index // request.n] if request.echo else ""
            echoed = given if isinstance(given, str) else vocabulary.decode(submission.prompt) or ""
            self._choices.append(Choice(index, vocabulary.stream(), request.stops, echoed, with_ids))

    async def whole(self) -> dict[str, Any]:
        async for _ in self._progress():
            pass
        choices = [choice.take() for choice in self._choices]
        return self._head | {"choices": choices, "usage": self._usage()} | self._transfer()

    async def events(self) -> AsyncIterator[bytes]:
        try:
            async for choice in self._progress():
                transfer = self._transfer() if choice.finish_reason and not choice.index else {}
                yield _event(self._head | {"choices": [choice.take()]} | transfer)
            if self._request.stream_options.include_usage:
                yield _event(self._head | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            yield _event(error.body)
        yield b"data: [DONE]\n\n"

    async def _progress(self) -> AsyncIterator[Choice]:
        """Each choice as it grows, until all have ended."""
        unfinished = len(self._choices)
        while unfinished:
            if isinstance(update := await self._job.updates.get(), ApiError):
                raise update
            if update.finish_reason == "error":
                raise ApiError(500, str(update.result.error))
            if not (choice := self._choices[update.choice]).finish_reason:
                choice.extend(update)
                if choice.finish_reason:
                    unfinished -= 1
                    self._worker.abort(self._job, choice.index)  # The engine knows no stop strings.
                yield choice

    def _usage(self) -> dict[str, Any]:
        prompts = self._job.results[:: self._request.n]
        read, written = sum(r.prompt_tokens for r in prompts), sum(len(c.token_ids) for c in self._choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in prompts)},
            "fetched_rows": sum(choice.fetched_rows for choice in self._choices),
        }

    def _transfer(self) -> dict[str, Any]:
        """Only the first choice is ever exported or imported."""
        result, fields = self._job.results[0], dict[str, Any]()
        if result.ticket:
            fields["kv_transfer_params"] = TransferParams.of(result.ticket)
            self._job.ticket_sent = True
        if result.transfer_error:
            fields["kv_transfer_error"] = result.transfer_error
        return fields


def _event(data: object) -> bytes:
    # Some clients break lines at these characters too, which JSON leaves as they are.
    text = msgspec.json.encode(data).decode().translate(_LINE_BREAKS)
    return f"data: {text}\n\n".encode()
