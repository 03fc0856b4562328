"""Our server's requests, held against vLLM's own schemas and its writer of V4's prompts."""

import itertools

import msgspec
import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest, StreamOptions
from vllm.tokenizers.deepseek_v4_encoding import encode_messages

from hisparse.checkpoint.chat import v4_prompt
from hisparse.server import protocol
from hisparse.server.fields import NO_EFFECT, REFUSED

ROUTES = pytest.mark.parametrize(
    ("theirs", "ours", "least"),
    [
        (CompletionRequest, protocol.CompletionRequest, {"prompt": "a"}),
        (ChatCompletionRequest, protocol.ChatRequest, {"messages": [{"role": "user", "content": "a"}]}),
    ],
)


@ROUTES
def test_every_field_is_honoured_has_no_effect_or_is_refused_by_name(theirs, ours, least):
    assert not NO_EFFECT & {*ours.__struct_fields__, *REFUSED}
    for name in theirs.model_fields.keys() - {*ours.__struct_fields__, *NO_EFFECT}:
        with pytest.raises(protocol.ApiError, match=f"^{name} is not supported"):
            ours.parse(msgspec.json.encode(least | {name: "other"}))


@ROUTES
def test_vllms_defaults_are_taken_and_mean_the_same(theirs, ours, least):
    defaults = theirs(**least).model_dump(exclude={"request_id", "max_tokens", "messages"})
    given, plain = (ours.parse(msgspec.json.encode(body)) for body in (defaults | least, least))
    for name in ours.__struct_fields__:
        assert (getattr(given, name) or None) == (getattr(plain, name) or None), name
    assert StreamOptions.model_fields.keys() == set(plain.stream_options.__struct_fields__)


@pytest.mark.parametrize("mode", ["chat", "thinking"])
def test_v4s_format_is_vllms_for_every_order_of_roles(mode):
    roles = ("system", "developer", "user", "assistant")
    for order in (order for length in range(1, 6) for order in itertools.product(roles, repeat=length)):
        parts = [{"type": "text", "text": text} for text in ("a", "b")]
        messages = [
            {"role": role, "content": parts if n == 1 else f"text {n}", "reasoning": f"thought {n}"}
            for n, role in enumerate(order)
        ]
        turns = [msgspec.convert(message, protocol.Message).turn() for message in messages]
        assert v4_prompt(turns, True, {"thinking": mode == "thinking"}) == encode_messages(messages, mode), (
            order
        )
