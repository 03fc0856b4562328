"""One layer's caches: what a model writes and reads during a step."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from hisparse.cache.overlap import micro_batches
from hisparse.cache.pools import Pools
from hisparse.cache.step import FIELD_WORDS, Step
from hisparse.cache.stepper import NO_RING
from hisparse.errors import HisparseError, LayoutError, RequestError
from hisparse.kernels.attention.sparse import Window
from hisparse.kernels.backend import Kernels
from hisparse.kernels.rows import codec
from hisparse.kernels.rows.paging import PagedRows
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.formats import RowFormat
from hisparse.layout.layout import PAGE_ROWS, LayerLayout
from hisparse.offload.batch import Part

T = TypeVar("T")
_MAX_SCORES = 1 << 26  # Scores held at once, so that a long prefill needs bounded memory.


class Selection(NamedTuple):
    """The rows that a step reads in one selection group. Every layer of the group reads through it."""

    step: Step
    group: int
    entries: Tensor  # int32 [tokens, k]
    resolved: bool  # All entries are device slots. Otherwise only those of decodes are.


class LayerCache:
    """Get one from `KVManager.layer`. In a step, write a layer's rows before selecting or reading them.

    No method waits for the device, so those of a decode step can be captured in a CUDA graph.
    """

    def __init__(self, pools: Pools, layer: LayerLayout, kernels: Kernels) -> None:
        layout = pools.geometry.layout
        self.layout = layer
        self.kernels = kernels
        self.max_tokens = pools.geometry.settings.max_tokens
        self._pools, self._rows = pools, pools.rows
        self._blocks = pools.arena.block_store(layer)
        holder = next(other for other in layout.layers if other.index == layer.store)
        self._keys = pools.arena.block_store(holder) if layer.selects else None
        self._group = holder.group  # Whose hot buffer it reads.
        self._window = None
        if layout.window_tokens:
            pages = pools.lines.windows[layout.layers.index(layer)][:, None]
            self._window = RowStore(pages, layout.window_format, pools.geometry.window_ring)

    @property
    def compressor_state(self) -> Tensor:
        """float32 [max_requests, ring, width]: the recent tokens that the compressor has yet to pool."""
        return self._has(self._pools.lines.rings.get(self.layout.index), "compressor")

    @property
    def key_compressor_state(self) -> Tensor:
        return self._has(self._pools.lines.key_rings.get(self.layout.index), "indexer compressor")

    @property
    def history(self) -> PagedRows:
        """All rows of a layer that does not select among them."""
        store = self._has(None if self.layout.offloadable else self._blocks, "history that is read whole")
        return PagedRows(store, self._rows.tables.blocks, self.layout.ratio)

    @property
    def keys(self) -> PagedRows:
        """The indexer keys that a selecting layer scores: its own, or those of the layer it borrows from."""
        return PagedRows(self._has(self._keys, "indexer keys"), self._rows.tables.blocks, self.layout.ratio)

    def append(self, step: Step, rows: Tensor) -> None:
        """Stores `rows`: values [tokens, elements], or packed rows as uint8 [tokens, row bytes].

        Only the rows of tokens that close a group are read.
        """
        step.check(self._pools)
        if self.layout.offloadable:
            format = self._pools.geometry.layout.row_format
            self._rows.append(step, self.layout.index, self._values_or_store(step, rows, format))
        else:
            self._append_to_blocks(step, rows, self._has(self._blocks, "history"))

    def append_keys(self, step: Step, keys: Tensor) -> None:
        """Stores indexer keys, as `append` stores rows."""
        step.check(self._pools)
        self._has(self._blocks, "indexer keys of its own")
        self._append_to_blocks(step, keys, self.keys.store)

    def append_window(self, step: Step, rows: Tensor) -> Window:
        """Stores each token's window row, and returns the windows that the step's tokens see."""
        step.check(self._pools)
        ring, scratch = self._has(self._window, "window"), step.window_scratch
        tokens = self._pools.geometry.layout.window_tokens
        if scratch is None:
            self._store(step, rows, ring, step.window_slots)
            return Window(ring, step.window_base, ring.page_rows, tokens)
        store = RowStore.empty(ring.format, scratch.rows, ring.page_rows, self._pools.device)
        self._store(step, rows, store, step.window_slots)
        self.kernels.copy_rows(ring, store, *scratch.restore)
        try:
            self.kernels.copy_rows(store, ring, *scratch.save)
            return Window(store, step.window_base, NO_RING, tokens)
        except BaseException as error:  # The call cannot be made again: the earlier rows have left the ring.
            self._pools.guard.fail(error)
            raise

    def select_top_k(
        self, step: Step, queries: Tensor, weights: Tensor, background: bool = False
    ) -> Selection:
        """Selects the rows whose keys score best: the sum over heads of weight x max(0, query . key).

        `queries` is [tokens, heads, key elements] and `weights` [tokens, heads]. With `background`, a decode
        step chooses and fetches on a stream of its own, beside whatever is launched before `read`.
        """
        step.check(self._pools)
        pools, ratio, keys, count = self._pools, self.layout.ratio, self.keys, step.shape.tokens
        self._readable(keys.store.format)
        heads = queries.shape[1] if queries.dim() == 3 else 1
        self._check(queries, "queries", count, heads, keys.store.format.elements)
        self._check(weights, "weights", count, heads)
        # With nothing to resolve, top-k translates its result on the way out.
        translates = not pools.geometry.offloads and keys.store.page_rows == PAGE_ROWS
        table = pools.rows.tables.resident if translates else None
        # Pieces that start on whole vectors share their compiled kernels.
        k, piece = pools.geometry.layout.top_k, max(_MAX_SCORES // step.history_rows & -FIELD_WORDS, 1)

        def score(part: slice) -> Tensor:
            return self.kernels.scores(
                queries[part], weights[part], keys, step.tokens.cut(part), step.history_rows
            )

        def choose(scores: Tensor, part: slice) -> Tensor:
            return self.kernels.top_k(scores, step.tokens.cut(part), ratio, k, table)

        step.await_fetches()
        background &= pools.geometry.offloads or translates
        if not (background and step.fetch_lanes and step.shape.queries == 1 and count <= piece):
            parts = (slice(first, first + piece) for first in range(0, count, piece))
            found = [choose(score(part), part) for part in parts]
            entries = found[0] if len(found) == 1 else torch.cat(found)
            return self.select(step, entries) if table is None else self._selection(step, entries, True)
        parts_and_lanes = zip(chain(*micro_batches(count)), step.fetch_lanes, strict=False)
        try:
            entries = self._rows.select_beside(step, self.layout.store, parts_and_lanes, score, choose)
            return self._selection(step, entries, True, background=True)
        except BaseException as error:
            self._selecting_failed(step, error)
            raise

    def select(self, step: Step, rows: Tensor) -> Selection:
        """Selects `rows`, int32 [tokens, top-k], for the whole group; decodes fetch their misses here.

        A negative entry is no row, and neither is one that its token cannot see yet.
        """
        step.check(self._pools)
        self._has(self.layout.selects or None, "selection of its own")
        self._check(rows, "selected rows", step.shape.tokens, self._pools.geometry.layout.top_k)
        if rows.dtype != torch.int32:
            raise LayoutError(f"selected rows must be int32, not {rows.dtype}")
        step.await_fetches()
        try:
            return self._selection(step, self._rows.select(step, self.layout.store, rows), step.is_decode)
        except BaseException as error:
            self._selecting_failed(step, error)
            raise

    def read(self, selection: Selection) -> Iterator[Part]:
        """This layer's selected rows on the device: in one part or in several.

        A decode step has one part, unless it selected in the background. Use each part before taking the
        next, which may overwrite it.
        """
        step, group, entries, resolved = selection
        step.check(self._pools)
        if self._group is None or group != self.layout.group:
            raise RequestError(f"layer {self.layout.index} does not share the selection of layer {group}")
        if step.selections[self._group] is not entries:
            raise RequestError(f"layer {group}'s rows have been selected again, which may have evicted these")
        pages = self._rows.layers[self.layout.store].pages
        if step.in_background[self._group]:
            return self._read_as_it_lands(step, pages, entries)
        if resolved and not step.is_decode:
            return iter([Part(chunk.tokens, pages, entries[chunk.tokens]) for chunk in step.chunks])
        return self._while_current(step, self._rows.read(step, self.layout.store, entries))

    def gather(self, selection: Selection) -> Tensor:
        """The selected rows as float32 [tokens, top-k, elements], with zeros for none."""
        self._readable(self._pools.geometry.layout.row_format)
        return torch.cat([codec.gather(part.store, part.slots) for part in self.read(selection)])

    def check(self, step: Step, x: Tensor, width: int) -> None:
        """Raises unless the step is current and `x` has a line of `width` for each of its tokens."""
        step.check(self._pools)
        self._check(x, "hidden states", step.shape.tokens, width)

    def _read_as_it_lands(self, step: Step, pages: RowStore, entries: Tensor) -> Iterator[Part]:
        lanes = iter(step.fetch_lanes)
        for batches in micro_batches(len(entries)):
            busy = [lane for lane in islice(lanes, len(batches)) if lane.busy]
            with self._rows.meter.waiting(self.layout.store, bool(busy and self._rows.fetches)):
                for lane in busy:
                    lane.join()
            tokens = slice(batches[0].start, batches[-1].stop)
            yield Part(tokens, pages, entries[tokens])

    def _while_current(self, step: Step, parts: Iterator[Part]) -> Iterator[Part]:
        for _ in step.chunks:
            step.check(self._pools)
            yield next(parts)

    def _append_to_blocks(self, step: Step, rows: Tensor, store: RowStore) -> None:
        self._store(step, rows, store, step.block_slots[self.layout.ratio])

    def _store(self, step: Step, rows: Tensor, store: RowStore, slots: Tensor) -> None:
        self.kernels.append(self._values_or_store(step, rows, store.format), (store, slots))

    def _values_or_store(self, step: Step, rows: Tensor, format: RowFormat) -> Tensor | RowStore:
        if rows.dtype != torch.uint8:
            self._readable(format)
            return rows
        self._check(rows, "packed rows", step.shape.tokens, format.row_bytes)
        store = RowStore.empty(format, len(rows), 1, rows.device)
        store.pages[:, 0, : format.row_bytes] = rows
        return store

    def _selection(self, step: Step, entries: Tensor, resolved: bool, background: bool = False) -> Selection:
        step.selections[self.layout.store], step.in_background[self.layout.store] = entries, background
        return Selection(step, self.layout.index, entries, resolved)

    def _selecting_failed(self, step: Step, error: BaseException) -> None:
        """A hot buffer lists a missed row before it is fetched, and may have lost rows that were selected."""
        decodes = any(chunk.queries for chunk in step.chunks)
        if decodes and self._rows.fetches and not isinstance(error, HisparseError):
            self._pools.guard.fail(error)

    def _readable(self, format: RowFormat) -> None:
        if format.is_opaque:
            raise LayoutError(
                f"layer {self.layout.index} has V4.1's FP4 formats, which the cache only moves: "
                "append packed rows, and use `select` and `read`"
            )

    def _has(self, cache: T | None, name: str) -> T:
        if cache is None:
            raise RequestError(f"layer {self.layout.index} has no {name}")
        return cache

    def _check(self, tensor: Tensor, name: str, *shape: int) -> None:
        if tensor.shape != shape or tensor.device != self._pools.device:
            raise LayoutError(
                f"{name} must be {[*shape]} on {self._pools.device}, not {[*tensor.shape]} on {tensor.device}"
            )
