"""The JSON that the server reads: OpenAI's completion and chat requests, with vLLM's extensions."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct, structs

from hisparse.checkpoint.chat import Turn
from hisparse.engine.sequence import MAX_LOGPROBS, Sampling
from hisparse.engine.vocabulary import Prompt
from hisparse.server.fields import REFUSED
from hisparse.transport.wire import Ticket

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_MESSAGES = 1 << 14
MAX_BRACKETS = 1 << 20  # Parsing millions of empty lists would stall every thread for seconds.
PARAMS_VERSION = 1
_BOM = b"\xef\xbb\xbf"
_BAD_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class ApiError(Exception):
    """Becomes an error reply in OpenAI's shape."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        kind = "server_error" if status >= 500 else kind
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def ending_by(error: ApiError) -> str:
    """Of the choices that it cuts short. A client that leaves, or a shutdown, is no fault of theirs."""
    return "abort" if error.status in (499, 503) else "error"


class TransferParams(Struct, frozen=True):
    """`kv_transfer_params`. A router passes it from the prefill worker's reply to the decode worker."""

    do_remote_decode: bool = False
    do_remote_prefill: bool = False
    remote_engine_id: str | None = None
    remote_request_id: str | None = None
    remote_block_ids: list[Any] | None = None  # Routers expect it. Page numbers never leave a worker.
    remote_host: str | None = None
    remote_port: int | None = None
    hisparse_version: int = PARAMS_VERSION

    @classmethod
    def of(cls, ticket: Ticket) -> "TransferParams":
        return cls(False, True, ticket.worker, ticket.lease, [], ticket.host, ticket.port)

    def ticket(self) -> Ticket | None:
        if not self.do_remote_prefill:
            return None
        if self.hisparse_version != PARAMS_VERSION:
            raise ApiError(
                400, f"kv_transfer_params has version {self.hisparse_version}, not {PARAMS_VERSION}"
            )
        names = ("remote_host", "remote_port", "remote_engine_id", "remote_request_id")
        values = {}
        for name, field in zip(names, structs.fields(Ticket), strict=True):
            try:
                values[field.name] = msgspec.convert(getattr(self, name), field.type)
            except msgspec.ValidationError as error:
                raise ApiError(
                    400, f"kv_transfer_params.{name}: {error}", param="kv_transfer_params"
                ) from error
        return Ticket(**values)


class _LeanParams(TransferParams, frozen=True):
    remote_block_ids: msgspec.Raw = msgspec.Raw()  # type: ignore[assignment]


class _Envelope(Struct, frozen=True):
    kv_transfer_params: _LeanParams


def ticket_in(body: bytes) -> Ticket | None:
    """The ticket of a body that is refused for its other fields, which are skipped."""
    with suppress(ApiError, *_BAD_JSON):
        envelope = msgspec.json.decode(body.removeprefix(_BOM), type=_Envelope, strict=False)
        return envelope.kv_transfer_params.ticket()
    return None


class _StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(Struct, frozen=True, kw_only=True):
    """What both routes honour. None leaves a field to the server's flags, or to the default of `Sampling`."""

    model: str | None = None
    request_id: Annotated[str, Meta(max_length=256)] | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    ignore_eos: bool | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stream_interval: Annotated[int, Meta(ge=1)] = 1
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    priority: Annotated[int, Meta(ge=1 - (1 << 63), le=(1 << 63) - 1)] = 0  # As in vLLM, lower runs first.
    cache_salt: str | None = None
    kv_transfer_params: TransferParams = TransferParams()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """A null is a field left out. Unknown fields are ignored, since routers add their own."""
        if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
            raise ApiError(400, f"the body has more than the limit of {MAX_BRACKETS:,} opening brackets")
        try:
            given = msgspec.json.decode(body.removeprefix(_BOM), type=dict[str, Any])
            fields = {key: value for key, value in given.items() if value is not None}
            if isinstance(params := fields.get("kv_transfer_params"), dict):
                params.pop("remote_block_ids", None)  # It is never read, and may be long.
            request = msgspec.convert(fields, cls, strict=False)  # Some clients write 16.0 for 16.
        except _BAD_JSON as error:
            raise ApiError(400, f"the body is not a completion request: {error!s:.300}") from error
        for name, neutral in REFUSED.items():
            if name in fields and name not in cls.__struct_fields__ and fields[name] not in neutral:
                raise _unsupported(name)
        request._check()
        return request

    @property
    def choices(self) -> int:
        return self.n

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def sampling(self, defaults: Sampling, usual_tokens: int) -> Sampling:
        given = {name: value for name, value in self._sampling_fields().items() if value is not None}
        given.setdefault("max_tokens", usual_tokens)
        return Sampling(**structs.asdict(defaults) | given)

    def samples(self, sampling: Sampling) -> list[Sampling]:
        """Of each of a prompt's `n` choices."""
        if (seed := sampling.seed) is None:
            return [sampling] * self.n
        return [structs.replace(sampling, seed=(seed + sample) % (1 << 64)) for sample in range(self.n)]

    def _sampling_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Sampling.__struct_fields__} | {
            "top_k": max(self.top_k, 0)
        }

    def _check(self) -> None:
        """Refuses fields that do not go together."""


class CompletionRequest(GenerationRequest, frozen=True, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: int | None = None

    @property
    def prompts(self) -> list[Prompt]:
        """One prompt, or a batch of them. The vocabulary checks each."""
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    def _check(self) -> None:
        if self.choices > MAX_CHOICES:
            raise ApiError(400, f"{self.choices:,} choices exceed the limit of {MAX_CHOICES}", param="prompt")
        if self.echo and self.logprobs is not None:
            raise _unsupported("logprobs", " with echo: a prompt's own are not computed")


class _Part(Struct, frozen=True):
    type: Literal["text"]
    text: str


class Message(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None
    function_call: None = None
    audio: None = None

    def turn(self) -> Turn:
        parts = (
            [self.content] if isinstance(self.content, str) else [part.text for part in self.content or ()]
        )
        return Turn(self.role, parts, self.reasoning or self.reasoning_content, self.name)


class ChatRequest(GenerationRequest, frozen=True, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0
    add_special_tokens: bool = False  # The chat format has them.
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    return_prompt_text: bool = False

    def _sampling_fields(self) -> dict[str, Any]:
        return super()._sampling_fields() | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }

    def _check(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")


def _unsupported(name: str, more: str = "") -> ApiError:
    return ApiError(400, f"{name} is not supported{more}", "unsupported_parameter", name)
