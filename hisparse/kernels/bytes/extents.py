"""Copies many short ranges of bytes in one launch. Either side may be pinned host memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ALIGNMENT = 16
_WORDS = 8192  # That a program has in flight.
_PROGRAMS = 16  # Enough to fill the host link, and few enough to leave the GPU to decode.


@triton.jit(do_not_specialize=["count"])
def _copy_extents_kernel(
    source: tl.tensor, target: tl.tensor, table: tl.tensor, count: int, WORDS: tl.constexpr
) -> None:
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        entry = table + index * 3
        # Whole vectors, so that the compiler knows them to be aligned.
        from_words = source.to(tl.pointer_type(tl.int32)) + tl.load(entry) // 16 * 4
        to_words = target.to(tl.pointer_type(tl.int32)) + tl.load(entry + 1) // 16 * 4
        words = tl.load(entry + 2) // 16 * 4
        for first in range(0, words, WORDS):
            word = first + tl.arange(0, WORDS)
            tl.store(to_words + word, tl.load(from_words + word, word < words), word < words)


def copy_extents_triton(source: Tensor, target: Tensor, table: Tensor) -> None:
    """`table` is int64 [n, 3]: a byte offset in each flat uint8 tensor, and a size; all multiples of 16."""
    grid = (min(len(table), _PROGRAMS),)
    _copy_extents_kernel[grid](source, target, table, len(table), WORDS=_WORDS, num_warps=16)


def copy_extents_torch(source: Tensor, target: Tensor, table: Tensor) -> None:
    """The same for any offsets and sizes. On a GPU these are copy-engine transfers, one for each range."""
    with torch.inference_mode():
        for read, write, size in table.tolist():
            target[write : write + size].copy_(source[read : read + size], non_blocking=True)
