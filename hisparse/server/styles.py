"""What differs between the completions and the chat route: the prompts, and the shape of a reply."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

from hisparse.checkpoint.chat import END_THINK, THINK, load_chat_format
from hisparse.engine.detokenizer import REPLACEMENT
from hisparse.engine.vocabulary import Prompt, Vocabulary
from hisparse.errors import ContextError, HisparseError
from hisparse.server.choice import Piece
from hisparse.server.protocol import ApiError, ChatRequest, CompletionRequest, GenerationRequest
from hisparse.server.settings import ServerSettings

CHARACTERS_PER_TOKEN = 32  # A text longer than this for each token of the context is refused unread.
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_log = logging.getLogger(__name__)
R = TypeVar("R", bound=GenerationRequest)


class Encoded(NamedTuple):
    """A prompt, ready for the engine."""

    tokens: list[int]
    max_tokens: int  # For a request that gives none.
    text: str = ""  # If the reply shows it.
    thought_end: int | None = None  # Set if the reply starts with reasoning.


class Style(ABC, Generic[R]):
    request: type[R]
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, vocabulary: Vocabulary, context: int, settings: ServerSettings) -> None:
        self._vocabulary, self._context, self._settings = vocabulary, context, settings
        self._text_of: Callable[[int], str | None] = cache(lambda token: vocabulary.decode([token], False))

    @abstractmethod
    def encode(self, asked: R) -> list[Encoded]:
        """It may take long, so it runs in a thread."""

    @abstractmethod
    def choice(self, asked: R, prompt: Encoded, piece: Piece) -> dict[str, Any]: ...

    def opening(self, asked: R, prompt: Encoded) -> dict[str, Any]:
        """Further fields of a whole reply, or of a stream's first event."""
        return {}

    def _tokens(self, asked: R, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str) and len(prompt) > (most := CHARACTERS_PER_TOKEN * self._context):
            raise ContextError(f"the prompt is longer than the limit of {most:,} characters")
        return self._vocabulary.encode(prompt, self._context, asked.add_special_tokens)

    def _common(self, asked: R, piece: Piece) -> dict[str, Any]:
        choice = {"index": piece.choice, "logprobs": None, "finish_reason": piece.finish_reason}
        with_ids = asked.return_token_ids or not self._vocabulary.has_text
        return choice | ({"token_ids": piece.token_ids} if with_ids else {})

    def _whole_text(self, token: int) -> str | None:
        """None for a token that is only part of a character."""
        return text if (text := self._text_of(token)) and REPLACEMENT not in text else None

    def _name(self, asked: R, token: int) -> str:
        return (not asked.return_tokens_as_token_ids and self._whole_text(token)) or f"token_id:{token}"


class CompletionStyle(Style[CompletionRequest]):
    request, id_prefix = CompletionRequest, "cmpl"
    whole_object = chunk_object = "text_completion"

    def encode(self, asked: CompletionRequest) -> list[Encoded]:
        encoded = []
        for prompt in asked.prompts:
            tokens, echoed = self._tokens(asked, prompt), prompt if asked.echo else ""
            if not isinstance(echoed, str):
                echoed = self._vocabulary.decode(tokens, asked.skip_special_tokens) or ""
            encoded.append(Encoded(tokens, self._settings.sampling.max_tokens, echoed))
        return encoded

    def choice(self, asked: CompletionRequest, prompt: Encoded, piece: Piece) -> dict[str, Any]:
        choice = self._common(asked, piece) | {"text": prompt.text * piece.first + piece.text}
        if asked.return_token_ids and piece.first:
            choice["prompt_token_ids"] = prompt.tokens
        if asked.logprobs is not None:
            rows = [{t: max(value, _LEAST_LOGPROB) for t, value in row.items()} for row in piece.logprobs]
            choice["logprobs"] = {
                "tokens": [self._name(asked, token) for token in piece.token_ids],
                "token_logprobs": [row[token] for token, row in zip(piece.token_ids, rows, strict=True)],
                "top_logprobs": [{self._name(asked, t): value for t, value in row.items()} for row in rows],
                "text_offset": piece.offsets,
            }
        return choice


class ChatStyle(Style[ChatRequest]):
    request, id_prefix = ChatRequest, "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, vocabulary: Vocabulary, context: int, settings: ServerSettings) -> None:
        super().__init__(vocabulary, context, settings)
        self._refusal = None
        try:
            self._format = load_chat_format(vocabulary.folder, vocabulary.token_id)
        except HisparseError as error:
            self._refusal = f"this model cannot chat: {error}"
            _log.warning("Only /v1/completions is served, since %s", self._refusal)

    def encode(self, asked: ChatRequest) -> list[Encoded]:
        if self._refusal:
            raise ApiError(400, self._refusal, "no_chat_template", "messages")
        effort = {"reasoning_effort": asked.reasoning_effort} if asked.reasoning_effort else {}
        turns = [message.turn() for message in asked.messages]
        text = self._format(turns, asked.add_generation_prompt, asked.chat_template_kwargs | effort)
        tokens = self._tokens(asked, text)
        usual = min(max(self._settings.chat_tokens, asked.min_tokens), self._context - len(tokens))
        thought_end = self._vocabulary.token_id(END_THINK) if text.rstrip().endswith(THINK) else None
        return [Encoded(tokens, max(usual, 1), text * asked.return_prompt_text, thought_end)]

    def choice(self, asked: ChatRequest, prompt: Encoded, piece: Piece) -> dict[str, Any]:
        message = ({"role": "assistant"} if piece.first else {}) | {"content": piece.text}
        if piece.reasoning and asked.include_reasoning:
            message["reasoning"] = piece.reasoning
        choice = self._common(asked, piece) | {"delta" if asked.stream else "message": message}
        if asked.logprobs:
            content = []
            for token, row in zip(piece.token_ids, piece.logprobs, strict=True):
                likeliest = [self._entry(asked, t, row) for t in list(row)[: asked.top_logprobs]]
                content.append(self._entry(asked, token, row) | {"top_logprobs": likeliest})
            choice["logprobs"] = {"content": content}
        return choice

    def opening(self, asked: ChatRequest, prompt: Encoded) -> dict[str, Any]:
        ids = {"prompt_token_ids": prompt.tokens} if asked.return_token_ids else {}
        return {**ids, "prompt_text": prompt.text} if asked.return_prompt_text else ids

    def _entry(self, asked: ChatRequest, token: int, row: dict[int, float]) -> dict[str, Any]:
        text = self._whole_text(token)
        name, logprob = self._name(asked, token), max(row[token], _LEAST_LOGPROB)
        return {"token": name, "logprob": logprob, "bytes": list(text.encode()) if text else None}
