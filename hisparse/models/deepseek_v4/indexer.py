"""The indexer: the keys, queries and weights by which a ratio-4 layer chooses its rows."""

from torch import Tensor

from hisparse.cache.layer import LayerCache
from hisparse.cache.step import Step
from hisparse.kernels.backend import Kernels
from hisparse.models.deepseek_v4.compressor import Compressor
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.weights import Weights


class Indexer:
    """It has `projections` as a compressor does, whose products are the last columns of the layer's."""

    def __init__(
        self, config: AttentionConfig, weights: Weights, name: str, ratio: int, rope: Tensor
    ) -> None:
        self._heads, elements = config.index_n_heads, config.index_head_dim
        self._compressor = Compressor(config, weights, f"{name}.compressor", ratio, elements, rope)
        self._query = weights.matrix(f"{name}.wq_b", self._heads * elements, config.q_lora_rank)
        self.projections = self._compressor.projections | {f"{name}.weights_proj": self._heads}
        self._rope = rope

    def prepare(self, projected: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """Stores the step's keys, and returns the weights of the heads."""
        own = projected[:, -sum(self.projections.values()) :]
        cache.append_keys(step, self._compressor(own, step, cache.key_compressor_state, cache.kernels))
        return own[:, -self._heads :]

    def queries(self, latent: Tensor, step: Step, kernels: Kernels) -> Tensor:
        """The model also scales scores by a positive constant, which cannot change their order."""
        queries = kernels.linear(latent, self._query).unflatten(1, (self._heads, -1))
        return kernels.rope(queries, step.positions, self._rope)
