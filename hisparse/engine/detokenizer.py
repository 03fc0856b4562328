"""Turns a reply into text as it grows, with a bounded amount of work for each token.

The tokenizers library's own stream decodes again all that has not yet given text, so a run of special
tokens or of invalid bytes costs its length squared.
"""

from collections.abc import Callable

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_TOKENS = 4  # The most that one character is spread over.
_HELD_TOKENS = 16


class Detokenizer:
    """`shown` says whether a token has any text."""

    def __init__(self, decode: Callable[[list[int]], str], shown: Callable[[int], bool]) -> None:
        self._decode, self._shown = decode, shown
        # A token's text may depend on the one before it, so the window starts with some that are done.
        self._window: list[int] = []
        self._done_tokens = self._done_characters = 0

    def add(self, token: int) -> str:
        """The text that the token completes, which may be none."""
        if not self._shown(token):
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        if not (unfinished := text.endswith(REPLACEMENT)):
            self._window = self._window[self._done_tokens :]
            self._done_tokens = len(self._window)
        elif len(self._window) - self._done_tokens < _HELD_TOKENS:
            return ""
        else:  # Only the last of these can still become a character.
            self._window, self._done_tokens = self._window[-_CHARACTER_TOKENS:], 0
        piece = text[self._done_characters : len(text) - unfinished]
        self._done_characters = len(self._decode(self._window)) - unfinished
        return piece

    def end(self) -> str:
        """What is left if the reply ends inside a character."""
        piece = self._decode(self._window)[self._done_characters :]
        self._window, self._done_tokens, self._done_characters = [], 0, 0
        return piece
