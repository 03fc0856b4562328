"""Runs vLLM's indexer kernels for a batch of decodes so that the fetch hides behind other work.

Top-k, resolve and fetch go to an urgent stream. A large batch is scanned in two parts, and the first one's
misses cross the link while the second is scanned. Scores and top-k are per request, so no bit changes.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.indexer_topk import get_indexer_topk
from vllm.utils import deep_gemm

from hisparse.layout.layout import PAGE_ROWS
from hisparse.offload.guest import GuestRows
from hisparse.offload.lane import Lane
from hisparse.units import round_up

LARGE_BATCH = 64
FIRST_SHARE = 2 / 3
SPARED_MULTIPROCESSORS = 8  # The scan fills each one that it gets, so the second leaves the fetch its own.


class Selector:
    def __init__(self, rows: GuestRows) -> None:
        self._rows = rows
        self._lane = Lane(rows.device, urgent=True)  # Only one, since vLLM's top-k has one workspace.
        self._on_hopper = rows.device.type == "cuda" and torch.cuda.get_device_capability(rows.device)[0] == 9
        self._schedules: dict[int, tuple[Tensor, int]] = {}  # Of this step's parts, by their first request.

    def can_overlap(self, batch: Any) -> bool:
        """A piecewise graph is cut where the indexer begins, so no stream may be forked across that."""
        return batch.num_decodes and not batch.num_prefills and not BreakableCUDAGraphCapture.is_active()

    def start(
        self, layer: Any, batch: Any, hidden: Tensor, q: Tensor | None, scales: Tensor | None, weights: Tensor
    ) -> Tensor:
        """Takes what the indexer returned. The slots are valid after `join`."""
        op, requests = layer.indexer.indexer_op, batch.num_decodes
        keys = get_forward_context().attn_metadata[layer.indexer.k_cache.prefix]
        one_query = self._rows.geometry.settings.max_queries == 1
        if (
            q is not None
            and scales is None
            and one_query
            and self._on_hopper
            and op.logits_dtype == torch.float32
        ):
            return self._in_parts(layer.index, op, keys, q[:requests, None], weights[:requests])
        if q is not None:  # Otherwise every history is so short that the indexer has selected all of it.
            op(hidden, q if scales is None else (q, scales), None, weights)
        with self._lane.fork():
            return layer.select(batch)

    def join(self) -> None:
        self._lane.join()

    def _in_parts(self, layer: int, op: Any, keys: Any, q: Tensor, weights: Tensor) -> Tensor:
        """The decode branch of vLLM's `sparse_attn_indexer`, with its two kernels called apart."""
        rows, requests, all_multiprocessors = self._rows, len(q), deep_gemm.get_num_sms()
        lengths, table, selected = keys.decode.seq_lens, keys.decode.block_table, op.topk_indices_buffer
        cut = round_up(int(requests * FIRST_SHARE), 4) if requests >= LARGE_BATCH else requests
        parts = [part for part in (slice(0, cut), slice(cut, requests)) if part.start < part.stop]
        if len(parts) == 1:
            self._schedules = {0: (keys.decode.schedule_metadata, all_multiprocessors)}
        elif layer == next(iter(rows.layers)):
            for part, count in zip(
                parts, (all_multiprocessors, all_multiprocessors - SPARED_MULTIPROCESSORS), strict=True
            ):
                self._schedules[part.start] = (
                    deep_gemm.get_paged_mqa_logits_metadata(lengths[part], PAGE_ROWS, count),
                    count,
                )

        def score(part: slice) -> Tensor:
            schedule, count = self._schedules[part.start]
            deep_gemm.set_num_sms(count)
            try:
                cache = op.k_cache.kv_cache.unsqueeze(-2)
                return deep_gemm.fp8_fp4_paged_mqa_logits(
                    (q[part], None),
                    cache,
                    weights[part],
                    lengths[part],
                    table[part],
                    schedule,
                    op.max_model_len,
                )
            finally:
                deep_gemm.set_num_sms(all_multiprocessors)

        def choose(scores: Tensor, part: slice) -> Tensor:
            get_indexer_topk(op.topk_backend)(
                scores, lengths[part], 1, selected[part], op.topk_tokens, keys.max_seq_len
            )
            return selected[part]

        selected[:requests] = -1
        return rows.select_beside(
            rows.decodes(requests, requests), layer, [(part, self._lane) for part in parts], score, choose
        )
