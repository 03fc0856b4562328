"""Reads for an attention kernel that takes a whole step at once, and whose bits depend on the step's shape.

Such a kernel reads one store, but a step's rows may lie in the pool and in the staging buffer. So it makes
a *pass* over all tokens for each store, in which the others' tokens read page 0 and their output is dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hisparse.kernels.rows.store import RowStore
from hisparse.offload.batch import Batch, Chunk
from hisparse.offload.guest.rows import GuestRows
from hisparse.offload.staging import Sources, find_sources, staging_slots

# Takes a store, a table [requests or 1 for all, pages] into it, and each token's places [tokens, k] in that.
Kernel = Callable[[RowStore, Tensor, Tensor], Tensor]


class _Pass(NamedTuple):
    table: Tensor
    staged: Chunk | None = None  # None reads the pool.
    guests: int = 0  # Decodes' tokens, whose rows are copied behind the staged ones to save a pass.


class Passes:
    """Call `select` for a group's first layer, and then `attend` for each of its layers."""

    def __init__(self, rows: GuestRows) -> None:
        self._rows = rows
        self._identity = self._entries = torch.empty(0)
        self._planned: Batch | None = None
        self._passes: list[_Pass] = []
        self._sources: list[Sources | None] = []

    def bind_pool(self, pool: Tensor) -> None:
        rows = self._rows
        rows.bind_pool(pool)
        if not len(self._identity):  # Graphs keep the first, and a later pool is never larger.
            width = max(len(pool), len(rows.staging.pages))
            self._identity = torch.arange(width, dtype=torch.int32, device=pool.device)[None]

    def select(self, group: int, selected: Tensor, requests: int, decodes: bool) -> None:
        """Outside a step, the engine says whether the pass is shaped as one of `decodes`."""
        rows, step = self._rows, self._rows.step
        if step and step.staging:
            if step is not self._planned:
                self._planned, self._passes = step, self._plan(step)
            self._entries = rows.select(step, group, selected)
            self._sources = [one.staged and self._find(step, one.staged) for one in self._passes]
            return
        self._planned, self._sources = None, [None]
        if step or decodes:
            self._passes = [_Pass(self._identity)]
            self._entries = rows.select(rows.decodes(requests, len(selected)), group, selected)
        else:
            self._passes, self._entries = [_Pass(self._no_pages(requests))], selected

    def attend(self, layer: int, kernel: Kernel) -> Tensor:
        """Joins the outputs [tokens, ...] of `kernel`, which may write them all to one buffer."""
        first, *others = zip(self._passes, self._sources, strict=True)
        output = self._run(layer, kernel, *first)
        output = output.clone() if others else output
        for one, sources in others:
            assert one.staged
            output[one.staged.tokens] = self._run(layer, kernel, one, sources)[one.staged.tokens]
        return output

    def _run(self, layer: int, kernel: Kernel, one: _Pass, sources: Sources | None) -> Tensor:
        rows, entries = self._rows, self._entries
        if not (one.staged and sources):
            return kernel(rows.layers[layer].pages, one.table, entries)
        rows.fill_staging(layer, sources, rows.outbox)
        if one.guests:
            slots, first = entries[: one.guests], one.staged.rows
            places = torch.arange(first, first + slots.numel(), dtype=torch.int32, device=rows.device)
            rows.kernels.copy_rows(rows.layers[layer].pages, rows.staging, slots.flatten(), places)
            entries = torch.cat([places.view_as(slots).masked_fill_(slots < 0, -1), entries[one.guests :]])
        return kernel(rows.staging, one.table, entries)

    def _find(self, step: Batch, chunk: Chunk) -> Sources:
        assert step.staging
        selected, ratio = self._entries[chunk.tokens], self._rows.geometry.layout.ratio
        slots = staging_slots(step.staging, chunk, selected)
        return find_sources(step, chunk, selected, slots, self._rows.tables, ratio, from_step=True)

    def _plan(self, step: Batch) -> list[_Pass]:
        staged = [chunk for chunk in step.chunks if chunk.spilled and not chunk.queries]
        direct = [chunk for chunk in step.chunks if chunk not in staged]
        passes = [_Pass(self._table(step, [chunk]), chunk) for chunk in staged]
        if staged and [bool(chunk.queries) for chunk in direct] == [True]:
            guests = direct[0].tokens.stop
            if staged[0].rows + guests * self._rows.geometry.layout.top_k <= self._rows.staging.rows:
                passes[0].table[direct[0].requests] = self._identity
                return [passes[0]._replace(guests=guests), *passes[1:]]
        return [_Pass(self._table(step, direct)), *passes] if direct else passes

    def _table(self, step: Batch, chunks: list[Chunk]) -> Tensor:
        """A decode's entries are slots, which are their own addresses."""
        table, pages = self._no_pages(len(step.segments.line)), self._rows.page_table
        for chunk in chunks:
            if chunk.queries:
                table[chunk.requests] = self._identity
            else:
                table[chunk.requests, : pages.shape[1]] = pages[chunk.requests]
        return table

    def _no_pages(self, requests: int) -> Tensor:
        return self._identity.new_zeros((requests, self._identity.shape[1]))
