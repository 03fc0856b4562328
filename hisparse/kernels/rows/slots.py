"""Token slots to compressed slots.

A token slot is block x tokens per block + offset. With `ratio` tokens to a row, the token that closes
a group has the compressed slot block x rows per block + offset div ratio; any other has -1. The ratio
divides the tokens per block, so that is simply token slot div ratio.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 256


@triton.jit(do_not_specialize=["tokens"])
def _compress_slots_kernel(
    token_slots: tl.tensor, ratios: tl.tensor, out: tl.tensor, tokens: int, BLOCK: tl.constexpr
) -> None:
    line = tl.program_id(1)
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(token_slots + line * tokens + token, token < tokens, -1)
    ratio = tl.load(ratios + line)
    closes = (slot >= 0) & (slot % ratio == ratio - 1)
    tl.store(out + line * tokens + token, tl.where(closes, slot // ratio, -1), token < tokens)


def compress_slots_triton(token_slots: Tensor, ratios: Tensor, out: Tensor) -> None:
    """Fills int32 `out` from `token_slots`, both contiguous [lines, tokens]; each line has its ratio."""
    lines, tokens = token_slots.shape
    _compress_slots_kernel[triton.cdiv(tokens, _BLOCK), lines](token_slots, ratios, out, tokens, _BLOCK)


def compress_slots_torch(token_slots: Tensor, ratios: Tensor, out: Tensor) -> None:
    ratio = ratios[:, None]
    closes = (token_slots >= 0) & (token_slots % ratio == ratio - 1)
    out.copy_(torch.where(closes, token_slots // ratio, -1))
