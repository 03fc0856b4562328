"""A mixin for V4.1's attention layers, several of which read the rows of one.

vLLM may *trim* a step from the last layer with rows of its own on: the rest of the model then runs on the
last tokens of each prompt. `GuestRows` goes on seeing the whole step, in which the others select nothing.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v41 import compressor

from hisparse.kernels.rows.paging import translate
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import PAGE_ROWS
from hisparse.offload.guest.rows import GuestRows
from hisparse_vllm.attention import Buffers, Offloaded, as_cache, only
from hisparse_vllm.layer import Shared, altered, mix_in


class _Buffers(Buffers):
    def __init__(self, rows: GuestRows) -> None:
        super().__init__(rows)
        outbox = rows.outbox
        self.untrimmed = RowStore.empty(outbox.format, outbox.rows, PAGE_ROWS, rows.device)
        self.selected = self.slots = torch.empty(0)  # Of the latest selection: all rows, and decodes' slots.
        self.is_staged = False


class _Layer(Offloaded):
    """Its `index` is that of the layer whose rows it reads."""

    common: _Buffers
    trimming: Any  # vLLM's `DecoderReplayLayers`, if they include this layer.
    compress_ratio: int
    compressed_cache_prefix: str
    is_kv_source: bool
    is_index_source: bool

    def insert(self, latent: Tensor | None, positions: Tensor, rope: Any) -> None:
        """In place of its compressor's `insert_cache`."""
        if latent is not None:
            outbox, slots = as_cache(self.shared.rows.outbox), self.common.outbox_slots[: len(latent)]
            compressor.rope_quant_insert(
                latent, positions, rope.cos_sin_cache, outbox, slots, self.compress_ratio
            )

    def forward_kv(self, positions: Tensor, hidden_states: Tensor) -> None:
        """It makes the whole step's rows. `forward` follows, and makes the kept tokens' again."""
        super().forward_kv(positions, hidden_states)  # type: ignore[misc]
        self.common.untrimmed.pages.copy_(self.shared.rows.outbox.pages)

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        """A piecewise graph leaves this out, so it can depend on how the step is trimmed."""
        if (metadata := get_forward_context().attn_metadata) is not None:
            trimmed = self.shared.rows.step and self.trimming and self.trimming.replay_batch
            kept = trimmed.rows.int() if trimmed else None
            if self.is_kv_source:
                self._write(len(q), kept)
            if self.is_index_source:
                self._select(metadata[self.swa_cache_layer.prefix], kept)
        super().forward_mqa(q, kv, positions, output)  # type: ignore[misc]

    def _write(self, tokens: int, kept: Tensor | None) -> None:
        rows, untrimmed = self.shared.rows, self.common.untrimmed
        if rows.step and kept is not None:
            rows.kernels.copy_rows(rows.outbox, untrimmed, self.common.outbox_slots[: len(kept)].int(), kept)
            rows.outbox.pages.copy_(untrimmed.pages)
            tokens = len(rows.step.tokens.line)
        rows.write(self.index, tokens)

    def _select(self, batch: Any, kept: Tensor | None) -> None:
        rows, selected = self.shared.rows, self.topk_indices_buffer
        requests, tokens = batch.num_decodes, batch.num_decode_tokens
        if rows.step and kept is not None:
            whole = selected.new_full((len(rows.step.tokens.line), selected.shape[1]), -1)
            selected = whole.index_put_((kept,), selected[: len(kept)])
            requests, tokens = rows.step_decodes
        slots = selected[:tokens]
        if tokens:
            slots = rows.select(rows.decodes(requests, tokens), self.index, slots)
        if kept is not None:  # A prompt's chunk may be as short as a decode, and is trimmed all the same.
            slots = slots[kept[: int(batch.query_start_loc_cpu[requests])]]
        self.common.selected, self.common.slots, self.common.is_staged = selected, slots, False

    def _forward_decode(self, *, q: Tensor, swa_metadata: Any, output: Tensor, **unused: Any) -> None:
        batch, slots, pages = swa_metadata, self.common.slots, self.shared.rows.layers[self.index].pages
        identity = self.common.identity(batch.num_decodes)

        def attend(store: RowStore, slots: Tensor, output: Tensor) -> Tensor:
            twin, metadata = altered(self, topk_indices_buffer=slots), self._through(store, identity)
            super(_Layer, twin)._forward_decode(q, as_cache(store), batch, metadata, False, output)  # type: ignore[misc]
            return output

        if len(slots) == len(q):
            attend(pages, slots, output)
            return
        # Prompts are trimmed to the length of decodes. Every call has all tokens, each with its number of
        # rows, since the kernel's bits depend on those. But the tokens of other stores read only row 0.
        selected = self.topk_indices_buffer[: len(q)]
        attend(pages, torch.cat([slots, selected[len(slots) :].clamp_max(0)]), output)
        for run, store, table in self._prompts(batch):
            if run.start < (end := min(run.stop, batch.num_decodes)):
                tokens = slice(*batch.query_start_loc_cpu[[run.start, end]].tolist())
                slots, requests = selected.clamp_max(0), batch.token_to_req_indices[tokens]
                slots[tokens] = translate(table, requests, selected[tokens], store.page_rows)
                output[tokens] = attend(store, slots, torch.empty_like(output))[tokens]

    def _forward_prefill(self, *, swa_metadata: Any, **others: Any) -> None:
        for run, store, table in self._prompts(swa_metadata):
            if run.stop > swa_metadata.num_decodes:
                others |= {
                    "compressed_k_cache": as_cache(store),
                    "attn_metadata": self._through(store, table),
                }
                super()._forward_prefill(swa_metadata=only(run, swa_metadata), **others)  # type: ignore[misc]

    def _prompts(self, batch: Any) -> Iterator[tuple[slice, RowStore, Tensor]]:
        common, requests = self.common, slice(batch.num_decodes, batch.num_decodes + batch.num_prefills)
        again, common.is_staged = common.is_staged, True
        return self.shared.rows.read_pages(self.index, common.selected, requests, again)

    def _through(self, store: RowStore, table: Tensor) -> Any:
        stock = get_forward_context().attn_metadata[self.compressed_cache_prefix]
        return replace(stock, block_table=table, block_size=store.page_rows * self.compress_ratio)


def attach(layers: dict[int, Any], shared: Shared, trimming: Any, first_trimmed: int) -> None:
    common = _Buffers(shared.rows)
    for own in shared.rows.geometry.layout.layers:
        if own.ratio:
            mix_in(layer := layers[own.index], _Layer)
            layer.index, layer.shared, layer.common = own.store, shared, common
            layer.trimming = trimming if own.index >= first_trimmed else None
            if own.offloadable:
                layer.kv_sharing_target_layer_name = layer.indexer.k_cache.prefix
                layer.compressor.insert_cache = layer.insert
