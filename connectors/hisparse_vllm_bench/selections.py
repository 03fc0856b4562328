"""Has a model's decodes read a trace's selections. The indexer and its top-k still run."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

from hisparse.results.vllm import MOST_STEPS, RATIO
from hisparse.traces.selections import Shape, check_trace, from_traces
from hisparse.traces.trace import load_trace

_STREAMS = 18  # As many as the built-in traces have layers.


class TraceSelections:
    """`chosen` [layers, tokens, k] has what each place in the batch reads in this step.

    Each of a request's `queries` takes a step of the traces, so a rejected draft misses as any token does.
    """

    def __init__(self, layers: list[Any], requests: int, queries: int) -> None:
        indexers = [layer.indexer for layer in layers]
        buffer = indexers[0].topk_indices_buffer
        self.chosen = buffer.new_full((len(indexers), requests * queries, buffer.shape[1]), -1)
        self._by_query = self.chosen.unflatten(1, (requests, queries)).unbind(2)
        self._steps: Iterator[Tensor] = iter(())
        self._layer, self._ratio = 0, getattr(layers[0], "compress_ratio", 1)
        if self._ratio == 1:
            for number, layer in enumerate(layers):
                self._before_attention(number, layer)
            return
        for number, indexer in enumerate(indexers):
            indexer.register_forward_pre_hook(partial(self._enter, number))
        _after_top_k(indexers, self._overwrite)

    def follow(self, names: list[str], tokens: int, steps: int) -> None:
        """Stretches the traces over histories of so many tokens, for the next `steps` steps.

        Where a row is a token and a trace is too narrow, each of its rows stands for `RATIO` adjacent ones.
        """
        layers, requests, k = self._by_query[0].shape
        traces = [load_trace(name) for name in names]
        run = RATIO if self._ratio == 1 and min(trace.topk.shape[2] for trace in traces) < k else 1
        shape = Shape(layers, requests, k // run, tokens // self._ratio // run, self.chosen.device)
        for name, trace in zip(names, traces, strict=True):
            check_trace(name, trace, shape.k, shape.rows, steps)
        self._steps, offsets = from_traces(traces, shape, steps), torch.arange(run, device=shape.device)
        if run > 1:
            self._steps = (offsets.add(rows[..., None], alpha=run).flatten(2) for rows in self._steps)
        self.advance()

    def advance(self) -> None:
        for chosen, rows in zip(self._by_query, self._steps, strict=False):
            chosen.copy_(rows)

    def stop(self) -> None:
        self._steps = iter(())
        self.chosen.copy_(torch.arange(self.chosen.shape[2]))

    def _before_attention(self, number: int, layer: Any) -> None:
        """V3.2's layers call this method between their indexer and their attention."""
        stock = layer.impl.record_logical_topk_ready

        def record_logical_topk_ready() -> None:
            batch = (get_forward_context().attn_metadata or {}).get(layer.layer_name)
            if batch and not batch.num_prefills and batch.num_actual_tokens <= self.chosen.shape[1]:
                layer.topk_indices_buffer[: batch.num_actual_tokens] = self.chosen[
                    number, : batch.num_actual_tokens
                ]
            stock()

        layer.impl.record_logical_topk_ready = record_logical_topk_ready

    def _enter(self, layer: int, *unused: object) -> None:
        self._layer = layer

    def _overwrite(self, out: Tensor, places: slice) -> None:
        if len(chosen := self.chosen[self._layer, places]) == len(out):
            out.copy_(chosen)


class PositionSelections:
    """For batches that change: a token's position says which step of the traces it reads.

    They are stretched by a whole factor, which seldom changes. A shorter history keeps its own selections.
    """

    def __init__(self, indexers: list[Any], requests: int) -> None:
        buffer = indexers[0].topk_indices_buffer
        self._table = buffer.new_zeros((len(indexers), _STREAMS * MOST_STEPS, buffer.shape[1]))
        self._span = buffer.new_ones(())  # The traces' history, in tokens.
        # One for all layers: a piecewise graph replays `_choose` without Python, and calls `_overwrite`.
        self._chosen = buffer.new_zeros((requests, buffer.shape[1]))
        for table, indexer in zip(self._table, indexers, strict=True):
            indexer.register_forward_pre_hook(partial(self._choose, table))
        _after_top_k(indexers, self._overwrite)

    def follow(self, names: list[str]) -> None:
        layers, _, k = self._table.shape
        traces = [load_trace(name) for name in names]
        rows = max(int(trace.rows[-1]) for trace in traces)
        for name, trace in zip(names, traces, strict=True):
            check_trace(name, trace, k, rows, MOST_STEPS)
        steps = from_traces(traces, Shape(layers, _STREAMS, k, rows, self._table.device), MOST_STEPS)
        self._table.copy_(torch.stack([*steps], 2).flatten(1, 2))
        self._span.fill_(rows * RATIO)

    def _choose(self, table: Tensor, indexer: object, arguments: tuple[Tensor, ...]) -> None:
        positions = arguments[4][: len(self._chosen)]
        stretch = (positions // self._span).int()[:, None]
        torch.mul(table[positions % len(table)], stretch, out=self._chosen[: len(positions)])

    def _overwrite(self, out: Tensor, places: slice) -> None:
        if len(chosen := self._chosen[places]) == len(out):
            out.copy_(torch.where(chosen[:, -1:] > 0, chosen, out))


def _after_top_k(indexers: list[Any], overwrite: Callable[[Tensor, slice], None]) -> None:
    """`overwrite` gets the rows that were selected, and their tokens' places in the batch."""
    buffer, stock = indexers[0].topk_indices_buffer, SparseIndexerTopk.forward

    def finish(out: Tensor) -> None:
        first = int(out.storage_offset()) // out.stride(0)
        overwrite(out, slice(first, first + len(out)))

    def top_k(
        module: object, logits: Tensor, lengths: Tensor, queries: int, out: Tensor, *others: Any
    ) -> None:
        stock(module, logits, lengths, queries, out, *others)
        finish(out)

    SparseIndexerTopk.forward = top_k
    if not buffer.is_cuda:  # There, top-k is no module of its own.
        for indexer in indexers:
            indexer.indexer_op.register_forward_hook(lambda _, given, __: finish(buffer[: len(given[0])]))
