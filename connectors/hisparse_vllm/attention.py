"""Mixins for vLLM's ratio-4 attention layers. Their own kernels run, but on the rows of `GuestRows`."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.utils.multi_stream_utils import maybe_execute_in_parallel

from hisparse.errors import ConfigError
from hisparse.kernels.rows.store import RowStore
from hisparse.offload.guest.orders import Member
from hisparse.offload.guest.rows import GuestRows, Lengths
from hisparse_vllm.groups import whole_blocks
from hisparse_vllm.layer import OffloadedLayer, Shared, altered, mix_in
from hisparse_vllm.selector import Selector


class Buffers:
    """What the layers of a rank have in common."""

    def __init__(self, rows: GuestRows) -> None:
        self.rows = rows
        self.outbox_slots = torch.arange(rows.outbox.rows, device=rows.device)

    def identity(self, requests: int) -> Tensor:
        """`GuestRows.identity` for each request, with one stride: vLLM compiles a kernel for each."""
        return self.rows.identity.as_strided((requests, self.rows.identity.shape[1]), (0, 1))


class Offloaded(OffloadedLayer):
    common: Buffers
    prefix: str
    topk_indices_buffer: Tensor
    swa_cache_layer: Any

    def step_of(self, metadata: dict[str, Any], members: Sequence[Member]) -> tuple[int, Lengths]:
        batch = metadata[self.swa_cache_layer.prefix]
        return batch.num_decodes, Lengths(batch.query_start_loc, batch.seq_lens, batch.token_to_req_indices)

    def bind_kv_cache(self, keys: Tensor) -> None:
        super().bind_kv_cache(keys)  # type: ignore[misc]
        if self.index == next(iter(self.shared.rows.geometry.layout.groups)):
            self.shared.rows.bind_pool(whole_blocks(keys))


class _V4(Offloaded):
    def reading(self, store: RowStore, rows: Tensor, table: Tensor) -> tuple[Any, Any]:
        """A copy of the layer, and metadata for it, that select `rows` of `store` through a block table."""
        twin = altered(self, kv_cache=as_cache(store), topk_indices_buffer=rows)
        return twin, altered(get_forward_context().attn_metadata[self.prefix], block_table=table)

    def reading_slots(self, slots: Tensor, requests: int) -> tuple[Any, Any]:
        pages = self.shared.rows.layers[self.index].pages
        return self.reading(pages, slots, self.common.identity(requests))

    def select(self, batch: Any) -> Tensor:
        """The slots of what the batch's decodes have selected."""
        rows, tokens = self.shared.rows, batch.num_decode_tokens
        return rows.select(
            rows.decodes(batch.num_decodes, tokens), self.index, self.topk_indices_buffer[:tokens]
        )

    def prompts(self, batch: Any) -> Any:
        requests = slice(batch.num_decodes, batch.num_decodes + batch.num_prefills)
        return self.shared.rows.read_pages(self.index, self.topk_indices_buffer, requests)


class CpuReads(_V4):
    """The CPU kernel takes any tokens of a batch, so it is called for the decodes and for each run."""

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        context, name = get_forward_context(), self.swa_cache_layer.prefix
        if context.attn_metadata is None:
            return super().forward_mqa(q, kv, positions, output)  # type: ignore[misc]
        batch = context.attn_metadata[name]

        def attend(tokens: slice, twin: Any, metadata: Any) -> None:
            part = altered(batch, token_to_req_indices=batch.token_to_req_indices[tokens])
            own = altered(context, attn_metadata={self.prefix: metadata, name: part})
            with override_forward_context(own):
                stock = super(CpuReads, twin).forward_mqa  # type: ignore[misc]
                stock(q[tokens], kv[tokens], positions[tokens], output[tokens])

        if batch.num_decodes:
            attend(slice(batch.num_decode_tokens), *self.reading_slots(self.select(batch), batch.num_decodes))
        for run, store, table in self.prompts(batch) if batch.num_prefills else ():
            tokens = slice(*batch.query_start_loc_cpu[[run.start, run.stop]].tolist())
            attend(tokens, *self.reading(store, self.topk_indices_buffer[tokens], table))


class FlashMLAReads(_V4):
    selector: Selector

    def _prepare_and_attn(self: Any, *arguments: Any) -> None:
        """For a batch of decodes the indexer goes first, and the rest of the layer runs beside the fetch."""
        metadata = get_forward_context().attn_metadata
        batch = metadata and metadata[self.swa_cache_layer.prefix]
        if not (batch and self.selector.can_overlap(batch)):
            return super()._prepare_and_attn(*arguments)  # type: ignore[misc]
        hidden, latent, kv, scale, row_scores, key_scores, weights, positions, output = arguments
        probes = self.indexer(hidden, latent, key_scores, weights, positions, self.indexer_rotary_emb, scale)
        slots = self.selector.start(self, batch, hidden, *probes)

        def project() -> Tensor:
            q = self._wq_b_proj(latent, scale).view(-1, self.n_local_heads, self.head_dim)
            return self._fused_qnorm_rope_kv_insert(q, kv, positions, metadata)

        compress = partial(self.compressor, row_scores, positions, self.rotary_emb)
        q, _ = maybe_execute_in_parallel(project, compress, *self.ln_events[:2], self.aux_stream_list[0])
        self.selector.join()
        self._attend(slots, q[: len(slots)], batch, output[: len(slots)])

    def _forward_decode(self, *, q: Tensor, swa_metadata: Any, output: Tensor, **unused: Any) -> None:
        self._attend(self.select(swa_metadata), q, swa_metadata, output)

    def _attend(self, slots: Tensor, q: Tensor, batch: Any, output: Tensor) -> None:
        twin, metadata = self.reading_slots(slots, batch.num_decodes)
        stock = super(FlashMLAReads, twin)._forward_decode  # type: ignore[misc]
        stock(q, twin.kv_cache, batch, metadata, swa_only=False, output=output)

    def _forward_prefill(self, *, swa_metadata: Any, **others: Any) -> None:
        for run, store, table in self.prompts(swa_metadata):
            twin, metadata = self.reading(store, self.topk_indices_buffer, table)
            others |= {"compressed_k_cache": twin.kv_cache, "attn_metadata": metadata}
            super()._forward_prefill(swa_metadata=only(run, swa_metadata), **others)  # type: ignore[misc]


_MIXINS = {"DeepseekV4CPUAttention": CpuReads, "DeepseekV4FlashMLAAttention": FlashMLAReads}


def mixin_for(layer: object) -> type[Offloaded]:
    if (name := type(layer).__name__) not in _MIXINS:
        raise ConfigError(f"hisparse does not support the attention back end of {name}, only FlashMLA's")
    return _MIXINS[name]


def attach(layers: dict[int, Any], shared: Shared) -> None:
    common, selector = Buffers(shared.rows), Selector(shared.rows)
    backend = _with_slots(next(iter(layers.values())).backend_cls, common.outbox_slots)
    for index in shared.rows.geometry.layout.groups:
        mix_in(layer := layers[index], mixin_for(layer))
        layer.index, layer.shared, layer.common, layer.selector = index, shared, common, selector
        layer.kv_sharing_target_layer_name, layer.backend_cls = layer.indexer.k_cache.prefix, backend
        _compress_to_outbox(layer.compressor, index, common)


def _with_slots(backend: Any, slots: Tensor) -> type:
    """A back end whose new rows always go to the first of `slots`, so that no step searches for theirs."""

    class Builder(backend.get_builder_cls()):  # type: ignore[misc]
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.compress_ratio = 1  # Its `build` searches for any other.

        def build(self, *arguments: Any, **options: Any) -> Any:
            metadata = super().build(*arguments, **options)
            metadata.slot_mapping = slots[: metadata.num_actual_tokens]
            return metadata

    return type(
        f"Offloaded{backend.__name__}", (backend,), {"get_builder_cls": staticmethod(lambda: Builder)}
    )


def _compress_to_outbox(compressor: Any, index: int, common: Buffers) -> None:
    """A compressor finds its cache under its layer's name. It gets the outbox instead."""
    name, stock = compressor.k_cache_prefix, compressor.forward
    compressor._static_forward_context = {name: SimpleNamespace(kv_cache=as_cache(common.rows.outbox))}

    def forward(*arguments: Any) -> None:
        stock(*arguments)
        if (metadata := get_forward_context().attn_metadata) is not None:
            common.rows.write(index, metadata[name].num_actual_tokens)

    compressor.forward = forward


def as_cache(store: RowStore) -> Tensor:
    return store.flashmla_view().squeeze(2)


def only(run: slice, batch: Any) -> Any:
    """The batch's metadata, with its plan of prefill chunks cut down to one run's requests."""
    first, end = run.start - batch.num_decodes, run.stop - batch.num_decodes

    def plan(**options: Any) -> list[tuple[int, ...]]:
        return [
            (max(start, first), min(stop, end), *sizes)
            for start, stop, *sizes in batch.get_prefill_chunk_plan(**options)
            if start < end and stop > first
        ]

    return altered(batch, get_prefill_chunk_plan=plan)
