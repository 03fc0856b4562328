"""One expert-parallel rank of a V4 model, with random weights in the published encodings."""

import math
from collections import Counter

import torch
from torch import Tensor

from hisparse.kernels.body.matrices import MXFP4_BLOCK, Matrices
from hisparse.models.deepseek_v4.weights import RandomWeights
from hisparse.units import ceil_div

_FP8_BLOCK = 128
_E2M1_RMS = 2.9  # Of uniformly random codes.


class RankWeights(RandomWeights):
    """FP8 matrices and MXFP4 experts. It counts the `bytes` and `elements` of "experts" and of "the rest"."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self.bytes: Counter[str] = Counter()
        self.elements: Counter[str] = Counter()

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = super().tensor(name, *shape)
        self.bytes["the rest"] += tensor.nbytes
        # A trained bias evens out the experts' loads; a random one would idle some.
        return tensor.zero_() if name.endswith("gate.bias") else tensor

    def dense(self, name: str, rows: int, columns: int) -> Tensor:
        matrix = super().tensor(f"{name}.weight", rows, columns).to(self.dtype)
        if name != "embed":  # A step reads only a few of its rows.
            self._count("the rest", Matrices(matrix[None]))
        return matrix

    def matrices(self, names: list[str], rows: int, columns: int) -> Matrices:
        generator, count, device = self.generator(names[0]), len(names), self.device
        exponent = round(-math.log2(columns) / 2)
        if ".experts." in names[0]:
            codes = torch.empty((count, rows, columns // 2), dtype=torch.uint8, device=device)
            scales = codes.new_empty((count, rows, columns // MXFP4_BLOCK))
            middle = 127 + exponent - round(math.log2(_E2M1_RMS))
            scales.random_(middle - 1, middle + 2, generator=generator)
            return self._count("experts", Matrices.mxfp4(codes.random_(generator=generator), scales))
        values = 64 * torch.randn((count, rows, columns), generator=generator, device=device)
        blocks = (count, ceil_div(rows, _FP8_BLOCK), ceil_div(columns, _FP8_BLOCK))
        scales = torch.full(blocks, 2.0**exponent / 64, device=device)
        values = values.clamp_(-448, 448).to(torch.float8_e4m3fn)
        return self._count("the rest", Matrices(values, scales, (_FP8_BLOCK, _FP8_BLOCK)))

    def _count(self, part: str, matrices: Matrices) -> Matrices:
        self.bytes[part] += matrices.nbytes
        self.elements[part] += math.prod(matrices.shape)
        return matrices
