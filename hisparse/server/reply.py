"""Builds the reply to a request from the engine's updates: whole, or as a stream of events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

from hisparse.engine.vocabulary import Vocabulary
from hisparse.server.choice import Choice, Piece
from hisparse.server.protocol import ApiError, GenerationRequest, TransferParams, ending_by
from hisparse.server.responses import json_response
from hisparse.server.styles import Encoded, Style
from hisparse.server.worker import Job

# Some clients break lines at these characters too, which JSON leaves as they are.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
# Tokens. A slow reader or a `stream_interval` makes longer pieces, whose logprobs can take seconds to shape.
_LONG_PIECE = 64


class Reply:
    """`follow` keeps up with the engine, however slowly the client reads the response."""

    def __init__(
        self,
        request: GenerationRequest,
        prompts: list[Encoded],
        job: Job,
        style: Style,
        model: str,
        vocabulary: Vocabulary,
    ) -> None:
        self._request, self._prompts, self._job, self._style = request, prompts, job, style
        self.id = f"{style.id_prefix}-{request.request_id or uuid.uuid4().hex}"
        self._head = {
            "id": self.id,
            "object": style.chunk_object if request.stream else style.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self.choices = [
            Choice(index, vocabulary.stream(request.skip_special_tokens), request, prompt.thought_end)
            for index, prompt in enumerate(prompt for prompt in prompts for _ in range(request.n))
        ]
        self._unfinished, self._written = len(self.choices), 0
        self._due: dict[Choice, None] = {}
        self._changed = asyncio.Event()
        self._error: ApiError | None = None

    async def follow(self, finished: Callable[[int, str], None]) -> None:
        """Takes the job's updates until all its choices have ended, and tells `finished` which, and why."""
        try:
            while self._unfinished:
                if isinstance(update := await self._job.updates.get(), ApiError):
                    raise update
                if update.finish_reason == "error":
                    raise ApiError(500, str(update.result.error))
                if not (choice := self.choices[update.choice]).finish_reason:
                    choice.extend(update)
                    if choice.finish_reason:
                        self._unfinished -= 1
                        finished(choice.index, choice.finish_reason)
                    if self._request.stream and choice.due:
                        self._due[choice] = None
                        self._changed.set()
        except ApiError as error:
            self._error = error
        finally:
            if self._unfinished:
                self._error = self._error or ApiError(500, "the server failed; see its log")
                for choice in self.choices:
                    if not choice.finish_reason:
                        finished(choice.index, ending_by(self._error))
            self._changed.set()

    async def response(self) -> Response:
        if self._request.stream:
            return StreamingResponse(self._events(), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        await self._changed.wait()
        if self._error:
            raise self._error
        pieces = [choice.take() for choice in self.choices]
        self._written = sum(len(piece.token_ids) for piece in pieces)
        rest = self._head | self._opening() | {"usage": self._usage()} | self._transfer()
        if len(pieces) > 1:
            return StreamingResponse(self._choice_by_choice(rest, pieces), media_type="application/json")
        return json_response(rest | {"choices": [await run_in_threadpool(self._shaped, pieces[0])]})

    def _choice_by_choice(self, rest: dict[str, Any], pieces: list[Piece]) -> Iterator[bytes]:
        """Each may repeat a long prompt, so they are encoded in a thread, as the client takes them."""
        start = msgspec.json.encode(rest).removesuffix(b"}") + b',"choices":['
        for piece in pieces:
            yield (b"," if piece.choice else start) + msgspec.json.encode(self._shaped(piece))
        yield b"]}"

    async def _events(self) -> AsyncIterator[bytes]:
        options, fields = self._request.stream_options, self._opening()
        while self._due or (self._unfinished and not self._error):
            if not self._due:
                self._changed.clear()
                await self._changed.wait()
                continue
            del self._due[choice := next(iter(self._due))]
            piece = choice.take()
            self._written += len(piece.token_ids)
            if options.include_usage and options.continuous_usage_stats:
                fields["usage"] = self._usage()
            if piece.finish_reason and not piece.choice:
                fields |= self._transfer()
            if len(piece.token_ids) > _LONG_PIECE:
                shaped = await run_in_threadpool(self._shaped, piece)
            else:
                shaped = self._shaped(piece)
            yield _event(self._head | {"choices": [shaped]} | fields)
            fields = {}
            if self._due:
                await asyncio.sleep(0)  # Sending does not wait for a fast client, and others must get a turn.
        if self._error:
            yield _event(self._error.body)
        elif options.include_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _shaped(self, piece: Piece) -> dict[str, Any]:
        return self._style.choice(self._request, self._prompts[piece.choice // self._request.n], piece)

    def _opening(self) -> dict[str, Any]:
        return self._style.opening(self._request, self._prompts[0])

    def _usage(self) -> dict[str, Any]:
        prompts = self._job.results[:: self._request.n]
        read = sum(result.prompt_tokens for result in prompts)
        return {
            "prompt_tokens": read,
            "completion_tokens": self._written,
            "total_tokens": read + self._written,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in prompts)},
            "fetched_rows": sum(choice.fetched_rows for choice in self.choices),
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
    text = msgspec.json.encode(data)
    for character, escaped in _LINE_BREAKS.items():
        text = text.replace(character, escaped)
    return b"data: %s\n\n" % text
