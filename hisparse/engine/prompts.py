"""Turns prompts into checked token ids. It needs no weights, so bad prompts are found before loading."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from tokenizers.decoders import DecodeStream

from hisparse.checkpoint.tokenizer import TOKENIZER, load_tokenizer
from hisparse.engine.sequence import Sampling
from hisparse.errors import RequestError, first_line
from hisparse.layout.config import ModelConfig
from hisparse.layout.source import read_json_object, read_text
from hisparse.models.deepseek_v4.config import BodyConfig
from hisparse.units import MIB

Prompt = str | Sequence[int]
MAX_PROMPT_CHARACTERS = 1 << 24
MAX_PROMPTS_FILE_BYTES = 256 * MIB
_TokenId = Annotated[int, Meta(ge=0)]


class _Endings(Struct, frozen=True):
    eos_token_id: _TokenId | list[_TokenId] = []


class Vocabulary:
    def __init__(self, config: ModelConfig, folder: Path) -> None:
        self.size = BodyConfig.of(config).vocab_size
        self._tokenizer = load_tokenizer(folder)
        self.has_text = self._tokenizer is not None
        ends = config.parse(_Endings).eos_token_id
        if os.path.lexists(path := folder / "generation_config.json"):
            values = {key: value for key, value in read_json_object(path).items() if value is not None}
            ends = (
                ModelConfig(str(path), values).parse(_Endings).eos_token_id
                if "eos_token_id" in values
                else ends
            )
        self.end_ids = frozenset(ends if isinstance(ends, list) else [ends])

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._tokenize(prompt)
        elif hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, list | tuple | range):
            raise RequestError(f"a prompt must be text or a list of token ids, not {type(prompt).__name__}")
        if not prompt:
            raise RequestError("the prompt is empty")
        for place, token in enumerate(prompt):
            if type(token) is not int and (isinstance(token, bool) or not isinstance(token, Integral)):
                raise RequestError(f"item {place} of the prompt is {token!r:.40}, not a token id")
            if not 0 <= int(token) < self.size:
                raise RequestError(
                    f"token id {token!s:.20} at place {place} is outside the vocabulary of {self.size:,}"
                )
        return list(map(int, prompt))

    def decode(self, token_ids: list[int]) -> str | None:
        """None if the model has no tokenizer."""
        return self._tokenizer.decode(token_ids) if self._tokenizer else None

    def stream(self) -> Callable[[int], str]:
        """A function from each token of a reply to the text that it completes, which may be none."""
        tokenizer, state = self._tokenizer, DecodeStream(skip_special_tokens=True)
        return lambda token: (tokenizer and state.step(tokenizer, token)) or ""

    def _tokenize(self, text: str) -> list[int]:
        if self._tokenizer is None:
            raise RequestError(f"the model has no {TOKENIZER}, so a prompt must be token ids")
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise RequestError(f"the prompt is longer than the limit of {MAX_PROMPT_CHARACTERS:,} characters")
        try:
            text.encode()
            return self._tokenizer.encode_batch_fast([text])[
                0
            ].ids  # Unlike encode, it lets other threads run.
        except Exception as error:  # A lone surrogate, or whatever the tokenizer raises.
            raise RequestError(f"the prompt cannot be tokenized: {first_line(error)}") from error


def read_prompts(path: Path) -> Iterator[tuple[str, Prompt]]:
    """Each prompt of a JSON Lines file, with its place for error messages."""
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    lines = read_text(path, MAX_PROMPTS_FILE_BYTES).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, raw in enumerate(lines, 1):
        # Joining files leaves byte-order marks at the start of later lines.
        if line := raw.lstrip("\ufeff").strip():
            place = f"{path}, line {number}"
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise RequestError(f"{place}: not valid JSON: {getattr(error, 'msg', error)}") from error
            if not isinstance(record, dict) or "prompt" not in record:
                raise RequestError(f'{place}: expected an object with the key "prompt"')
            if options := sorted(record.keys() & set(Sampling.__struct_fields__)):
                raise RequestError(f"{place}: {options[0]} cannot be set for one line; give it as a flag")
            yield place, record["prompt"]
