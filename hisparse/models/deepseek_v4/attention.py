"""V4's attention layer, for compression ratios 0, 4 and 128."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hisparse.cache.layer import LayerCache, Selection
from hisparse.cache.step import Step
from hisparse.errors import ConfigError
from hisparse.kernels.attention import ListedRows, Window
from hisparse.kernels.rope import Norm
from hisparse.layout.layout import LayerLayout
from hisparse.models.deepseek_v4.compressor import Compressor
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.indexer import Indexer
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.models.deepseek_v4.weights import Weights


class Attention:
    """Holds weights only, so one layer can run against any number of caches."""

    def __init__(
        self, config: AttentionConfig, layer: LayerLayout, weights: Weights, rope: RopeTables
    ) -> None:
        name, hidden, elements = f"layers.{layer.index}.attn", config.hidden_size, config.head_dim
        width, groups = config.num_attention_heads * elements, config.o_groups
        self.index = layer.index
        self._config = config
        self._rope = rope.compress if layer.ratio else rope.main
        self._latent = weights.matrix(f"{name}.wq_a", config.q_lora_rank, hidden)
        self._latent_norm = weights.tensor(f"{name}.q_norm.weight", config.q_lora_rank)
        self._query = weights.matrix(f"{name}.wq_b", width, config.q_lora_rank)
        self._row = weights.matrix(f"{name}.wkv", elements, hidden)
        self._row_norm = Norm(config.rms_norm_eps, weights.tensor(f"{name}.kv_norm.weight", elements))
        self._sinks = weights.tensor(f"{name}.attn_sink", config.num_attention_heads)
        self._grouped_output = weights.matrix(f"{name}.wo_a", groups * config.o_lora_rank, width // groups)
        self._output = weights.matrix(f"{name}.wo_b", hidden, groups * config.o_lora_rank)
        self._compressor = self._indexer = None
        if layer.ratio:
            self._compressor = Compressor(
                config, weights, f"{name}.compressor", layer.ratio, elements, self._rope
            )
        if layer.selects:
            self._indexer = Indexer(config, weights, f"{name}.indexer", layer.ratio, self._rope)

    def __call__(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """From the step's normalised hidden states [tokens, hidden] to as many outputs."""
        config, kernels, positions = self._config, cache.kernels, step.positions
        cache.check(step, x, config.hidden_size)
        if cache.max_tokens > len(self._rope):
            raise ConfigError(
                f"the cache takes {cache.max_tokens:,} tokens, but the RoPE tables {len(self._rope):,}"
            )
        latent = rms_norm(kernels.linear(x, self._latent), self._latent_norm, config.rms_norm_eps)
        # The token that closes a group sees its row in the same step, so the write comes first.
        if self._compressor:
            cache.append(step, self._compressor(x, step, cache.compressor_state, kernels))
        selection = self._indexer(x, latent, step, cache) if self._indexer else None
        row = kernels.rope(kernels.linear(x, self._row)[:, None], positions, self._rope, self._row_norm)
        window = cache.append_window(step, row[:, 0])
        queries = kernels.linear(latent, self._query).unflatten(1, (-1, config.head_dim))
        queries = kernels.rope(queries, positions, self._rope, Norm(config.rms_norm_eps))
        if selection:
            heads = self._attend_to_selection(queries, window, selection, cache)
        else:
            heads = kernels.attention(
                queries, self._sinks, step.tokens, window, cache.history if self._compressor else None
            )
        # Values are the rotated rows, so the output is rotated back.
        heads = kernels.rope(heads, positions, self._rope, inverse=True)
        grouped = kernels.linear(heads.flatten(1), self._grouped_output, config.o_groups)
        return kernels.linear(grouped, self._output)

    def _attend_to_selection(
        self, queries: Tensor, window: Window, selection: Selection, cache: LayerCache
    ) -> Tensor:
        parts = [
            cache.kernels.attention(
                queries[tokens],
                self._sinks,
                selection.step.tokens.cut(tokens),
                window._replace(base=window.base[tokens]),
                ListedRows(store, slots),
            )
            for tokens, store, slots in cache.read(selection)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], weight, eps).to(x.dtype)
