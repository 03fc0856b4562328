"""What kernels know of a batch."""

from typing import NamedTuple

from torch import Tensor


class Lengths(NamedTuple):
    """A step's int32 lengths on the device, which alone knows how many drafts the last one accepted."""

    first_token: Tensor  # [requests + 1]
    end: Tensor  # [requests]
    request_of_token: Tensor


class Segments(NamedTuple):
    """A batch by request, int32 [requests] each. Padding rows come last, and are empty."""

    line: Tensor  # The request's line in every per-request table.
    first_token: Tensor  # The tokens of the requests before it, for padding too.
    tokens: Tensor
    start: Tensor  # Position of its first token.

    def cut(self, requests: slice) -> "Segments":
        return self if requests == slice(None) else Segments(*(column[requests] for column in self))


class Tokens(NamedTuple):
    """A batch by token, int32 [tokens] each. A padding token has position -1 and line 0."""

    line: Tensor
    position: Tensor
    start: Tensor  # Position of its request's first token in this batch that may make a new row.

    def cut(self, tokens: slice) -> "Tokens":
        return Tokens(*(column[tokens] for column in self))
