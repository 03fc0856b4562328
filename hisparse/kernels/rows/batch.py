"""What kernels know of a batch."""

from typing import NamedTuple

from torch import Tensor


class Segments(NamedTuple):
    """A batch by request, int32 [requests] each. Padding rows come last, and are empty."""

    line: Tensor  # The request's line in every per-request table.
    first_token: Tensor  # The tokens of the requests before it, for padding too.
    tokens: Tensor
    start: Tensor  # Position of its first token.

    def cut(self, requests: slice) -> "Segments":
        return Segments(*(column[requests] for column in self))


class Tokens(NamedTuple):
    """A batch by token, int32 [tokens] each. A padding token has position -1 and line 0."""

    line: Tensor
    position: Tensor
    start: Tensor  # Position of the first token of its request in this batch.

    def cut(self, tokens: slice) -> "Tokens":
        return Tokens(*(column[tokens] for column in self))
