"""The compressor: pools each group of tokens into one row."""

import torch
from torch import Tensor

from hisparse.cache.step import Step
from hisparse.kernels.attention.compress import Pooling
from hisparse.kernels.attention.rope import Norm
from hisparse.kernels.backend import Kernels
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.weights import Weights, project_float32


class Compressor:
    def __init__(
        self, config: AttentionConfig, weights: Weights, name: str, ratio: int, elements: int, rope: Tensor
    ) -> None:
        width = 2 * elements if ratio == 4 else elements  # Ratio-4 rows overlap the previous group.
        parts = [weights.dense(f"{name}.{part}", width, config.hidden_size) for part in ("wkv", "wgate")]
        self._values_and_gates = torch.cat(parts)
        norm = Norm(config.rms_norm_eps, weights.tensor(f"{name}.norm.weight", elements))
        self._pooling = Pooling(weights.tensor(f"{name}.ape", ratio, width), norm, rope)

    def __call__(self, x: Tensor, step: Step, state: Tensor, kernels: Kernels) -> Tensor:
        """[tokens, elements]: a row for each token that closes a group, and anything for the others."""
        return kernels.compress(project_float32(x, self._values_and_gates), state, step.tokens, self._pooling)
