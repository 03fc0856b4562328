"""The chat route. tests/in_vllm/test_request_fields.py holds V4's format against vLLM's."""

import json
import shutil
from contextlib import contextmanager

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from hisparse import Engine, EngineSettings, HisparseError
from hisparse.checkpoint.chat import Turn, load_chat_format
from tests.engines import without_layers
from tests.servers import CHAT, serving, token_ids
from tests.support import TINY_MODEL, write_model

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Grüße {{ 1 }} <b>"},
    {"role": "assistant", "content": " Hi "},
    {"role": "user", "content": "世界?"},
]
TURNS = [Turn(message["role"], [message["content"]]) for message in MESSAGES]
TEMPLATE = """{{ bos_token }}{% for m in messages %}
  {% if m.role == 'system' and not brief %}{% continue %}{% endif %}
  {% if m.role == 'developer' %}{{ raise_exception('no developers') }}{% endif %}
  {%- generation %}{{ m | tojson }}{{ m.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is none and add_generation_prompt %}>{% endif %}
"""
TOKENS = {"bos_token": {"__type": "AddedToken", "content": "<begin>"}, "eos_token": "<end>"}
BEGIN, END, USER, ASSISTANT = (
    f"<\uff5c{name}\uff5c>" for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
)


@contextmanager
def served(folder):
    with (
        Engine(folder, EngineSettings(max_context=256, device="cpu")) as engine,
        serving(without_layers(engine)) as s,
    ):
        yield s


def test_the_openai_client_chats_with_a_random_checkpoint_whole_and_streamed(local, folder):
    prompt = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        MESSAGES, add_generation_prompt=True
    )["input_ids"]
    expected = [c["text"] for c in local.complete(prompt, n=2, temperature=1, seed=3)["choices"]]
    options = {"model": "toy", "messages": MESSAGES, "n": 2, "temperature": 1, "seed": 3}
    create = local.client().chat.completions.create
    reply = create(**options, max_completion_tokens=8)
    assert [(c.message.role, c.message.content) for c in reply.choices] == [
        ("assistant", t) for t in expected
    ]
    assert (reply.object, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        "chat.completion",
        len(prompt),
        16,
    )
    *chunks, last = create(**options, max_tokens=8, stream=True, stream_options={"include_usage": True})
    for index, text in enumerate(expected):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.delta.content for choice in own) == text
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + ["length"]
    assert (last.object, last.usage.total_tokens) == ("chat.completion.chunk", reply.usage.total_tokens)


def test_a_reply_of_no_given_length_may_fill_the_context(folder):
    with served(folder) as server:
        usage = server.client().chat.completions.create(model="toy", messages=MESSAGES).usage
    assert usage.total_tokens == 256 and usage.completion_tokens > 16


@pytest.mark.parametrize("place", ["file", "as Windows saves it", "config", "list in the config"])
def test_a_template_gives_transformers_prompt(folder, tmp_path, place):
    shutil.copy(folder / "tokenizer.json", tmp_path)
    named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": TEMPLATE}]
    inside = {"config": TEMPLATE, "list in the config": named}.get(place)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(TOKENS | {"chat_template": inside}))
    if not inside:
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    if place == "as Windows saves it":
        for path in (tmp_path / "chat_template.jinja", tmp_path / "tokenizer_config.json"):
            path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    ours = load_chat_format(tmp_path, lambda _: None)
    for opens, options in ((True, {}), (False, {"brief": True})):
        expected = theirs.apply_chat_template(
            MESSAGES, tokenize=False, add_generation_prompt=opens, **options
        )
        assert ours(TURNS, opens, options) == expected
    with pytest.raises(HisparseError, match="no developers"):
        ours([Turn("developer", ["a"])], True, {})


def test_a_template_cannot_reach_python(folder, tmp_path):
    shutil.copy(folder / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(HisparseError, match="unsafe"):
        load_chat_format(tmp_path, lambda _: None)(TURNS, True, {})


def test_a_checkpoint_with_v4s_tokens_and_no_template_chats_and_thinks(tmp_path):
    model = write_model(tmp_path, **TINY_MODEL, vocab_size=264)
    (model / "chat_template.jinja").unlink()
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens([BEGIN, END, USER, ASSISTANT, "<think>", "</think>"])
    tokenizer.save(str(model / "tokenizer.json"))
    a, done = tokenizer.encode("a</think>").ids
    # The bias would write only `a`, but the third in a row is banned, and so is a second end of the thought.
    fields = {
        "logit_bias": {a: 60, done: 40},
        "bad_words": ["aaa"],
        "max_tokens": 4,
        "return_prompt_text": True,
    }
    with served(model) as server:
        plain = server.chat("Hi", **fields)
        thought = server.chat("Hi", **fields, chat_template_kwargs={"thinking": True})
        hidden = server.chat("Hi", **fields, reasoning_effort="low", include_reasoning=False)
        status, refusal = server.request(CHAT, {"messages": MESSAGES, "reasoning_effort": "max"})
    assert (
        plain["prompt_text"] == f"{BEGIN}{USER}Hi{ASSISTANT}</think>" and len(plain["prompt_token_ids"]) == 6
    )
    assert thought["prompt_text"] == f"{BEGIN}{USER}Hi{ASSISTANT}<think>" and token_ids(thought) == [
        a,
        a,
        done,
        a,
    ]
    assert thought["choices"][0]["message"] == {"role": "assistant", "reasoning": "aa", "content": "a"}
    assert hidden["choices"][0]["message"] == {"role": "assistant", "content": "a"}
    assert status == 400 and "reasoning_effort" in refusal["error"]["message"]


@pytest.mark.parametrize(("template", "cause"), [(None, "no chat template"), ("{% if %}", "is not valid")])
def test_a_checkpoint_that_cannot_chat_says_so_and_still_completes(folder, tmp_path, template, cause):
    model = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    if template:
        (model / "chat_template.jinja").write_text(template)
    with served(model) as server:
        status, reply = server.request(CHAT, {"messages": MESSAGES})
        assert status == 400 and cause in reply["error"]["message"] and token_ids(server.complete("a"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "$.messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content[0].type"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls"),
        ({"messages": [{"role": "user", "content": "a" * 1010}]}, "exceed the context"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"reasoning_effort": "high"}, "reasoning_effort is not supported"),
        ({"chat_template_kwargs": {"messages": [1]}}, "chat_template_kwargs.messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_gets_a_400_that_names_the_cause(local, fields, cause):
    status, reply = local.request(CHAT, {"messages": MESSAGES} | fields)
    assert status == 400 and cause in reply["error"]["message"]
