"""One choice of a reply: turns its tokens into text, and ends it at a stop string."""

from collections.abc import Callable
from typing import Any

from hisparse.server.worker import Update


class Choice:
    def __init__(
        self, index: int, decode: Callable[[int], str], stops: list[str], echoed: str, with_ids: bool
    ) -> None:
        self.index = index
        self.token_ids: list[int] = []
        self.fetched_rows = 0
        self.finish_reason: str | None = None
        self._decode, self._stops, self._with_ids = decode, stops, with_ids
        self._decoded = 0  # Characters so far.
        self._held = ""  # Text that may turn out to begin a stop string.
        self._ready, self._taken = [echoed], 0

    def extend(self, update: Update) -> None:
        self.fetched_rows = update.fetched_rows
        for token in update.token_ids:
            if not self.finish_reason:
                self.token_ids.append(token)
                self._add(self._decode(token))
        if update.finish_reason and not self.finish_reason:
            # The reply may end inside a character.
            self._add((update.result.text or "")[self._decoded :])
            self.finish_reason = self.finish_reason or update.finish_reason
            self._ready.append(self._held)

    def take(self) -> dict[str, Any]:
        """All that is new since the last call, in OpenAI's shape."""
        text, self._ready = "".join(self._ready), []
        choice = {"index": self.index, "text": text, "logprobs": None, "finish_reason": self.finish_reason}
        if self._with_ids:
            choice["token_ids"] = self.token_ids[self._taken :]
        self._taken = len(self.token_ids)
        return choice

    def _add(self, piece: str) -> None:
        self._decoded += len(piece)
        text = self._held + piece
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            end, self._held, self.finish_reason = min(found), "", "stop"
        else:
            begins = (
                at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)
            )
            end = next(begins, len(text))
            self._held = text[end:]
        self._ready.append(text[:end])
