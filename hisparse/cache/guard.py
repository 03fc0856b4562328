"""Takes a cache out of use when it is closed, or when a change of its pools was cut short."""

from collections.abc import Callable
from typing import TypeVar

from hisparse.errors import RequestError, TransferError

T = TypeVar("T")


class Guard:
    """Half a move leaves tables that name other requests' pages, and nothing later would show it."""

    def __init__(self) -> None:
        self.closed = False
        self.failure: str | None = None

    def check(self) -> None:
        if self.closed or self.failure:
            raise RequestError(self.failure or "the cache is closed")

    def change(self, work: Callable[[], T]) -> T:
        """Only a TransferError is harmless here: a write-back comes before the move that needs it.

        This is no context manager, since Ctrl-C can also come on the way into or out of one.
        """
        try:
            return work()
        except TransferError:
            raise
        except BaseException as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or (
            f"the cache is unusable, since {type(error).__name__} cut a change of its pages short; "
            "make a new one"
        )
