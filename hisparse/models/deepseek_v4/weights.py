"""Where layers get their weights, by the names of the published checkpoint."""

import zlib
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from hisparse.kernels.body.matrices import Matrices


class Weights(ABC):
    """A matrix's `name` is the tensor's without ".weight"."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Tensor:
        """A small parameter, such as a norm's weight, in float32."""

    @abstractmethod
    def matrices(self, names: list[str], rows: int, columns: int) -> Matrices:
        """Matrices as they are stored, quantised or not, stacked."""

    def matrix(self, name: str, rows: int, columns: int) -> Matrices:
        return self.matrices([name], rows, columns)

    def dense(self, name: str, rows: int, columns: int) -> Tensor:
        """A matrix that is published unquantised, in the model's type."""
        return self.matrix(name, rows, columns).dense(0, self.dtype)

    @abstractmethod
    def table(self, name: str, rows: int, columns: int, limit: int) -> Tensor:
        """int32 numbers below `limit`."""


class RandomWeights(Weights):
    """Weights drawn from a seed and their names, at scales that keep activations near 1."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int = 0) -> None:
        super().__init__(dtype, device)
        self._seed = seed

    def generator(self, name: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(zlib.crc32(name.encode(), self._seed))

    def tensor(self, name: str, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=self.generator(name), device=self.device)
        if name.endswith(("norm.weight", "_scale")):
            return 1 + 0.1 * noise
        if name.endswith((".weight", "_fn")) and name != "embed.weight":
            return noise * shape[-1] ** -0.5
        return 0.1 * noise if name.endswith(("bias", "_base")) else noise

    def matrices(self, names: list[str], rows: int, columns: int) -> Matrices:
        return Matrices(
            torch.stack([self.tensor(f"{name}.weight", rows, columns).to(self.dtype) for name in names])
        )

    def table(self, name: str, rows: int, columns: int, limit: int) -> Tensor:
        return (
            torch.rand((rows, limit), generator=self.generator(name), device=self.device)
            .topk(columns)
            .indices.int()
        )


def project_float32(x: Tensor, weight: Tensor) -> Tensor:
    """x times the transposed weight, with the float32 sums kept."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return F.linear(x.float(), weight.float())
