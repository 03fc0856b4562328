"""Which tensors a checkpoint must hold. They are found by building the model without memory."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hisparse.checkpoint.shards import MAX_TENSORS
from hisparse.kernels.body.matrices import Matrices
from hisparse.layout.config import ModelConfig
from hisparse.models.deepseek_v4.model import Model
from hisparse.models.deepseek_v4.weights import Weights


class Wanted(NamedTuple):
    """One tensor, or the matrices of one projection in all the experts of a layer."""

    kind: Literal["tensor", "table", "dense", "matrices"]
    names: list[str]
    shape: tuple[int, ...]
    limit: int = 0  # Of a table's numbers.


class _Recorder(Weights):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(torch.float32, torch.device("meta"))
        self.wanted: list[Wanted] = []
        self._config, self._tensors = config, 0

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._record(Wanted("tensor", [name], shape))

    def matrices(self, names: list[str], rows: int, columns: int) -> Matrices:
        return Matrices(self._record(Wanted("matrices", names, (rows, columns)))[None])

    def dense(self, name: str, rows: int, columns: int) -> Tensor:
        return self._record(Wanted("dense", [name], (rows, columns)))

    def table(self, name: str, rows: int, columns: int, limit: int) -> Tensor:
        return self._record(Wanted("table", [name], (rows, columns), limit))

    def _record(self, wanted: Wanted) -> Tensor:
        self.wanted.append(wanted)
        self._tensors += len(wanted.names)
        if self._tensors > MAX_TENSORS:
            raise self._config.error(f"the model has more than the limit of {MAX_TENSORS:,} tensors")
        return torch.empty(wanted.shape, device=self.device)


def manifest(config: ModelConfig) -> list[Wanted]:
    recorder = _Recorder(config)
    Model(config, recorder, max_tokens=1, moe_backend="torch")
    return recorder.wanted
