"""Turns a conversation into a prompt: by the checkpoint's chat template, or else in DeepSeek-V4's format."""

import json
import os
import re
import time
from collections.abc import Callable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec
from jinja2 import TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import Struct

from hisparse.checkpoint.tokenizer import TOKENIZER, failing_as
from hisparse.errors import CheckpointError, RequestError
from hisparse.layout.source import check_json_size, read_text
from hisparse.units import MIB

TEMPLATE, TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"
MAX_TEMPLATE_BYTES, MAX_TOKENIZER_CONFIG_BYTES = MIB, 16 * MIB
THINK, END_THINK = "<think>", "</think>"
_BEGIN, _END, _USER, _ASSISTANT = (
    "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"
    for name in ("begin of sentence", "end of sentence", "User", "Assistant")
)
# Greater efforts put a paragraph before the prompt, which differs between releases of V4.
_THINKS_AT_EFFORT = {"none": False, "minimal": True, "low": True, "medium": True}
_TRAINING_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Turn(NamedTuple):
    role: str
    parts: list[str]
    reasoning: str | None = None
    name: str | None = None


# From the turns, whether to open the assistant's next one, and the request's options.
ChatFormat = Callable[[list[Turn], bool, Mapping[str, Any]], str]


class _Named(Struct):
    name: str
    template: str


class _Token(Struct):
    content: str


class _TokenizerConfig(Struct):
    chat_template: str | list[_Named] | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    unk_token: str | _Token | None = None


def load_chat_format(folder: Path, token_id: Callable[[str], int | None]) -> ChatFormat:
    """Raises CheckpointError or ConfigError if the model cannot chat."""
    if not os.path.lexists(folder / TOKENIZER):
        raise CheckpointError(f"it has no {TOKENIZER}")
    config = _TokenizerConfig()
    if os.path.lexists(path := folder / TOKENIZER_CONFIG):
        check_json_size(text := read_text(path, MAX_TOKENIZER_CONFIG_BYTES), path)
        with failing_as(CheckpointError, f"its {TOKENIZER_CONFIG} is not valid"):
            config = msgspec.convert(json.loads(text), _TokenizerConfig)
    source = config.chat_template
    if os.path.lexists(folder / TEMPLATE):
        source = read_text(folder / TEMPLATE, MAX_TEMPLATE_BYTES)
    elif isinstance(source, list):
        source = next((each.template for each in source if each.name == "default"), None)
    if source:
        names = (name for name in config.__struct_fields__ if name.endswith("_token"))
        tokens = {
            name: getattr(token, "content", token) for name in names if (token := getattr(config, name))
        }
        return _Template(source, tokens)
    if any(token_id(token) is None for token in (_BEGIN, _END, _USER, _ASSISTANT, THINK, END_THINK)):
        raise CheckpointError("it has no chat template, and its tokenizer lacks the tokens of V4's format")
    return v4_prompt


class _Template:
    """Jinja, with the settings and functions that transformers gives a template."""

    def __init__(self, source: str, tokens: dict[str, str]) -> None:
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **more: json.dumps(value, **{"ensure_ascii": False} | more)
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        source = _TRAINING_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        with failing_as(CheckpointError, "its chat template is not valid"):
            tree = jinja.parse(source)
            self._reads = meta.find_undeclared_variables(tree) - {"messages", "add_generation_prompt"}
            self._template = jinja.from_string(tree, {"tools": None, "documents": None} | tokens)

    def __call__(self, turns: list[Turn], opens_reply: bool, options: Mapping[str, Any]) -> str:
        _check_options(options, self._reads)
        messages = []
        for role, parts, reasoning, name in turns:
            extras = {"reasoning": reasoning, "reasoning_content": reasoning, "name": name}
            messages.append(
                {"role": role, "content": "\n".join(parts)} | {k: v for k, v in extras.items() if v}
            )
        with failing_as(RequestError, "the chat template refuses these messages"):
            return self._template.render(options, messages=messages, add_generation_prompt=opens_reply)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _check_options(options: Mapping[str, Any], known: set[str]) -> None:
    """Turning off what a format does not have is no error."""
    for name, value in options.items():
        if name not in known and value and value != "none":
            field = name if name == "reasoning_effort" else f"chat_template_kwargs.{name:.100}"
            raise RequestError(f"{field} is not supported by this model's chat format")


def v4_prompt(turns: list[Turn], opens_reply: bool, options: Mapping[str, Any]) -> str:
    """Without thinking unless an option asks for it. Reasoning from before the last question is dropped."""
    thinks = _v4_thinks(options)
    asked = max((place for place, turn in enumerate(turns) if turn.role in ("user", "developer")), default=0)
    merged: list[Turn] = []
    for role, run in groupby(turns, lambda turn: turn.role):
        if role == "user":
            merged.append(Turn(role, [text for turn in run for text in turn.parts or [""]]))
        else:
            merged += run
    asked -= len(turns) - len(merged)
    if thinks:
        kept = [turn for turn in merged[:asked] if turn.role != "developer"]
        merged, asked = kept + merged[asked:], len(kept)
    pieces, last = [_BEGIN], "assistant" if opens_reply else None
    for place, (turn, following) in enumerate(
        zip(merged, [*(t.role for t in merged[1:]), last], strict=True)
    ):
        text, current = "\n\n".join(turn.parts), thinks and place >= asked
        if turn.role == "assistant":
            pieces += [(turn.reasoning or "") + END_THINK if current else "", text, _END]
        else:
            pieces += ["" if turn.role == "system" else _USER, text]
            if following == "assistant":
                pieces += [_ASSISTANT, THINK if current else END_THINK]
    return "".join(pieces)


def _v4_thinks(options: Mapping[str, Any]) -> bool:
    _check_options(options, {"thinking", "enable_thinking", "reasoning_effort"})
    if (effort := options.get("reasoning_effort")) not in (None, *_THINKS_AT_EFFORT):
        raise RequestError(f"reasoning_effort must be one of {', '.join(_THINKS_AT_EFFORT)} for this model")
    switches = [options[name] for name in ("thinking", "enable_thinking") if name in options]
    return (any(switches) if switches else effort is not None) and _THINKS_AT_EFFORT[effort or "low"]
