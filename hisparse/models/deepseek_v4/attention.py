"""V4's attention layer, for compression ratios 0, 4 and 128."""

import torch
from torch import Tensor

from hisparse.cache.layer import LayerCache, Selection
from hisparse.cache.step import Step
from hisparse.errors import ConfigError, RequestError
from hisparse.kernels.attention.rope import Norm
from hisparse.kernels.attention.sparse import Window
from hisparse.kernels.rows.paging import ListedRows
from hisparse.layout.layout import LayerLayout
from hisparse.models.deepseek_v4.compressor import Compressor
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.indexer import Indexer
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.models.deepseek_v4.weights import Weights, project_float32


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
        self._latent_norm = Norm(
            config.rms_norm_eps, weights.tensor(f"{name}.q_norm.weight", config.q_lora_rank)
        )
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
        if self._compressor:  # One product serves both.
            rows = self._compressor.projections | (self._indexer.projections if self._indexer else {})
            self._projection = torch.cat([weights.dense(part, count, hidden) for part, count in rows.items()])

    def __call__(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """From the step's normalised hidden states [tokens, hidden] to as many outputs."""
        config, kernels, positions = self._config, cache.kernels, step.positions
        cache.check(step, x, config.hidden_size)
        if cache.max_tokens > len(self._rope):
            raise ConfigError(
                f"the cache takes {cache.max_tokens:,} tokens, but the RoPE tables {len(self._rope):,}"
            )
        with step.side_lane.fork(x):
            if self._indexer:
                projected = project_float32(x, self._projection)
                head_weights = self._indexer.prepare(projected, step, cache)
            elif self._compressor:
                self._append(project_float32(x, self._projection), step, cache)
        with step.other_lane.fork(x):
            row = kernels.rope(kernels.linear(x, self._row)[:, None], positions, self._rope, self._row_norm)
            window = cache.append_window(step, row[:, 0])
        latent = kernels.rms_norm(kernels.linear(x, self._latent), self._latent_norm)
        selection = None
        if self._indexer:
            probes = self._indexer.queries(latent, step, kernels)
            step.side_lane.join()
            with step.side_lane.fork(projected):  # Beside the scan.
                self._append(projected, step, cache)
            selection = cache.select_top_k(step, probes, head_weights, background=True)
        elif cache.layout.group is not None:
            selection = _latest_selection(step, cache, cache.layout.group)
        # This projection hides the end of the fetch.
        queries = kernels.linear(latent, self._query).unflatten(1, (-1, config.head_dim))
        queries = kernels.rope(queries, positions, self._rope, Norm(config.rms_norm_eps))
        step.side_lane.join()
        step.other_lane.join()
        if selection:
            heads = self._attend_to_selection(queries, window, selection, cache)
        else:
            heads = kernels.attention(
                queries, self._sinks, step.tokens, window, cache.history if self._compressor else None
            )
        # Values are the rotated rows, so the output is rotated back.
        kernels.unrotate(heads, positions, self._rope)
        grouped = kernels.linear(heads.flatten(1), self._grouped_output, config.o_groups)
        return kernels.linear(grouped, self._output)

    def _append(self, projected: Tensor, step: Step, cache: LayerCache) -> None:
        """The token that closes a group reads its row in the same step."""
        assert self._compressor
        cache.append(step, self._compressor(projected, step, cache.compressor_state, cache.kernels))

    def _attend_to_selection(
        self, queries: Tensor, window: Window, selection: Selection, cache: LayerCache
    ) -> Tensor:
        out = torch.empty_like(queries)
        for tokens, store, slots in cache.read(selection):
            own = selection.step.tokens.cut(tokens), window._replace(base=window.base[tokens])
            cache.kernels.attention(queries[tokens], self._sinks, *own, ListedRows(store, slots), out[tokens])
        return out


def _latest_selection(step: Step, cache: LayerCache, group: int) -> Selection:
    """What the group's indexer chose in this step. Where nothing is offloaded, top-k gave slots."""
    if group not in step.selections:
        raise RequestError(f"layer {cache.layout.index} must run after layer {group}, which selects for it")
    return Selection(
        step, group, step.selections[group], step.is_decode or not cache._pools.geometry.offloads
    )
