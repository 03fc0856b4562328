"""The compressor: pools each group of tokens into one row."""

from torch import Tensor

from hisparse.cache.step import Step
from hisparse.kernels.attention.compress import Pooling
from hisparse.kernels.attention.rope import Norm
from hisparse.kernels.backend import Kernels
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.weights import Weights


class Compressor:
    """`projections` has the rows of its matrices, by name. The layer multiplies by them for it."""

    def __init__(
        self, config: AttentionConfig, weights: Weights, name: str, ratio: int, elements: int, rope: Tensor
    ) -> None:
        width = 2 * elements if ratio == 4 else elements  # Ratio-4 rows overlap the previous group.
        self.projections = {f"{name}.wkv": width, f"{name}.wgate": width}
        norm = Norm(config.rms_norm_eps, weights.tensor(f"{name}.norm.weight", elements))
        self._pooling = Pooling(weights.tensor(f"{name}.ape", ratio, width), norm, rope)

    def __call__(self, projected: Tensor, step: Step, state: Tensor, kernels: Kernels) -> Tensor:
        """[tokens, elements]: a row for each token that closes a group, and anything for the others.

        Its own products are the first columns of `projected`.
        """
        return kernels.compress(projected[:, : state.shape[2]], state, step.tokens, self._pooling)
