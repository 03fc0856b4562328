"""A loaded model's attention parameters, under the names that the core's layers ask for."""

import torch
from torch import Tensor, nn

from hisparse.errors import ConfigError
from hisparse.kernels.body.matmul import Matrices
from hisparse.models.deepseek_v4.names import published_name
from hisparse.models.deepseek_v4.weights import Weights

_DTYPES = (torch.bfloat16, torch.float32)


class LoadedWeights(Weights):
    """One attention module's. Its large matrices are shared with the model, not copied."""

    def __init__(self, attention: nn.Module, index: int, dtype: torch.dtype) -> None:
        if dtype not in _DTYPES:
            raise ConfigError(f"the model must be in bfloat16 or float32, not {dtype}")
        prefix = f"layers.{index}.self_attn"
        self._modules = {published_name(f"{n}.weight"): m for n, m in attention.named_modules(prefix=prefix)}
        self._tensors = {published_name(n): p.detach() for n, p in attention.named_parameters(prefix)}
        devices = {tensor.device for tensor in self._tensors.values()}
        if len(devices) > 1 or any(type(t) is not Tensor or t.is_meta for t in self._tensors.values()):
            raise ConfigError(f"the attention weights of layer {index} must lie whole on one device")
        super().__init__(dtype, devices.pop())

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._find(name, shape).float()

    def matrices(self, names: list[str], rows: int, columns: int) -> Matrices:
        (name,) = names
        values = self._find(f"{name}.weight", (rows, columns))
        if values.dtype in _DTYPES:
            return Matrices(values.to(self.dtype)[None])
        block = getattr(self._modules[f"{name}.weight"], "block_size", None)
        if values.dtype != torch.float8_e4m3fn or block is None:
            raise ConfigError(f"{name} is quantised to {values.dtype}; only block FP8 is supported")
        return Matrices(values[None], self._tensors[f"{name}.scale"].float()[None], (block[0], block[1]))

    def table(self, name: str, rows: int, columns: int, limit: int) -> Tensor:
        return self._find(name, (rows, columns)).int()

    def _find(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._tensors or self._tensors[name].shape != shape:
            raise ConfigError(
                f"the model has no {name} of shape {[*shape]}: merge any adapters, "
                "and use no quantisation but the published one"
            )
        return self._tensors[name]
