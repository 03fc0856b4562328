"""Takes a cache out of use when it is closed, or when a change of its pools was cut short."""

from collections.abc import Iterator
from contextlib import contextmanager

from hisparse.errors import RequestError, TransferError


class Guard:
    """Half a move leaves tables that name other requests' pages, and nothing later would show it."""

    def __init__(self) -> None:
        self.closed = False
        self.failure: str | None = None

    def check(self) -> None:
        if self.closed or self.failure:
            raise RequestError(self.failure or "the cache is closed")

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Only a TransferError is harmless here: a write-back comes before the move that needs it."""
        try:
            yield
        except TransferError:
            raise
        except BaseException as error:
            self.failure = (
                f"the cache is unusable, since {type(error).__name__} cut a change of its pages short; "
                "make a new one"
            )
            raise
