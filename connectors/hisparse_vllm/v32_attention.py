"""Mixins for the attention of V3.2 and GLM. vLLM's own kernels run, but on the rows of `GuestRows`."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, in_piecewise_cudagraph
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonImpl
from vllm.v1.attention.backends.mla import sparse_utils

from hisparse.errors import ConfigError
from hisparse.kernels.rows.store import RowStore
from hisparse.offload.guest.orders import Member
from hisparse.offload.guest.passes import Pass, Passes
from hisparse.offload.guest.rows import Lengths
from hisparse_vllm.groups import bind_others_in_parts, whole_blocks
from hisparse_vllm.layer import OffloadedLayer, Shared, mix_in
from hisparse_vllm.names import V32


class _Buffers:
    """What the layers of a rank have in common."""

    def __init__(self, shared: Shared) -> None:
        tokens, device = shared.rows.outbox.rows, shared.rows.device
        self.passes = Passes(shared.rows)
        self.token_numbers = torch.arange(tokens, device=device)
        self.outbox_slots = torch.full_like(self.token_numbers, -1)
        self.first_request = torch.zeros(tokens, dtype=torch.int32, device=device)
        self.converted: dict[tuple[int, bool], Any] = {}  # What the latest selection's last pass read.


class _Layer(OffloadedLayer):
    """It writes its new rows to the outbox."""

    common: _Buffers
    layer_name: str
    kv_cache: Tensor
    act_dtype: torch.dtype
    kv_cache_dtype: str
    kv_sharing_target_layer_name: str
    q_b_proj: torch.nn.Module
    _vllm_config: Any

    def step_of(self, metadata: dict[str, Any], members: Sequence[Member]) -> tuple[int, Lengths]:
        """vLLM's decodes have up to 256 tokens, which is too many for a hot buffer."""
        batch, queries = metadata[self.layer_name], self.shared.rows.geometry.settings.max_queries
        candidates = members[: batch.num_decodes] if _gathers_histories(batch) else members
        decodes = len([*takewhile(lambda member: member.tokens <= queries, candidates)])
        return decodes, Lengths(batch.query_start_loc, batch.seq_lens, batch.req_id_per_token)

    def bind_kv_cache(self, keys: Tensor) -> None:
        self.kv_cache = keys
        if not self.index:
            self.shared.rows.bind_pool(whole_blocks(keys))
            bind_others_in_parts(self._vllm_config, self.shared.rows.geometry.layout, keys)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        context, common, keys = get_forward_context(), self.common, self.kv_cache
        if context.attn_metadata is None:
            return super().forward(positions=positions, hidden_states=hidden_states)  # type: ignore[misc]
        if (of_keys := context.slot_mapping.get(self.kv_sharing_target_layer_name)) is not None:
            context.slot_mapping[self.layer_name] = own = common.outbox_slots[: len(of_keys)]
            if not self.index:  # Padding has no slot.
                torch.where(of_keys < 0, of_keys, common.token_numbers[: len(own)], out=own)
        self.kv_cache = self.as_cache(self.shared.rows.outbox)
        # The rows are there before the queries are projected.
        hook = self.q_b_proj.register_forward_pre_hook(
            lambda *_: common.passes.write(self.index, len(positions))
        )
        try:
            output = super().forward(positions=positions, hidden_states=hidden_states)  # type: ignore[misc]
        finally:
            self.kv_cache = keys
            hook.remove()
        common.passes.fetch_ahead(self.index)
        return output

    def _sparse_indexer_and_attn(self, *arguments: Any) -> None:
        self.common.passes.join()
        super()._sparse_indexer_and_attn(*arguments)  # type: ignore[misc]

    def as_cache(self, store: RowStore) -> Tensor:
        cache = store.flashmla_view().squeeze(2)
        return cache if store.format.fp8_elements else cache.view(self.act_dtype)


class _Reads(SparseMLACommonImpl):
    """For the layer's `impl`, whose methods get a store and a table in place of vLLM's cache."""

    layer: _Layer
    topk_indices_buffer: Tensor

    def record_logical_topk_ready(self) -> None:
        layer, metadata = self.layer, get_forward_context().attn_metadata
        if metadata is None or layer.indexer is None:
            return
        batch, queries = metadata[layer.layer_name], layer.shared.rows.geometry.settings.max_queries
        selected = self.topk_indices_buffer[: batch.num_actual_tokens]
        if batch.prefill and batch.prefill.route is sparse_utils.SparseMLAPrefillRoute.DENSE_MHA:
            selected[batch.num_decode_tokens :] = torch.arange(selected.shape[1], device=selected.device)
        decodes = not batch.num_prefills and len(selected) <= batch.num_reqs * queries
        # A piecewise graph is cut around this call, so no stream may be forked for its sake.
        layer.common.passes.select(
            layer.index, selected, batch.num_reqs, decodes, not in_piecewise_cudagraph()
        )
        layer.common.converted.clear()

    def forward_mqa(self, q: Any, cache: Tensor, batch: Any, layer: Any) -> tuple[Tensor, None]:
        def attend(one: Pass) -> Tensor:
            twin: Any = copy.copy(self)
            twin.topk_indices_buffer = one.entries
            stock = super(_Reads, twin).forward_mqa
            return stock(q, self.layer.as_cache(one.store), self._through(one, batch), layer)[0]

        return self.layer.common.passes.attend(self.layer.index, attend), None

    def forward_mha(
        self, q: Tensor, kv: Tensor, rope: Tensor, cache: Tensor, batch: Any, scale: Tensor, **options: Any
    ) -> None:
        """For the prefills alone, while their histories are short."""
        stock, output = super().forward_mha, options["output"]
        if batch.prefill.chunked_context is None:
            return stock(q, kv, rope, cache, batch, scale, **options)

        def attend(one: Pass) -> Tensor:
            whole = output.new_empty((len(one.entries), *output.shape[1:]))
            own = options | {"output": whole[batch.num_decode_tokens :]}
            stock(q, kv, rope, self.layer.as_cache(one.store), self._through(one, batch), scale, **own)
            return whole

        output.copy_(self.layer.common.passes.attend(self.layer.index, attend)[batch.num_decode_tokens :])

    def _convert_logical_to_physical_topk(
        self, rows: Tensor, batch: Any, *, block_stride_rows: int | None, return_valid_counts: bool
    ) -> Any:
        """vLLM would always convert once for a group of layers, but their passes may differ."""
        common, asked = self.layer.common, (len(rows), return_valid_counts)
        if not (common.passes.is_alike and asked in common.converted):
            common.converted[asked] = sparse_utils.triton_convert_req_index_to_global_index(
                batch.req_id_per_token[: len(rows)],
                batch.block_table,
                rows,
                BLOCK_STRIDE_ROWS=block_stride_rows,
                NUM_TOPK_TOKENS=rows.shape[1],
                return_valid_counts=return_valid_counts,
            )
        return common.converted[asked]

    def _through(self, one: Pass, batch: Any) -> Any:
        """The batch's metadata with the pass's table, and without the workspaces that it does not need."""
        own, prefills = copy.copy(batch), one.table[batch.num_decodes :]
        own.block_table = one.table
        if len(one.table) == 1:
            own.req_id_per_token = self.layer.common.first_request[: len(batch.req_id_per_token)]
        if batch.prefill:
            own.prefill = copy.copy(batch.prefill)
            own.prefill.block_table = prefills
        if plan := _workspace_plan(batch):
            chunks = [
                replace(chunk, block_table=prefills[chunk.req_start_idx :][: len(chunk.block_table)])
                for chunk in plan.chunks
                if chunk.tokens_slice.start < one.tokens.stop and chunk.tokens_slice.stop > one.tokens.start
            ]
            own.fp8_extra_metadata = replace(batch.fp8_extra_metadata, prefill=replace(plan, chunks=chunks))
        return own


def check(layer: Any, row_bytes: int) -> None:
    if (backend := layer.attn_backend.get_name()) not in V32.backends:
        raise ConfigError(
            f"hisparse does not support the attention back end {backend}: "
            f"add --attention-backend {V32.backends[0]}"
        )
    if layer.get_kv_cache_config(layer._vllm_config).spec.state_content_size_bytes != row_bytes:
        raise ConfigError(f"hisparse cannot hold {layer.kv_cache_dtype} rows: set --kv-cache-dtype fp8")


def attach(layers: dict[int, Any], shared: Shared) -> None:
    common = _Buffers(shared)
    for group, members in shared.rows.geometry.layout.groups.items():
        for index in members:
            mix_in(layer := layers[index], _Layer)
            mix_in(layer.impl, _Reads)
            layer.index, layer.shared, layer.common, layer.impl.layer = index, shared, common, layer
            layer.kv_sharing_target_layer_name = layers[group].indexer.k_cache.prefix


def _gathers_histories(batch: Any) -> bool:
    """Whether vLLM reads its prefills' rows by position, and not by their selections' entries."""
    route = batch.prefill.route if batch.prefill else sparse_utils.SparseMLAPrefillRoute.SPARSE_MQA
    return route is not sparse_utils.SparseMLAPrefillRoute.SPARSE_MQA or _workspace_plan(batch) is not None


def _workspace_plan(batch: Any) -> Any:
    """With FP8 rows and 32 heads or more, FlashMLA widens the prefills' histories into a workspace."""
    return getattr(getattr(batch, "fp8_extra_metadata", None), "prefill", None)
