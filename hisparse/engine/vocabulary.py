"""Turns prompts into checked token ids. It needs no weights, so bad prompts are found before loading."""

import os
from collections.abc import Sequence
from itertools import accumulate
from numbers import Integral
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, structs

from hisparse.checkpoint.tokenizer import TOKENIZER, failing_as, load_tokenizer
from hisparse.engine.detokenizer import Detokenizer
from hisparse.engine.sequence import MAX_ITEMS, Sampling
from hisparse.errors import ContextError, RequestError
from hisparse.layout.builder import build_layout
from hisparse.layout.config import ModelConfig
from hisparse.layout.source import read_json_object
from hisparse.models.deepseek_v4.config import BodyConfig

Prompt = str | Sequence[int]
MAX_PROMPT_CHARACTERS = 1 << 24
MAX_BAD_WORD = 64
_PIECE_CHARACTERS = 1 << 16
_SHORT_TOKENS = 1024
_TokenId = Annotated[int, Meta(ge=0)]


class _Endings(Struct, frozen=True):
    eos_token_id: _TokenId | list[_TokenId] = []


class Vocabulary:
    def __init__(self, config: ModelConfig, folder: Path) -> None:
        self.size = BodyConfig.of(config).vocab_size
        self._positions = build_layout(config).max_tokens
        self._tokenizer = load_tokenizer(folder)
        self.folder, self.has_text = folder, self._tokenizer is not None
        added = self._tokenizer.get_added_tokens_decoder() if self._tokenizer else {}
        self._special_ids = {number for number, token in added.items() if token.special}
        ends = config.parse(_Endings).eos_token_id
        if os.path.lexists(path := folder / "generation_config.json"):
            values = {key: value for key, value in read_json_object(path).items() if value is not None}
            ends = (
                ModelConfig(str(path), values).parse(_Endings).eos_token_id
                if "eos_token_id" in values
                else ends
            )
        self.end_ids = frozenset(ends if isinstance(ends, list) else [ends])

    def encode(self, prompt: Prompt, context: int | None = None, special_tokens: bool = True) -> list[int]:
        """A text far longer than `context`, by default the model's, is refused after a part of it."""
        if isinstance(prompt, str):
            self._check_length(prompt, context or self._positions)
            prompt = self._tokenize(prompt, special_tokens)
        elif hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, list | tuple | range):
            raise RequestError(f"a prompt must be text or a list of token ids, not {type(prompt).__name__}")
        if not prompt:
            raise RequestError("the prompt is empty")
        return self._checked(prompt, "the prompt")

    def resolve(self, sampling: Sampling) -> Sampling:
        """A copy whose token ids are checked, and whose bad words are lists of token ids."""
        stops, bias = (
            self._checked(sampling.stop_token_ids or (), "stop_token_ids"),
            sampling.logit_bias or {},
        )
        biased = self._checked(list(bias), "logit_bias")
        words = [ids for word in sampling.bad_words or () for ids in self._spellings(word)]
        if len(words) > (most := MAX_ITEMS["bad_words"]):
            raise RequestError(f"bad_words has more than the limit of {most} spellings; a text has two")
        if len({*stops, *self.end_ids, *(word[-1] for word in words)}) >= self.size and (stops or words):
            raise RequestError("bad_words and stop_token_ids leave no token to write")
        return structs.replace(
            sampling,
            stop_token_ids=stops,
            logit_bias=dict(zip(biased, map(float, bias.values()), strict=True)),
            bad_words=words,
        )

    def _spellings(self, word: Prompt) -> list[list[int]]:
        """A word has other tokens after a space than at the start of a text."""
        if not isinstance(word, str | list | tuple) or not 0 < len(word) <= MAX_BAD_WORD:
            raise RequestError(f"each of bad_words must have 1 to {MAX_BAD_WORD} characters or token ids")
        if not isinstance(word, str):
            return [self._checked(word, "a word of bad_words")]
        if self._tokenizer is None:
            raise RequestError(f"the model has no {TOKENIZER}, so bad_words cannot be found")
        texts = (word.lstrip(), f" {word.lstrip()}") if word.strip() else (word,)
        spellings = [self._tokenize(text, special_tokens=False, name="bad_words") for text in texts]
        return [self._checked(ids, "a word of bad_words") for ids in spellings if ids]

    def _checked(self, tokens: Sequence[int], name: str) -> list[int]:
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < self.size:
            return list(tokens)
        for place, token in enumerate(tokens):
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise RequestError(f"item {place} of {name} is {token!r:.40}, not a token id")
            if not 0 <= int(token) < self.size:
                where = f"at place {place}" if name == "the prompt" else f"in {name}"
                raise RequestError(
                    f"token id {token!s:.20} {where} is outside the vocabulary of {self.size:,}"
                )
        return list(map(int, tokens))

    def _check_length(self, text: str, context: int) -> None:
        """Refuses a text that is far too long, in pieces: tokenizing takes hundreds of bytes a token."""
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise ContextError(f"the prompt is longer than the limit of {MAX_PROMPT_CHARACTERS:,} characters")
        if self._tokenizer and len(text.encode(errors="replace")) > max(4 * context, _PIECE_CHARACTERS):
            pieces = (text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS))
            # A cut adds a few tokens at most, so a text that fits stays well below twice the context.
            if any(count > 2 * context for count in accumulate(map(len, map(self._tokenize, pieces)))):
                raise ContextError(
                    f"the prompt is more than twice as long as the context of {context:,} tokens"
                )

    def decode(self, token_ids: list[int], skip_special_tokens: bool = True) -> str | None:
        """None if the model has no tokenizer."""
        if self._tokenizer is None:
            return None
        if len(token_ids) < _SHORT_TOKENS:
            return self._tokenizer.decode(token_ids, skip_special_tokens)
        return self._tokenizer.decode_batch([token_ids], skip_special_tokens)[0]  # It lets other threads run.

    def stream(self, skip_special_tokens: bool = True) -> Detokenizer:
        def shown(token: int) -> bool:
            known = self._tokenizer and self._tokenizer.id_to_token(token) is not None
            return bool(known) and not (skip_special_tokens and token in self._special_ids)

        return Detokenizer(lambda tokens: self.decode(tokens, skip_special_tokens=False) or "", shown)

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token) if self._tokenizer else None

    def _tokenize(self, text: str, special_tokens: bool = True, name: str = "the prompt") -> list[int]:
        if self._tokenizer is None:
            raise RequestError(f"the model has no {TOKENIZER}, so a prompt must be token ids")
        with failing_as(RequestError, f"{name} cannot be tokenized"):
            text.encode()  # It may hold a lone surrogate.
            # Unlike encode, it lets other threads run.
            (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=special_tokens)
        return encoding.ids
