"""The JSON that the server reads: OpenAI's completion request, with vLLM's extensions."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from hisparse.engine.sequence import Sampling
from hisparse.engine.vocabulary import Prompt
from hisparse.transport.wire import Ticket

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_BRACKETS = 1 << 20  # Parsing millions of empty lists would stall every thread for seconds.
PARAMS_VERSION = 1
# Options that would change the reply and are not implemented, with the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "logprobs": (),
    "prompt_logprobs": (),
    "suffix": ("",),
    "best_of": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "top_k": (0, -1),
    "min_p": (0,),
    "min_tokens": (0, 1),  # vllm-router asks a prefill worker for 1, and every reply has a token.
    "stop_token_ids": ([],),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "truncate_prompt_tokens": (),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
}
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class ApiError(Exception):
    """Becomes an error reply in OpenAI's shape."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        kind = "server_error" if status >= 500 else kind
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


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


class _StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class CompletionRequest(Struct, frozen=True):
    prompt: str | list[int | str | list[int]]
    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] = []
    echo: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    priority: Annotated[int, Meta(ge=1 - (1 << 63), le=(1 << 63) - 1)] = 0  # As in vLLM, lower runs first.
    kv_transfer_params: TransferParams = TransferParams()

    @classmethod
    def parse(cls, body: bytes) -> "CompletionRequest":
        """A null is a field left out. Unknown fields are ignored, since routers add their own."""
        if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
            raise ApiError(400, f"the body has more than the limit of {MAX_BRACKETS:,} opening brackets")
        try:
            given = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
            fields = {key: value for key, value in given.items() if value is not None}
            if isinstance(params := fields.get("kv_transfer_params"), dict):
                params.pop("remote_block_ids", None)  # It is never read, and may be long.
            request = msgspec.convert(fields, cls, strict=False)  # Some clients write 16.0 for 16.
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ApiError(400, f"the body is not a completion request: {error!s:.300}") from error
        for name, neutral in _NEUTRAL.items():
            if name in fields and fields[name] not in neutral:
                raise ApiError(400, f"{name} is not supported", "unsupported_parameter", name)
        if (choices := len(request.prompts) * request.n) > MAX_CHOICES:
            raise ApiError(400, f"{choices:,} choices exceed the limit of {MAX_CHOICES}", param="prompt")
        return request

    @property
    def prompts(self) -> list[Prompt]:
        """One prompt, or a batch of them. The vocabulary checks each."""
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def sampling(self, defaults: Sampling, sample: int) -> Sampling:
        """Of one of a prompt's `n` samples."""
        given = {
            name: value
            for name in Sampling.__struct_fields__
            if (value := getattr(self, name, None)) is not None
        }
        sampling = Sampling(**structs.asdict(defaults) | given)
        if sampling.seed is None:
            return sampling
        return structs.replace(sampling, seed=(sampling.seed + sample) % (1 << 64))
