"""Lays tensors out in one allocation."""

import math

import torch
from torch import Tensor

from hisparse.units import round_up

ALIGNMENT = 256


class Carver:
    """Cuts aligned tensors from the front of one allocation."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._offset = 0
        self.tensors = 0
        self.payload_bytes = 0

    @classmethod
    def counting(cls) -> "Carver":
        """One that only counts."""
        return cls(torch.empty(1 << 60, dtype=torch.uint8, device="meta"))

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        tensor = self._memory[self._offset : self._offset + size].view(dtype).view(shape)
        self._offset += round_up(size, ALIGNMENT)
        self.tensors += 1
        self.payload_bytes += size
        return tensor
