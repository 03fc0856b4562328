"""One choice of a reply: turns its tokens into text, and ends it at a stop string."""

from typing import NamedTuple

from hisparse.engine.detokenizer import Detokenizer
from hisparse.server.protocol import GenerationRequest
from hisparse.server.worker import Update


class Piece(NamedTuple):
    """What a choice has gained. `offsets` are its tokens' places in the whole text."""

    choice: int
    first: bool
    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[dict[int, float]]
    offsets: list[int]
    finish_reason: str | None


class Choice:
    """Its text is reasoning until the token `thought_end`, if one is given."""

    def __init__(
        self, index: int, detokenizer: Detokenizer, request: GenerationRequest, thought_end: int | None = None
    ) -> None:
        self.index = index
        self.tokens = self.fetched_rows = 0
        self.finish_reason: str | None = None
        self._detokenizer, self._request, self._thought_end = detokenizer, request, thought_end
        self._characters = 0  # So far.
        self._held = ""  # Text that may turn out to begin a stop string.
        self._text, self._reasoning = list[str](), list[str]()
        self._token_ids, self._logprobs, self._offsets = list[int](), list[dict[int, float]](), list[int]()

    @property
    def due(self) -> bool:
        """Whether a stream should send what it has gained."""
        new = len(self._token_ids)
        return bool(self.finish_reason) or new == self.tokens or new >= self._request.stream_interval

    def extend(self, update: Update) -> None:
        self.fetched_rows = update.fetched_rows
        for place, token in enumerate(update.token_ids):
            if self.finish_reason:
                return
            self.tokens += 1
            self._token_ids.append(token)
            self._logprobs += update.logprobs[place : place + 1]
            self._offsets.append(self._characters)
            stopped_it = update.finish_reason == "stop" and place == len(update.token_ids) - 1
            if token == self._thought_end:
                self._flush()
                self._thought_end = None
            elif not stopped_it or self._request.include_stop_str_in_output:
                self._add(self._detokenizer.add(token))
        if update.finish_reason and not self.finish_reason:
            self._flush()
            self.finish_reason = self.finish_reason or update.finish_reason

    def take(self) -> Piece:
        """All that is new since the last call."""
        texts, first = map("".join, (self._text, self._reasoning)), len(self._token_ids) == self.tokens
        piece = Piece(
            self.index,
            first,
            next(texts),
            next(texts),
            self._token_ids,
            self._logprobs,
            self._offsets,
            self.finish_reason,
        )
        self._text, self._reasoning, self._token_ids, self._logprobs, self._offsets = [], [], [], [], []
        return piece

    def _flush(self) -> None:
        self._add(self._detokenizer.end())
        self._write(self._held)
        self._held = ""

    def _add(self, piece: str) -> None:
        self._characters += len(piece)
        request, text = self._request, self._held + piece
        found = [
            (place, place + len(stop))
            for stop in (request.stops if self.tokens > request.min_tokens else ())
            if (place := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, self._held, self.finish_reason = min(found)[request.include_stop_str_in_output], "", "stop"
        else:
            begins = (
                at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in request.stops)
            )
            end = next(begins, len(text))
            self._held = text[end:]
        self._write(text[:end])

    def _write(self, text: str) -> None:
        (self._text if self._thought_end is None else self._reasoning).append(text)
