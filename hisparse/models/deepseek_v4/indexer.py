"""The indexer: chooses the rows that a ratio-4 layer reads."""

from torch import Tensor

from hisparse.cache.layer import LayerCache, Selection
from hisparse.cache.step import Step
from hisparse.models.deepseek_v4.compressor import Compressor
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.weights import Weights, project_float32


class Indexer:
    def __init__(
        self, config: AttentionConfig, weights: Weights, name: str, ratio: int, rope: Tensor
    ) -> None:
        heads, elements = config.index_n_heads, config.index_head_dim
        self._compressor = Compressor(config, weights, f"{name}.compressor", ratio, elements, rope)
        self._query = weights.matrix(f"{name}.wq_b", heads * elements, config.q_lora_rank)
        self._head_weights = weights.dense(f"{name}.weights_proj", heads, config.hidden_size)
        self._rope = rope

    def prepare(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """Stores the step's keys, and returns the weights of the heads."""
        cache.append_keys(step, self._compressor(x, step, cache.key_compressor_state, cache.kernels))
        return project_float32(x, self._head_weights)

    def select(self, latent: Tensor, weights: Tensor, step: Step, cache: LayerCache) -> Selection:
        queries = cache.kernels.linear(latent, self._query).unflatten(1, (len(self._head_weights), -1))
        queries = cache.kernels.rope(queries, step.positions, self._rope)
        step.side_lane.join()
        # The model also scales scores by a positive constant, which cannot change their order.
        return cache.select_top_k(step, queries, weights, background=True)
