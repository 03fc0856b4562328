"""Where layers get their weights, by the names of the published checkpoint."""

import zlib
from collections.abc import Mapping
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from hisparse.errors import LayoutError


class Linear(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...


class Weights(Protocol):
    def tensor(self, name: str, *shape: int) -> Tensor:
        """A small parameter, such as a norm's weight, in float32."""

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        """`name`.weight, dense, in the model's type."""

    def linear(self, name: str, rows: int, columns: int, groups: int = 1) -> Linear:
        """The product with `name`.weight. With groups, each slice of rows has its own inputs."""


class DenseLinear:
    def __init__(self, weight: Tensor, groups: int = 1) -> None:
        self._weight, self._groups = weight, groups

    def __call__(self, x: Tensor) -> Tensor:
        if self._groups == 1:
            return F.linear(x, self._weight)
        by_group = x.unflatten(1, (self._groups, -1)).transpose(0, 1)
        return (by_group @ self._weight.unflatten(0, (self._groups, -1)).mT).transpose(0, 1).flatten(1)


def project_float32(x: Tensor, weight: Tensor) -> Tensor:
    """x times the transposed weight, with the float32 sums kept."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return F.linear(x.float(), weight.float())


class DenseWeights:
    """Unquantised weights from a mapping of names to tensors."""

    def __init__(self, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device) -> None:
        self._tensors, self._dtype, self._device = tensors, dtype, device

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._get(name, shape).to(self._device, torch.float32).contiguous()

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        return self._get(f"{name}.weight", (rows, columns)).to(self._device, self._dtype)

    def linear(self, name: str, rows: int, columns: int, groups: int = 1) -> Linear:
        return DenseLinear(self.matrix(name, rows, columns), groups)

    def _get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._tensors:
            raise LayoutError(f"the weights have no tensor {name}")
        if self._tensors[name].shape != shape:
            raise LayoutError(f"{name} must be {[*shape]}, not {[*self._tensors[name].shape]}")
        return self._tensors[name]


class RandomWeights(DenseWeights):
    """Weights drawn from a seed and their names, at scales that keep activations near 1."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int = 0) -> None:
        super().__init__({}, dtype, device)
        self._seed = seed

    def _get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode(), self._seed))
        noise = torch.randn(shape, generator=generator, device=self._device)
        if name.endswith("norm.weight"):
            return 1 + 0.1 * noise
        return noise * shape[-1] ** -0.5 if name.endswith(".weight") else noise
