"""Has a model's decodes read a trace's selections. The indexer and its top-k still run."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

from hisparse.traces.selections import Shape, check_trace, from_traces
from hisparse.traces.trace import load_trace


class TraceSelections:
    """`chosen` [layers, requests, k] has what each place in the batch reads in this step."""

    def __init__(self, indexers: list[Any], requests: int) -> None:
        buffer = indexers[0].topk_indices_buffer
        self.chosen = buffer.new_full((len(indexers), requests, buffer.shape[1]), -1)
        self._steps: Iterator[Tensor] = iter(())
        self._layer = 0
        for layer, indexer in enumerate(indexers):
            indexer.register_forward_pre_hook(partial(self._enter, layer))
            if not buffer.is_cuda:  # There, top-k is no module of its own.
                indexer.indexer_op.register_forward_hook(
                    lambda _, given, __: self._overwrite(buffer[: len(given[0])])
                )
        stock = SparseIndexerTopk.forward

        def top_k(
            module: object, logits: Tensor, lengths: Tensor, queries: int, out: Tensor, *others: Any
        ) -> None:
            stock(module, logits, lengths, queries, out, *others)
            self._overwrite(out)

        SparseIndexerTopk.forward = top_k

    def follow(self, names: list[str], rows: int, steps: int) -> None:
        """Stretches the traces over histories of `rows` rows, for the next `steps` steps."""
        layers, requests, k = self.chosen.shape
        traces = [load_trace(name) for name in names]
        for name, trace in zip(names, traces, strict=True):
            check_trace(name, trace, k, rows, steps)
        self._steps = from_traces(traces, Shape(layers, requests, k, rows, self.chosen.device), steps)
        self.advance()

    def advance(self) -> None:
        if (rows := next(self._steps, None)) is not None:
            self.chosen.copy_(rows)

    def stop(self) -> None:
        self._steps = iter(())
        self.chosen.copy_(torch.arange(self.chosen.shape[2]))

    def _enter(self, layer: int, *unused: object) -> None:
        self._layer = layer

    def _overwrite(self, out: Tensor) -> None:
        first = int(out.storage_offset()) // out.stride(0)
        if len(chosen := self.chosen[self._layer, first : first + len(out)]) == len(out):
            out.copy_(chosen)
