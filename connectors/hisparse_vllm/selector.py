"""Runs vLLM's indexer kernels for a batch of decodes so that the fetch hides behind other work.

The last top-k, resolve and fetch go to an urgent stream, beside the layer's projections. A large batch is
scanned in parts, and each one's misses cross the link while the next is scanned. Scores and top-k are per
token, so no bit changes.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.indexer_topk import get_indexer_topk
from vllm.utils import deep_gemm

from hisparse.layout.layout import PAGE_ROWS
from hisparse.offload.guest.rows import GuestRows
from hisparse.offload.lane import Lane
from hisparse.units import round_up

_LARGE_BATCH = 96  # With fewer tokens, a further top-k costs more than the fetch that it hides.
_WAVE = 128  # The tokens that top-k takes at once.
_FEW_TOKENS = 32  # For more, vLLM's persistent top-k beats the one that it would choose up to 64.
_SPARED_MULTIPROCESSORS = 8  # A scan fills each one that it gets, so the later ones leave the fetch its own.


def parts_of(requests: int, queries: int) -> list[slice]:
    """At most three. The last is the smallest, since only its fetch is waited for."""
    if requests * queries < _LARGE_BATCH:
        return [slice(0, requests)]
    size = round_up(max(min(_WAVE // queries, requests * 5 // 8), requests * 2 // 5), 4)
    return [slice(first, min(first + size, requests)) for first in range(0, requests, size)]


def top_k_for(asked: str, k: int, tokens: int) -> str:
    """Which of vLLM's kernels selects. They find the same rows."""
    return "persistent" if asked == "auto" and k == 512 and tokens > _FEW_TOKENS else asked


class Selector:
    def __init__(self, rows: GuestRows) -> None:
        self._rows = rows
        self._early_lane, self._lane = Lane(rows.device, urgent=True), Lane(rows.device, urgent=True)
        self._on_hopper = rows.device.type == "cuda" and torch.cuda.get_device_capability(rows.device)[0] == 9
        self._schedules: dict[int, Tensor] = {}  # Of this step's scans, by their first token.

    def can_overlap(self, batch: Any) -> bool:
        """A piecewise graph is cut where the indexer begins, so no stream may be forked across that."""
        return batch.num_decodes and not batch.num_prefills and not BreakableCUDAGraphCapture.is_active()

    def start(
        self, layer: Any, batch: Any, hidden: Tensor, q: Tensor | None, scales: Tensor | None, weights: Tensor
    ) -> Tensor:
        """Takes what the indexer returned. The slots are valid after `join`."""
        op, requests, tokens = layer.indexer.indexer_op, batch.num_decodes, batch.num_decode_tokens
        keys = get_forward_context().attn_metadata[layer.indexer.k_cache.prefix]
        is_even = tokens == requests * batch.max_decode_query_len and not keys.num_prefills
        if (
            q is not None
            and scales is None
            and is_even
            and self._on_hopper
            and op.logits_dtype == torch.float32
        ):
            return self._in_parts(layer.index, op, keys, requests, q[:tokens], weights[:tokens])
        if q is not None:  # Otherwise every history is so short that the indexer has selected all of it.
            op(hidden, q if scales is None else (q, scales), None, weights)
        with self._lane.fork():
            return layer.select(batch)

    def join(self) -> None:
        self._early_lane.join()
        self._lane.join()

    def _in_parts(self, layer: int, op: Any, keys: Any, requests: int, q: Tensor, weights: Tensor) -> Tensor:
        """The decode branch of vLLM's `sparse_attn_indexer`, with its two kernels called apart."""
        rows, count, multiprocessors = self._rows, len(q), deep_gemm.get_num_sms()
        lengths, table, selected = keys.decode.seq_lens, keys.decode.block_table, op.topk_indices_buffer
        together = count // len(keys.decode.decode_lens)  # A scan takes a request's tokens, or only one.
        *early, last = parts_of(requests, count // requests)

        def scans(tokens: slice) -> slice:
            return slice(tokens.start // together, tokens.stop // together)

        def scan(tokens: slice) -> Tensor:
            own, given = scans(tokens), multiprocessors - _SPARED_MULTIPROCESSORS * bool(tokens.start)
            if not early:
                self._schedules[0] = keys.decode.schedule_metadata
            elif layer == next(iter(rows.layers)):
                self._schedules[tokens.start] = deep_gemm.get_paged_mqa_logits_metadata(
                    lengths[own], PAGE_ROWS, given
                )
            probes, cache = (q[tokens].unflatten(0, (-1, together)), None), op.k_cache.kv_cache.unsqueeze(-2)
            schedule = self._schedules[tokens.start]
            deep_gemm.set_num_sms(given)
            try:
                return deep_gemm.fp8_fp4_paged_mqa_logits(
                    probes, cache, weights[tokens], lengths[own], table[own], schedule, op.max_model_len
                )
            finally:
                deep_gemm.set_num_sms(multiprocessors)

        def top_k(scores: Tensor, tokens: slice) -> Tensor:
            get_indexer_topk(top_k_for(op.topk_backend, op.topk_tokens, len(scores)))(
                scores, lengths[scans(tokens)], together, selected[tokens], op.topk_tokens, keys.max_seq_len
            )
            return selected[tokens]

        selected[:count] = -1
        # An early top-k stays on this stream: beside the next scan it would get no multiprocessor.
        return rows.select_beside(
            rows.decodes(requests, count),
            layer,
            [*((part, self._early_lane) for part in early), (last, self._lane)],
            score=lambda tokens: scan(tokens) if tokens.stop == count else top_k(scan(tokens), tokens),
            choose=lambda found, tokens: top_k(found, tokens) if tokens.stop == count else found,
        )
