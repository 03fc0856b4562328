"""Weights that stay quantised in memory, and how they are widened: in torch and inside kernels."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.codec import INTERPRETED, e2m1_to_float, e4m3_to_float, ue8m0_to_float

MXFP4_BLOCK = 32
MXFP4_SPAN = 4 * MXFP4_BLOCK  # The columns that share words.
MXFP4_LARGEST_SCALE = 127 + 64  # As a ue8m0 byte.
MXFP4_SHRINK = 2.0**63  # Kernels widen MXFP4 to this much less than its value.
NVFP4_BLOCK = 16
Encoding = Literal["dense", "fp8", "mxfp4", "nvfp4"]
_NVFP4_BLOCK = tl.constexpr(NVFP4_BLOCK)


class Matrices(NamedTuple):
    """One or more [rows, columns] weights of the same encoding, stacked and contiguous.

    dense: floating-point `values`, and no scales.
    fp8: e4m3 `values`, with a float32 scale for each `block`. The last blocks may be short.
    mxfp4: made by `Matrices.mxfp4`. `values` is int16 [count, spans, rows, 32] and `scales` int32
        [count, spans, rows]. Nibble b of a word, and byte b of a scale, belong to the span's block b.
    nvfp4: as ModelOpt stores it. `values` is uint8 with two e2m1 a byte, the even column low. It has an
        e4m3 scale for each `NVFP4_BLOCK` columns, and one of the float32 `factors` for each matrix.
    """

    values: Tensor
    scales: Tensor | None = None
    block: tuple[int, int] = (1, 1)  # Its columns are a power of two.
    mxfp4_columns: int = 0
    factors: Tensor | None = None

    @classmethod
    def nvfp4(cls, values: Tensor, scales: Tensor, factors: Tensor) -> "Matrices":
        return cls(values, scales, (1, NVFP4_BLOCK), factors=factors)

    @classmethod
    def mxfp4(cls, values: Iterable[Tensor], scales: Tensor) -> "Matrices":
        """From the published uint8 tensors: two e2m1 a byte, the even column low, and a ue8m0 a block.

        The matrices go to the device of `scales` one at a time, which bounds the temporaries.
        """
        count, rows, blocks = scales.shape
        spare = -blocks % 4
        packed = scales.new_empty((count, (blocks + spare) // 4, rows, 16, 4))
        for target, matrix in zip(packed, values, strict=True):
            padded = F.pad(matrix.to(scales.device), (0, 16 * spare))
            b0, b1, b2, b3 = padded.unflatten(1, (-1, 4, 16)).permute(2, 1, 0, 3)
            parts = [b0 & 15 | b1 << 4, b2 & 15 | b3 << 4, b0 >> 4 | b1 & 240, b2 >> 4 | b3 & 240]
            target.copy_(torch.stack(parts, -1))
        by_span = F.pad(scales, (0, spare)).contiguous().view(torch.int32).mT.contiguous()
        return cls(packed.flatten(3).view(torch.int16), by_span, (1, MXFP4_BLOCK), blocks * MXFP4_BLOCK)

    @property
    def encoding(self) -> Encoding:
        if self.factors is not None:
            return "nvfp4"
        return "dense" if self.scales is None else "mxfp4" if self.mxfp4_columns else "fp8"

    @property
    def shape(self) -> tuple[int, int, int]:
        """Matrices, rows and columns."""
        columns = self.mxfp4_columns or self.values.shape[-1] * (1 if self.factors is None else 2)
        return len(self.values), self.values.shape[-2], columns

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.values, self.scales, self.factors) if part is not None)

    def dense(self, index: int, dtype: torch.dtype) -> Tensor:
        values, (_, rows, columns) = self.values[index], self.shape
        if self.scales is None:
            return values.to(dtype)
        scales = self.scales[index]
        if self.encoding == "mxfp4":
            words = values.transpose(0, 1)
            nibbles = torch.stack([words >> 4 * block for block in range(4)], 2).flatten(1).to(torch.uint8)
            widened = e2m1_to_float(nibbles[:, :columns])
            scales = ue8m0_to_float(scales.T.flatten().contiguous().view(torch.uint8).view(rows, -1))
        elif self.factors is not None:
            widened = e2m1_to_float(torch.stack([values, values >> 4], 2).flatten(1))
            scales = e4m3_to_float(scales) * self.factors[index]
        else:
            widened = e4m3_to_float(values)
        scales = scales.repeat_interleave(self.block[0], 0)[:rows].repeat_interleave(self.block[1], 1)
        return (widened * scales[:, :columns]).to(dtype)


@triton.jit
def widen_nvfp4(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """uint8 `pairs` [rows, columns / 2] by their e4m3 `scales`, as float32 that bfloat16 holds exactly."""
    pairs = pairs.to(tl.int32)
    nibbles = tl.interleave(pairs, pairs >> 4)
    codes = ((nibbles & 7) << 2 | (nibbles & 8) << 4).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    blocks = tl.reshape(codes.to(tl.float32), (scales.shape[0], scales.shape[1], _NVFP4_BLOCK))
    return tl.reshape(blocks * (scales.to(tl.float32) * 64)[:, :, None], nibbles.shape)


@triton.jit
def widen_mxfp4(words: tl.tensor, scales: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """One block of a span's `words` [rows, 32] and `scales` [rows, 1], as bfloat16 over `MXFP4_SHRINK`.

    With its bits moved into place, an e2m1 number is a bfloat16 number 2^126 times smaller. One
    multiplication makes the two copies of a nibble from which the mask takes its magnitude and its sign.
    """
    shift: tl.constexpr = BLOCK // 2 * 8
    nibble: tl.constexpr = 0xF0 if BLOCK % 2 else 0xF
    copies: tl.constexpr = 0x104 if BLOCK % 2 else 0x1040
    if INTERPRETED:
        bits = (words.to(tl.int32) >> shift & nibble) * copies & 0x81C0
        values = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:  # The same for two words in one register, which the compiler does not find: half the instructions.
        values = tl.inline_asm_elementwise(
            f"shr.u32 $0, $1, {shift}; and.b32 $0, $0, {nibble * 0x10001};"
            f"mul.lo.u32 $0, $0, {copies}; and.b32 $0, $0, 0x81C081C0;",
            "=r,r",
            [words],
            tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    scale = ((scales >> 8 * BLOCK & 0xFF) + 63 << 7).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(tl.float32) * scale if INTERPRETED else values * scale
