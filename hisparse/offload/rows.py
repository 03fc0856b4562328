"""The part that moves rows, on each rank. It decides nothing: a `Placement` says where pages lie.

A selection's route is `select`, then `read`. No method waits for the device, and those of a decode read only
their batch's tensors, so a CUDA graph can capture them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hisparse.kernels.rows.backend import RowKernels
from hisparse.kernels.rows.copy import FEW_PROGRAMS
from hisparse.kernels.rows.paging import ListedRows, PagedRows, translate
from hisparse.kernels.rows.resolve import HotState, PageTables, Resolved, ResolveMode
from hisparse.kernels.rows.sources import Sources, Staging
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import PAGE_ROWS
from hisparse.memory.device import upload
from hisparse.offload.batch import Batch, Chunk, Part
from hisparse.offload.buffers import Buffers, page_stores, table_views
from hisparse.offload.geometry import Geometry
from hisparse.offload.host_rows import HostRows
from hisparse.offload.lane import Lane
from hisparse.offload.meter import Meter
from hisparse.offload.placement import Placement
from hisparse.offload.staging import Reader, plan_chunks
from hisparse.units import ceil_div

_PAGES_AT_ONCE = 4096


class LayerRows(NamedTuple):
    group: int  # Its place among the groups.
    run: int  # And that of its ratio among the layout's runs.
    mode: ResolveMode  # For a read by one query.
    pages: RowStore
    host: RowStore | None  # None if nothing can be offloaded.


class RowCache:
    """Of several ranks that share one host pool, only one `writes_host`."""

    def __init__(
        self,
        geometry: Geometry,
        buffers: Buffers,
        host: HostRows,
        kernels: RowKernels,
        writes_host: bool = True,
    ) -> None:
        self.geometry, self.host, self.kernels = geometry, host, kernels
        self.device, self.staging = buffers.tables.device, buffers.staging
        self.tables: PageTables = table_views(geometry, buffers.tables.fill_(-1))
        self.meter = Meter(geometry.layout, buffers.counters.zero_(), verifies=geometry.verified_rows > 0)
        self.fetches = geometry.offloads and host.pages > 0
        self.fetch_programs = FEW_PROGRAMS
        self._buffers, self.writes_host, self._runs = buffers, writes_host, geometry.layout.ratio_runs
        self._resident_pages: dict[int, int] = {}  # By line.

    def bind(self, pages: Tensor, slot_of: Tensor) -> None:
        """Takes the GPU's pages as uint8 [pages, bytes], and the blocks' slot tables."""
        buffers, groups = self._buffers, self.geometry.layout.groups
        self.stores = page_stores(self.geometry.layout, pages)
        self.hot = HotState(slot_of, buffers.position_of, buffers.age, buffers.clock, buffers.counters)
        self.layers: dict[int, LayerRows] = {}
        self._hot: dict[int, HotState] = {}  # By group.
        self._hot_runs: list[tuple[HotState, ResolveMode]] = []
        for run, (ratio, places) in enumerate(self._runs):
            rows = self.geometry.layout.page_tokens // ratio
            mode = ResolveMode(ratio, 1, self.geometry.settings.policy == "decayed", True, rows)
            slots = ceil_div(self.geometry.hot_slots * rows, PAGE_ROWS)
            self._hot_runs.append((self.hot.cut(places, slots), mode))
            for index, group in [*enumerate(groups)][places]:
                self._hot[group] = self.hot.cut(slice(index, index + 1), slots)
                for place, layer in enumerate(groups[group]):
                    host = self.host.stores[group].layer(place) if self.fetches else None
                    self.layers[layer] = LayerRows(index, run, mode, self.stores[group].layer(place), host)

    def apply(self, placement: Placement | None) -> None:
        if placement is None:
            return
        if len(placement.cells):
            self._buffers.tables[upload(placement.cells, self.device)] = upload(placement.values, self.device)
        self._resident_pages |= placement.resident
        if len(placement.emptied_lines):
            self.hot.position_of.index_fill_(1, upload(placement.emptied_lines, self.device), -1)
        if len(placement.emptied_blocks):
            # Stamps left by an earlier owner would make miss counts depend on the past.
            self.hot.slot_of.index_fill_(0, upload(placement.emptied_blocks, self.device), 0)
        if placement.fills:
            self.load(*np.concatenate([fill.from_host for fill in placement.fills], axis=1))
        for fill in placement.fills:
            self.copy_pages(self.stores, fill.from_device[0], self.stores, fill.from_device[1])

    def load(self, host_pages: np.ndarray, device_pages: np.ndarray) -> None:
        self.meter.pages_in += len(host_pages)
        self.copy_pages(self.host.stores, host_pages, self.stores, device_pages)

    def copy_pages(
        self,
        source: dict[int, RowStore],
        source_pages: np.ndarray,
        target: dict[int, RowStore],
        target_pages: np.ndarray,
    ) -> None:
        """Copies whole pages of every group."""
        for first in range(0, len(source_pages), _PAGES_AT_ONCE):
            pages = np.stack([side[first : first + _PAGES_AT_ONCE] for side in (source_pages, target_pages)])
            for ratio, places in self._runs:
                rows = self.geometry.layout.page_tokens // ratio
                slots = pages[..., None].astype(np.int32) * rows + np.arange(rows, dtype=np.int32)
                sources, targets = upload(slots.reshape(2, -1), self.device)
                for group in [*source][places]:
                    self.kernels.copy_rows(source[group], target[group], sources, targets)

    def plan(
        self,
        lines: Sequence[int],
        counts: Sequence[int],
        ends: Sequence[int],
        decodes: Sequence[bool],
        paged: bool = False,
    ) -> tuple[list[Chunk], Staging | None]:
        """Cuts a batch into chunks, given each request's line, new tokens, length after them, and kind."""
        layout, resident = self.geometry.layout, self._resident_pages
        page, ratio = layout.page_tokens, layout.ratio
        spilled = [
            self.fetches and resident.get(line, 0) * page < end for line, end in zip(lines, ends, strict=True)
        ]
        if all(decodes):
            return [Chunk(slice(None), slice(None), max(counts, default=1), any(spilled))], None
        readers = map(Reader, counts, [end // ratio for end in ends], decodes, spilled)
        return plan_chunks(self.geometry, [*readers], self.device, paged)

    def place(self, batch: Batch) -> None:
        """Finds the slots of a step's new rows. A decode's row of a spilled page goes into its hot buffer."""
        tables = self.tables
        for new, (hot, mode) in zip(batch.new_rows, self._hot_runs, strict=True):
            self.kernels.new_slots(
                batch.tokens, tables.resident, tables.host, mode.ratio, new, mode.page_rows
            )
            for requests, tokens, queries, spilled, _ in batch.chunks:
                if queries and spilled:
                    segments, writing = (
                        batch.segments.cut(requests),
                        mode._replace(queries=queries, reading=False),
                    )
                    found = self.kernels.resolve(new.numbers[tokens, None], segments, tables, hot, writing)
                    new.device[:, tokens] = found.slots[..., 0]

    def forget(self, lines: Tensor, kept_tokens: Tensor) -> None:
        """Drops the hot rows of rejected drafts. Both are int32 [requests]."""
        for hot, mode in self._hot_runs:
            self.kernels.forget(hot.position_of, self.tables.borrowed, lines, kept_tokens, mode.ratio)

    def append(self, batch: Batch, layer: int, rows: Tensor | RowStore) -> None:
        """Stores a layer's new rows on the GPU and the host: values [tokens, elements], or packed ones."""
        group, run, _, pages, host = self.layers[layer]
        new = batch.new_rows[run]
        mirror = (host, new.host) if host and self.writes_host else None
        self.kernels.append(rows, (pages, new.device[group - self._runs[run][1].start]), mirror)

    def select(self, batch: Batch, group: int, rows: Tensor) -> Tensor:
        """Takes a group's selected `rows` [tokens, k], fetches what decodes miss, and returns entries.

        An entry is a slot for a decode, and otherwise a row. One that its token cannot see yet becomes -1.
        """
        entries = [
            self._resolve(batch, chunk, group, rows[chunk.tokens])
            if chunk.queries
            else self._visible(batch, chunk.tokens, group, rows[chunk.tokens])
            for chunk in batch.chunks
        ]
        return entries[0] if len(entries) == 1 else torch.cat(entries)

    def select_beside(
        self,
        batch: Batch,
        group: int,
        parts: Iterable[tuple[slice, Lane]],
        score: Callable[[slice], Tensor],
        choose: Callable[[Tensor, slice], Tensor],
    ) -> Tensor:
        """`select` for equally long decodes, in parts, whose entries are valid once their lanes are joined.

        The tokens of each part's requests are scored on the current stream. Their top-k, resolve and fetch
        run in its lane, beside whatever comes next. Where nothing is ever offloaded, `choose` gives slots.
        """
        count, queries = len(batch.tokens.line), batch.chunks[0].queries
        each = count // len(batch.segments.line)
        entries = torch.empty((count, self.geometry.layout.top_k), dtype=torch.int32, device=self.device)
        for part, lane in parts:
            scores = score(tokens := slice(part.start * each, part.stop * each))
            with lane.fork(scores, entries):
                found = choose(scores, tokens)
                if self.geometry.offloads:
                    found = self._resolve(
                        batch, Chunk(part, tokens, queries, True), group, found, lane.in_line
                    )
                if len(found) == count:
                    entries = found
                else:
                    entries[tokens] = found
        return entries

    def select_for_first(self, batch: Batch, group: int, rows: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """`select` for decodes of a group of layers, which fetches the first layer's rows alone.

        The function that it returns fetches the others', on whichever stream is current then.
        """
        (chunk,), rows = batch.chunks, rows.contiguous()
        assert batch.may_miss(chunk)
        host, pages = self.host.stores[group], self.stores[group]
        with self.meter.waiting(group, True):
            slots, *fetch = self._find(batch, chunk, group, rows)
            self._fetch(host.layer(0), pages.layer(0), fetch, follows_resolve=True)

        def fetch_others() -> None:
            self._fetch(host.cut(slice(1, None)), pages.cut(slice(1, None)), fetch, follows_resolve=False)
            self._verify(batch, chunk, group, rows, slots[0])

        return slots[0], fetch_others

    def read(self, batch: Batch, layer: int, entries: Tensor) -> Iterator[Part]:
        """A layer's selected rows on the device, chunk by chunk. The next may overwrite the last."""
        pages = self.layers[layer].pages
        for chunk in batch.chunks:
            tokens, own = slice(*chunk.tokens.indices(len(entries))[:2]), entries[chunk.tokens]
            if chunk.queries:
                yield Part(tokens, pages, own)
            elif chunk.spilled:
                yield Part(tokens, self.staging, self.stage(batch, chunk, layer, own))
            else:
                line = batch.tokens.line[tokens]
                yield Part(tokens, pages, translate(self.tables.resident, line, own, pages.page_rows))

    def stage(
        self, batch: Batch, chunk: Chunk, layer: int, rows: Tensor, new: RowStore | None = None
    ) -> Tensor:
        """Copies a chunk's selected rows to the staging buffer, and returns their slots there.

        Only those come from the host that are neither resident nor in `new`, which has this step's rows.
        """
        slots, sources = self.find_sources(batch, chunk, layer, rows, bool(new))
        self.fill_staging(layer, sources, new)
        return slots

    def find_sources(
        self, batch: Batch, chunk: Chunk, layer: int, rows: Tensor, from_step: bool
    ) -> tuple[Tensor, Sources]:
        places, mode = (batch.tokens, batch.staging, chunk.rows), self.layers[layer].mode
        return self.kernels.find_sources(rows, chunk.tokens.start, *places, self.tables, mode, from_step)

    def fill_staging(self, layer: int, sources: Sources, new: RowStore | None) -> None:
        *_, pages, host = self.layers[layer]
        assert host
        for store, found in zip((pages, host, new), sources, strict=True):
            if store:
                self.kernels.copy_rows(store, self.staging, found, self._numbers(found.shape[0]))
        self.meter.count_staged(sources.host)

    def _resolve(self, batch: Batch, chunk: Chunk, group: int, rows: Tensor, in_line: bool = True) -> Tensor:
        if not self.fetches:
            visible, page_rows = self._visible(batch, chunk.tokens, group, rows), self.stores[group].page_rows
            return translate(self.tables.resident, batch.tokens.line[chunk.tokens], visible, page_rows)
        rows = rows.contiguous()
        with self.meter.waiting(group, in_line):
            slots, *fetch = self._find(batch, chunk, group, rows)
            if batch.may_miss(chunk):
                self._fetch(self.host.stores[group], self.stores[group], fetch, follows_resolve=True)
        self._verify(batch, chunk, group, rows, slots[0])
        return slots[0]

    def _find(self, batch: Batch, chunk: Chunk, group: int, rows: Tensor) -> Resolved:
        segments, mode = batch.segments.cut(chunk.requests), self.layers[group].mode
        mode = mode._replace(queries=chunk.queries)
        return self.kernels.resolve(
            rows, segments, self.tables, self._hot[group], mode, batch.may_miss(chunk)
        )

    def _fetch(self, host: RowStore, pages: RowStore, lists: list[Tensor], follows_resolve: bool) -> None:
        self.kernels.copy_rows(host, pages, *lists, follows_resolve=follows_resolve, few=self.fetch_programs)

    def _verify(self, batch: Batch, chunk: Chunk, group: int, rows: Tensor, slots: Tensor) -> None:
        if samples := self.geometry.verified_rows:
            for layer in self.geometry.layout.groups[group]:
                _, _, mode, pages, host = self.layers[layer]
                assert host
                found = ListedRows(pages.comparable(), slots)
                copies = PagedRows(host.comparable(), self.tables.host, mode.ratio)
                self.kernels.verify(
                    rows, batch.tokens.cut(chunk.tokens), found, copies, samples, self.meter.verdicts
                )

    def _visible(self, batch: Batch, tokens: slice, layer: int, rows: Tensor) -> Tensor:
        seen = (batch.tokens.position[tokens] + 1) // self.layers[layer].mode.ratio
        return torch.where(rows < seen[:, None], rows, -1).contiguous()

    def _numbers(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)
