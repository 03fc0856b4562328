"""Reads for an attention kernel that takes a whole step at once, and whose bits depend on the step's shape.

Such a kernel reads one store, but a step's rows may lie in the pool and in the staging buffer. So it makes
a *pass* over all tokens for each store, in which the others' tokens read page 0 and their output is dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hisparse.kernels.rows.copy import FEW_PROGRAMS
from hisparse.kernels.rows.sources import Sources
from hisparse.kernels.rows.store import RowStore
from hisparse.offload.batch import Batch, Chunk
from hisparse.offload.guest.rows import GuestRows
from hisparse.offload.lane import Lane


class Pass(NamedTuple):
    store: RowStore
    table: Tensor  # [requests, pages] into the store, or [1, pages] for all.
    entries: Tensor  # [tokens, k]: places in their requests' tables.
    tokens: slice  # No output is kept outside them.


class _Readers(NamedTuple):
    """The chunks that read one store. It is the staging buffer if the last chunk has `sources`."""

    chunks: list[Chunk]
    sources: Sources | None = None


class Passes:
    """A layer calls `write`, `join`, `select` if it is its group's first, `attend`, and `fetch_ahead`."""

    def __init__(self, rows: GuestRows) -> None:
        self._rows = rows
        rows.fetch_programs = 2 * FEW_PROGRAMS  # No scan runs beside these fetches.
        self._entries = torch.empty(0)
        self._readers: list[_Readers] = []  # Empty if all are decodes.
        self._requests = 0
        self._lane = Lane(rows.device, urgent=True)
        self._fetch_others: Callable[[], None] | None = None

    @property
    def is_alike(self) -> bool:
        """Whether the group's layers each make one pass, with the same table and entries."""
        return not self._readers

    def write(self, layer: int, tokens: int) -> None:
        """Sends the outbox on, beside whatever the engine does until `join`."""
        with self._lane.fork():
            self._rows.write(layer, tokens)

    def join(self) -> None:
        self._lane.join()

    def select(self, group: int, selected: Tensor, requests: int, decodes: bool, ahead: bool = False) -> None:
        """Outside a step, the engine says whether the pass is shaped as one of `decodes`.

        With `ahead`, a batch of decodes leaves the rows of the group's later layers to `fetch_ahead`.
        """
        rows, step, self._requests, self._fetch_others = self._rows, self._rows.step, requests, None
        if step and step.staging:
            self._entries = rows.select(step, group, selected)
            self._readers = self._plan(step, group)
        elif step or decodes:
            batch, self._readers = rows.decodes(requests, len(selected)), []
            if ahead and rows.stores[group].layers > 1:
                self._entries, self._fetch_others = rows.select_for_first(batch, group, selected)
            else:
                self._entries = rows.select(batch, group, selected)
        else:
            self._entries, self._readers = selected, [_Readers([])]

    def attend(self, layer: int, kernel: Callable[[Pass], Tensor]) -> Tensor:
        """Joins the outputs [tokens, ...] of `kernel`, which may write them all to one buffer."""
        if not self._readers:
            pages = self._rows.layers[layer].pages
            return kernel(Pass(pages, self._rows.identity, self._entries, slice(0, len(self._entries))))
        output = kernel(self._prepare(layer, self._readers[0]))
        output = output.clone() if self._readers[1:] else output
        for readers in self._readers[1:]:
            one = self._prepare(layer, readers)
            output[one.tokens] = kernel(one)[one.tokens]
        return output

    def fetch_ahead(self, layer: int) -> None:
        """Call it as the layer's experts begin. Attention would wait for the multiprocessors of the fetch."""
        if self._fetch_others and layer in self._rows.stores:
            with self._lane.fork():
                self._fetch_others()

    def _plan(self, step: Batch, group: int) -> list[_Readers]:
        """Decodes that would have the pool to themselves join the first staged prompts, if there is room."""
        rows, direct, plan = self._rows, [], []
        for chunk in step.chunks:
            if chunk.queries or not chunk.spilled:
                direct.append(chunk)
            else:
                _, found = rows.find_sources(step, chunk, group, self._entries[chunk.tokens], from_step=True)
                plan.append(_Readers([chunk], found))
        if plan and len(direct) == 1 and direct[0].queries:
            (prompts,), sources = plan[0]
            if prompts.rows + self._entries[direct[0].tokens].numel() <= rows.staging.rows:
                return [_Readers([direct[0], prompts], sources), *plan[1:]]
        return [_Readers(direct), *plan] if direct else plan

    def _prepare(self, layer: int, readers: _Readers) -> Pass:
        rows, entries, (chunks, sources) = self._rows, self._entries, readers
        table, pages = rows.identity.new_zeros((self._requests, rows.identity.shape[1])), rows.page_table
        for chunk in chunks:
            if chunk.queries:
                table[chunk.requests] = rows.identity
            else:
                table[chunk.requests, : pages.shape[1]] = pages[chunk.requests]
        tokens = slice(chunks[0].tokens.start, chunks[-1].tokens.stop) if chunks else slice(0, len(entries))
        if not sources:
            return Pass(rows.layers[layer].pages, table, entries, tokens)
        rows.fill_staging(layer, sources, rows.outbox)
        if chunks[0].queries:
            slots, first = entries[chunks[0].tokens], chunks[1].rows
            places = torch.arange(first, first + slots.numel(), dtype=torch.int32, device=rows.device)
            rows.kernels.copy_rows(rows.layers[layer].pages, rows.staging, slots.flatten(), places)
            entries = torch.cat([places.view_as(slots).masked_fill_(slots < 0, -1), entries[len(slots) :]])
        return Pass(rows.staging, table, entries, tokens)
