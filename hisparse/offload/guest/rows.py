"""A `RowCache` inside another engine: its pages lie in the engine's pool, and its steps in fixed buffers.

Call `apply`, `begin` and `end` around each forward pass. Between them each layer calls `write`, and then
`select` on `decodes`, or `read_pages`. Outside a step those touch no row, so dummy passes are harmless.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hisparse.errors import LayoutError, RequestError
from hisparse.kernels.rows.backend import row_kernels_for
from hisparse.kernels.rows.batch import Lengths, Segments, Tokens
from hisparse.kernels.rows.resolve import COUNTERS, Resolved
from hisparse.kernels.rows.sources import Staging
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import PAGE_ROWS
from hisparse.memory.device import upload
from hisparse.offload.batch import Batch, Chunk, new_row_fields, new_rows_in
from hisparse.offload.buffers import Buffers
from hisparse.offload.geometry import Geometry
from hisparse.offload.guest.blocks import tables_per_block
from hisparse.offload.guest.orders import Member
from hisparse.offload.host_rows import HostRows
from hisparse.offload.launches import RepeatedLaunches
from hisparse.offload.rows import RowCache
from hisparse.offload.settings import MAX_TOKENS
from hisparse.offload.tables import table_shapes
from hisparse.transport.mover import warm_copy
from hisparse.transport.ring import warm_checksum
from hisparse.units import ceil_div, round_up

_SHAPES = (1, 4, 5, 17, 64)  # A batch size for each way in which resolve and the fetch are launched.
_KEPT_VIEWS = 64


class GuestRows(RowCache):
    """The engine writes each layer's new rows to `outbox`, at their tokens' numbers.

    `fixed_bytes` is what it takes of the GPU outside the pool. With `graphs`, a batch of decodes begins by
    replaying one, which pays if the engine keeps its `Lengths` in the same tensors from step to step.
    """

    def __init__(
        self,
        geometry: Geometry,
        host: HostRows,
        step_tokens: int,
        device: torch.device,
        writes_host: bool = True,
        graphs: bool = False,
    ) -> None:
        lines, groups, format = (
            geometry.settings.max_requests,
            len(geometry.layout.groups),
            geometry.layout.row_format,
        )
        self.fixed_bytes = 0
        self.parts = 1  # The history's blocks in one block of the pool.

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            tensor = torch.zeros(shape, dtype=dtype, device=device)
            self.fixed_bytes += tensor.nbytes
            return tensor

        def store(rows: int) -> RowStore:
            pages = zeros(ceil_div(rows, PAGE_ROWS), 1, format.page_bytes(PAGE_ROWS), dtype=torch.uint8)
            return RowStore(pages, format, PAGE_ROWS)

        buffers = Buffers(
            tables=zeros(sum(count * width for count, width in table_shapes(geometry).values())),
            counters=zeros(groups, lines, len(COUNTERS), dtype=torch.int64),
            staging=store(geometry.staging_rows),
            position_of=zeros(groups, lines, geometry.hot_slots),
            age=zeros(groups, lines, geometry.hot_slots),
            clock=zeros(groups, lines),
        )
        super().__init__(geometry, buffers, host, row_kernels_for(device), writes_host)
        self.outbox = store(step_tokens)
        self._by_request = zeros(len(Segments._fields), round_up(lines, 4))
        self._by_token = zeros(
            len(Tokens._fields) + new_row_fields(geometry.layout), round_up(step_tokens, 4)
        )
        self._in_order = super()._numbers(max(step_tokens, self.staging.rows))
        self._step_tokens, self._graphs = step_tokens, graphs
        self._views: dict[tuple[int, int], Batch] = {}
        self._members: tuple[Sequence[int], ...] = ()  # The last step's lines and held tokens.
        self._uploaded_members = zeros(lines, 2)
        self.fixed_bytes += self._in_order.nbytes
        self.step: Batch | None = None
        self.step_decodes = (0, 0)  # Requests and tokens.
        self.page_table = zeros(0, 0)  # Of the step's prompts: into the staging buffer, or else the pool.
        self.identity = zeros(1, 0)  # A page table under which a slot is its own address.
        self._selections: Tensor | None = None
        self._clear()

    def bind_pool(self, pool: Tensor) -> None:
        """Takes the engine's pool as uint8 [blocks, bytes]. Graphs outlive a change of its length."""
        if not pool.is_contiguous():
            raise LayoutError(f"the pool's blocks must be contiguous, but the strides are {pool.stride()}")
        layout, self.pool = self.geometry.layout, pool
        self._repeated = RepeatedLaunches(self.device)
        # Graphs keep the table, and are captured with the largest pool.
        if self.identity.shape[1] < (width := max(len(pool), len(self.staging.pages))):
            self.identity = super()._numbers(width)[None]
        tables = pool.view(torch.int32).view(
            -1, pool.shape[1] // 4 // tables_per_block(layout, pool.shape[1])
        )
        self.bind(pool, tables[:, : len(layout.groups) * PAGE_ROWS].unflatten(1, (-1, PAGE_ROWS)))

    def blocks(self, of_history: bool) -> Tensor:
        """The pool as a group numbers it."""
        return self.pool.view(len(self.pool) * (self.parts if of_history else 1), -1)

    def begin(self, members: Sequence[Member], decodes: int, lengths: Lengths) -> None:
        """The first `decodes` members read through their hot buffers. That number may count padding."""
        lines, counts, ends, held = zip(*members, strict=True)
        count, total, queries = len(lines), sum(counts), self.geometry.settings.max_queries
        if max(counts[:decodes], default=1) > queries or not all(counts):
            raise RequestError(f"a request needs a token in a step, and a decode may have at most {queries}")
        if (lines, held) != self._members:
            pairs, self._members = np.array([lines, held], dtype=np.int32).T.copy(), (lines, held)
            upload(pairs, self.device, self._uploaded_members[:count])
        chunks, staging = self.plan(
            lines, counts, ends, [True] * decodes + [False] * (count - decodes), paged=True
        )
        chunks = [chunk._replace(queries=queries) if chunk.queries else chunk for chunk in chunks]
        view = self._view(count, total)
        batch = self.step = Batch(view.segments, view.tokens, view.new_rows, chunks, staging)
        self.step_decodes = decodes, sum(counts[:decodes])
        # N-gram drafts give uneven batches, whose shapes are too many to capture.
        if self._graphs and decodes >= count and total == count * counts[0]:
            places = [(column.data_ptr(), column.stride()) for column in lengths]
            self._repeated.run(
                (count, total, chunks[0].spilled, *places), partial(self._prepare, batch, lengths)
            )
        else:
            self._prepare(batch, lengths)
        if decodes < count:
            self.page_table = self._prompts_pages(batch, self.geometry.layout.pages(max(ends[decodes:])))

    def end(self) -> None:
        if self.step is not None:
            self.step = None
            self._clear()

    def write(self, layer: int, tokens: int) -> None:
        """Sends the outbox to the layer's pages and to the host."""
        self.append(self._view(0, tokens), layer, self.outbox)

    def decodes(self, requests: int, tokens: int) -> Batch:
        """The first requests of any step, padding included, for `select`."""
        if tokens > requests * self.geometry.settings.max_queries:
            raise RequestError(f"{tokens} tokens are too many for a decode of {requests} requests")
        view, step = self._view(requests, tokens), self.step
        if step and step.staging and not any(chunk.spilled for chunk in step.chunks if chunk.queries):
            # They share this step with prompts, and cannot miss.
            resident = view.chunks[0]._replace(spilled=False)
            return Batch(view.segments, view.tokens, view.new_rows, [resident], step.staging)
        return view

    def read_pages(
        self, layer: int, rows: Tensor, prompts: slice, again: bool = False
    ) -> Iterator[tuple[slice, RowStore, Tensor]]:
        """Yields runs of the requests that are `prompts`, a store, and a table [requests, pages] into it.

        Of a history there, only the selected `rows` [all tokens, k] are valid, until the next run is taken.
        `again` says that the last call was for the same, so that a lone run need not be staged twice.
        """
        pages, batch = self.layers[layer].pages, self.step
        if batch is None:
            yield prompts, pages, rows.new_zeros((prompts.stop, self.geometry.table_pages))
            return
        staged = [chunk for chunk in batch.chunks if chunk.spilled and not chunk.queries]
        for chunk in batch.chunks:
            if again and staged == [chunk]:
                yield chunk.requests, self.staging, self.page_table
            elif chunk in staged:
                self.stage(batch, chunk, layer, rows[chunk.tokens], self.outbox)
                yield chunk.requests, self.staging, self.page_table
            elif not chunk.queries:
                yield chunk.requests, pages, self.page_table

    def keep_selections(self) -> None:
        """From now on `select` also copies its rows, for `selected`."""
        layout, tokens = self.geometry.layout, self._by_request.shape[1] * self.geometry.settings.max_queries
        self._selections = self._by_token.new_zeros((len(layout.groups), tokens, layout.top_k))
        self.fixed_bytes += self._selections.nbytes

    def selected(self, request: int) -> tuple[int, Tensor]:
        """The position of a decode's first token in this step, and its rows [groups, k]. It waits."""
        assert self.step and self._selections is not None
        token = int(self.step.segments.first_token[request])
        rows = self._visible(self.step, slice(token, token + 1), min(self.layers), self._selections[:, token])
        return int(self.step.tokens.position[token]), rows.clamp_min_(-1)

    def warm(self) -> None:
        """Launches every kernel in every shape, on no row, so that none is compiled while requests wait."""
        settings, groups = self.geometry.settings, reversed(self.geometry.layout.groups.items())
        for layer in {(len(layers), self.layers[group].run): group for group, layers in groups}.values():
            for requests in {min(size, settings.max_requests, self._step_tokens) for size in _SHAPES}:
                none = self._in_order.new_full((requests, self.geometry.layout.top_k), -1)
                batch = self.decodes(requests, requests)
                self.place(batch)
                self.select(batch, layer, none)
                if self.stores[layer].layers > 1:
                    self.select_for_first(batch, layer, none)[1]()
            self.write(layer, 1)
            chunk = Chunk(slice(0, 1), slice(0, 1), 0, spilled=True, rows=PAGE_ROWS)
            self.stage(replace(batch, staging=Staging(none[0], none[0])), chunk, layer, none[:1], self.outbox)
        self._describe(1, 0, Lengths(*[self._in_order.new_zeros(2)] * 3))
        self.forget(self._in_order[:1], self._in_order.new_full((1,), MAX_TOKENS))
        for stores in (self.host.stores, self.stores):
            self.copy_pages(stores, np.full(1, -1), self.stores, np.full(1, -1))
        self.meter.warm()
        warm_copy(self.host.memory.tensor, self.pool.view(-1))
        warm_checksum(self.device)

    def _find(self, batch: Batch, chunk: Chunk, group: int, rows: Tensor) -> Resolved:
        if self._selections is not None:
            self._selections[self.layers[group].group, chunk.tokens][: len(rows)] = rows
        return super()._find(batch, chunk, group, rows)

    def _view(self, requests: int, tokens: int) -> Batch:
        """The fixed buffers, as a batch of decodes. Slicing them anew for each layer would be slow."""
        if (requests, tokens) not in self._views:
            if len(self._views) == _KEPT_VIEWS:
                self._views.clear()
            line, start, position = self._by_token[:3, :tokens].unbind()
            self._views[requests, tokens] = Batch(
                Segments(*self._by_request[:, :requests].unbind()),
                Tokens(line, position, start),
                new_rows_in(self._by_token[3:, :tokens], self._runs),
                [Chunk(slice(None), slice(None), self.geometry.settings.max_queries, spilled=True)],
                staging=None,
            )
        return self._views[requests, tokens]

    def _prepare(self, batch: Batch, lengths: Lengths) -> None:
        self._describe(batch.segments.line.shape[0], batch.tokens.line.shape[0], lengths)
        if self.geometry.settings.max_queries > 1:  # The rows of rejected drafts will be written again.
            self.forget(batch.segments.line, batch.segments.start)
        self.place(batch)

    def _describe(self, requests: int, tokens: int, lengths: Lengths) -> None:
        whole, members = self._view(self._by_request.shape[1], self._step_tokens), self._uploaded_members
        self.kernels.describe(lengths, members[:requests], tokens, whole.segments, whole.tokens)

    def _numbers(self, count: int) -> Tensor:
        return self._in_order[:count]

    def _clear(self) -> None:
        """Makes every request and token padding. Any line will do for such a token."""
        self._by_request.zero_()
        self._by_token[1:].fill_(-1)

    def _prompts_pages(self, batch: Batch, width: int) -> Tensor:
        assert batch.staging
        table = batch.segments.line.new_zeros((len(batch.segments.line), width))
        for requests, _, queries, spilled, _ in batch.chunks:
            if spilled and not queries:
                first = batch.staging.base[batch.segments.first_token[requests]] // PAGE_ROWS
                table[requests] = (first[:, None] + self._numbers(width)).clamp_max_(
                    len(self.staging.pages) - 1
                )
            elif not queries:
                table[requests] = self.tables.resident[batch.segments.line[requests], :width].clamp_min_(0)
        return table
