"""Mixins for vLLM's ratio-4 attention layers. Their own kernels run, but on our buffers."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context

from hisparse.errors import ConfigError
from hisparse.kernels.rows.store import RowStore
from hisparse_vllm.hook import Hook
from hisparse_vllm.transfers import Transfers


class Offloaded:
    """The layer shares the block table of its indexer's keys, so vLLM gives it no bytes of its own."""

    hook: Hook
    transfers: Transfers | None
    place: int
    prefix: str
    kv_cache: Tensor
    topk_indices_buffer: Tensor
    swa_cache_layer: Any

    def bind_kv_cache(self: Any, keys: Tensor) -> None:
        super().bind_kv_cache(keys)  # type: ignore[misc]
        stride = keys.stride(0)
        self.hook.bind(
            keys.as_strided((len(keys), stride), (stride, 1), keys.storage_offset() // stride * stride)
        )

    @contextmanager
    def redirected(self, store: RowStore, rows: Tensor | None = None, **changes: Any) -> Iterator[Any]:
        """For a while the layer's cache is `store`, its selection is `rows`, and its metadata is changed."""
        metadata = get_forward_context().attn_metadata
        before = self.kv_cache, self.topk_indices_buffer, metadata[self.prefix]
        self.kv_cache = store.flashmla_view().squeeze(2)
        self.topk_indices_buffer = before[1] if rows is None else rows
        metadata[self.prefix] = replace(before[2], **changes)
        try:
            yield metadata[self.prefix]
        finally:
            self.kv_cache, self.topk_indices_buffer, metadata[self.prefix] = before


class CpuReads(Offloaded):
    """The CPU kernel takes any tokens of a batch, so it is called for the decodes and for each run."""

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        stock, metadata = super().forward_mqa, get_forward_context().attn_metadata  # type: ignore[misc]
        if metadata is None:
            return stock(q, kv, positions, output)
        hook, name = self.hook, self.swa_cache_layer.prefix
        batch, selected = metadata[name], self.topk_indices_buffer

        def attend(tokens: slice, store: RowStore, rows: Tensor, table: Tensor) -> None:
            metadata[name] = replace(batch, token_to_req_indices=batch.token_to_req_indices[tokens])
            with self.redirected(store, rows, block_table=table):
                stock(q[tokens], kv[tokens], positions[tokens], output[tokens])
            metadata[name] = batch

        hook.write(self.place, len(q))
        if batch.num_decodes:
            tokens = slice(batch.num_decode_tokens)
            attend(tokens, hook.pages, *hook.decode(self.place, selected[tokens], batch.num_decodes))
        if batch.num_prefills:
            for run, table in _stage(self, batch, metadata[self.prefix]):
                tokens = slice(*batch.query_start_loc_cpu[[run.start, run.stop]].tolist())
                attend(tokens, hook.staging, selected[tokens], table)


class FlashMLAReads(Offloaded):
    def forward_mqa(self, q: Tensor, *others: Tensor) -> None:
        if get_forward_context().attn_metadata is not None:
            self.hook.write(self.place, len(q))
        super().forward_mqa(q, *others)  # type: ignore[misc]

    def _forward_decode(self, *, q: Tensor, swa_metadata: Any, **others: Any) -> None:
        slots, table = self.hook.decode(
            self.place, self.topk_indices_buffer[: len(q)], swa_metadata.num_decodes
        )
        with self.redirected(self.hook.pages, slots, block_table=table) as metadata:
            others |= {"kv_cache": self.kv_cache, "attn_metadata": metadata}
            super()._forward_decode(q=q, swa_metadata=swa_metadata, **others)  # type: ignore[misc]

    def _forward_prefill(self, *, swa_metadata: Any, **others: Any) -> None:
        for run, table in _stage(self, swa_metadata, others["attn_metadata"]):
            with self.redirected(self.hook.staging, block_table=table) as metadata:
                others |= {"compressed_k_cache": self.kv_cache, "attn_metadata": metadata}
                super()._forward_prefill(swa_metadata=_only(run, swa_metadata), **others)  # type: ignore[misc]


_MIXINS = {"DeepseekV4CPUAttention": CpuReads, "DeepseekV4FlashMLAAttention": FlashMLAReads}


def mixin_for(layer: object) -> type[Offloaded]:
    if (name := type(layer).__name__) not in _MIXINS:
        raise ConfigError(
            f"hisparse does not support the attention back end of {name}: use FLASHMLA_SPARSE_DSV4"
        )
    return _MIXINS[name]


def attach(layer: Any, place: int, hook: Hook, transfers: Transfers | None) -> None:
    layer.__class__ = type(f"Offloaded{type(layer).__name__}", (mixin_for(layer), type(layer)), {})
    layer.place, layer.hook, layer.transfers = place, hook, transfers
    layer.kv_sharing_target_layer_name = layer.indexer.k_cache.prefix
    stock = layer.compressor.forward

    def compress(*arguments: Any) -> None:
        if (metadata := get_forward_context().attn_metadata) is None:
            return stock(*arguments)
        slots = hook.outbox_slots[: len(metadata[layer.prefix].slot_mapping)]
        with layer.redirected(hook.outbox, slot_mapping=slots):
            stock(*arguments)

    layer.compressor.forward = compress


def _stage(layer: Offloaded, batch: Any, metadata: Any) -> Iterator[tuple[slice, Tensor]]:
    prefills = slice(batch.num_decodes, batch.num_decodes + batch.num_prefills)
    return layer.hook.stage(layer.place, prefills, metadata.block_table.shape[1])


def _only(run: slice, batch: Any) -> Any:
    """The batch's metadata, with its plan of prefill chunks cut down to one run's requests."""
    first, end = run.start - batch.num_decodes, run.stop - batch.num_decodes
    part = copy.copy(batch)
    part.get_prefill_chunk_plan = lambda **options: [
        (max(start, first), min(stop, end), *sizes)
        for start, stop, *sizes in batch.get_prefill_chunk_plan(**options)
        if start < end and stop > first
    ]
    return part
