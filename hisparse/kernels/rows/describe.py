"""Describes another engine's step by request and by token, from lengths that only the device may know."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.batch import Lengths, Segments, Tokens
from hisparse.units import ceil_div

_BLOCK = 256


@triton.jit
def _span(
    firsts: tl.tensor, ends: tl.tensor, request: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Requests' first tokens, how many they have, and the position of the first."""
    first = tl.load(firsts + request, mask, 0)
    size = tl.load(firsts + request + 1, mask, 0) - first
    return first, size, tl.load(ends + request, mask, 0) - size


@triton.jit(
    do_not_specialize=["requests", "tokens", "most"],
    do_not_specialize_on_alignment=["firsts", "ends", "owners"],
)
def _describe_kernel(
    firsts: tl.tensor,
    ends: tl.tensor,
    owners: tl.tensor,
    members: tl.tensor,
    by_request: Segments,
    by_token: Tokens,
    requests: int,
    tokens: int,
    most: int,
    BLOCK: tl.constexpr,
) -> None:
    """Each lane serves the request of its number, and the token."""
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first, size, start = _span(firsts, ends, lane, lane < requests)
    tl.store(by_request.line + lane, tl.load(members + 2 * lane, lane < requests, 0), lane < most)
    tl.store(by_request.first_token + lane, tl.where(lane < requests, first, tokens), lane < most)
    tl.store(by_request.tokens + lane, size, lane < most)
    tl.store(by_request.start + lane, start, lane < most)

    real = lane < tokens
    request = tl.load(owners + lane, real, 0)
    first, _, start = _span(firsts, ends, request, real)
    tl.store(by_token.line + lane, tl.load(members + 2 * request, real), real)
    tl.store(by_token.position + lane, start + lane - first, real)
    tl.store(by_token.start + lane, tl.maximum(start, tl.load(members + 2 * request + 1, real)), real)


def describe_triton(
    lengths: Lengths, members: Tensor, tokens: int, by_request: Segments, by_token: Tokens
) -> None:
    """Fills all of `by_request`, padding included, and the first `tokens` of `by_token`.

    `members` is contiguous int32 [requests, 2]: each one's line, and the tokens whose rows it has already.
    """
    columns, most = (column.contiguous() for column in lengths), by_request.line.shape[0]
    _describe_kernel[(ceil_div(max(tokens, most), _BLOCK),)](
        *columns, members, by_request, by_token, members.shape[0], tokens, most, _BLOCK
    )


def describe_torch(
    lengths: Lengths, members: Tensor, tokens: int, by_request: Segments, by_token: Tokens
) -> None:
    (line, held), requests, owner = members.unbind(1), len(members), lengths.request_of_token[:tokens]
    first, size = lengths.first_token[:requests], lengths.first_token[: requests + 1].diff()
    start = lengths.end[:requests] - size
    for column, values, padding in zip(
        by_request, (line, first, size, start), (0, tokens, 0, 0), strict=True
    ):
        column[:requests], column[requests:] = values, padding
    by_token.line[:tokens] = line[owner]
    by_token.position[:tokens] = torch.arange(tokens, device=members.device) + (start - first)[owner]
    by_token.start[:tokens] = start.maximum(held)[owner]
