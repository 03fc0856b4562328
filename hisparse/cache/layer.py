"""One layer's caches: what a model writes and reads during a step."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from hisparse.cache.pools import Pools
from hisparse.cache.staging import Part, stage
from hisparse.cache.step import FIELD_WORDS, Step
from hisparse.cache.stepper import NO_RING
from hisparse.errors import LayoutError, RequestError
from hisparse.kernels.attention.sparse import Window
from hisparse.kernels.rows import codec
from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.paging import ListedRows, PagedRows, translate
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import LayerLayout
from hisparse.offload.overlap import micro_batches

T = TypeVar("T")
_MAX_SCORES = 1 << 26  # Scores held at once, so that a long prefill needs bounded memory.


class Selection(NamedTuple):
    """The rows that a step reads in one selection group. Every layer of the group reads through it."""

    step: Step
    group: int
    entries: Tensor  # int32 [tokens, k]
    resolved: bool  # The entries are device slots. Otherwise they are row numbers, still to be staged.


class LayerCache:
    """Get one from `KVManager.layer`. In a step, write a layer's rows before selecting or reading them.

    No method waits for the device, so those of a decode step can be captured in a CUDA graph.
    """

    def __init__(self, pools: Pools, layer: LayerLayout) -> None:
        layout = pools.geometry.layout
        self.layout = layer
        self.kernels = pools.kernels
        self.max_tokens = pools.geometry.settings.max_tokens
        self._pools = pools
        self._blocks = pools.arena.block_store(layer)
        self._window = self._pages = self._host = None
        self._group_index = -1
        if layout.window_tokens:
            pages = pools.lines.windows[layout.layers.index(layer)][:, None]
            self._window = RowStore(pages, layout.row_format, pools.geometry.window_ring)
        if layer.group is not None:
            self._group_index = list(layout.groups).index(layer.group)
            place = layout.groups[layer.group].index(layer.index)
            self._pages = pools.stores[layer.group].layer(place)
            if pools.geometry.offloads and pools.host.pages:
                self._host = pools.host.stores[layer.group].layer(place)
        self._hot = pools.hot.group(self._group_index)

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
        return PagedRows(store, self._pools.tables.on_device.blocks, self.layout.ratio)

    @property
    def keys(self) -> PagedRows:
        """The indexer keys of a layer that selects."""
        store = self._has(self._blocks if self.layout.selects else None, "indexer keys")
        return PagedRows(store, self._pools.tables.on_device.blocks, self.layout.ratio)

    def append(self, step: Step, rows: Tensor) -> None:
        """Stores `rows` [tokens, elements]. Only the rows of tokens that close a group are read."""
        step.check(self._pools)
        if self._pages is None:
            store = self._has(self._blocks, "history")
            self.kernels.append(rows, (store, step.write.blocks[self.layout.ratio]))
        else:
            mirror = (self._host, step.write.host) if self._host else None
            self.kernels.append(rows, (self._pages, step.write.device[self._group_index]), mirror)

    def append_keys(self, step: Step, keys: Tensor) -> None:
        """Stores indexer keys, as `append` stores rows."""
        step.check(self._pools)
        self.kernels.append(keys, (self.keys.store, step.write.blocks[self.layout.ratio]))

    def append_window(self, step: Step, rows: Tensor) -> Window:
        """Stores each token's window row, and returns the windows that the step's tokens see."""
        step.check(self._pools)
        ring, scratch = self._has(self._window, "window"), step.window_scratch
        tokens = self._pools.geometry.layout.window_tokens
        if scratch is None:
            self.kernels.append(rows, (ring, step.write.window))
            return Window(ring, step.window_base, ring.page_rows, tokens)
        store = RowStore.empty(ring.format, scratch.rows, ring.page_rows, self._pools.device)
        self.kernels.append(rows, (store, step.write.window))
        self.kernels.copy_rows(ring, store, *scratch.restore)
        self.kernels.copy_rows(store, ring, *scratch.save)
        return Window(store, step.window_base, NO_RING, tokens)

    def select_top_k(
        self, step: Step, queries: Tensor, weights: Tensor, background: bool = False
    ) -> Selection:
        """Selects the rows whose keys score best: the sum over heads of weight x max(0, query . key).

        `queries` is [tokens, heads, key elements] and `weights` [tokens, heads]. With `background`, a decode
        step chooses and fetches on a stream of its own, beside whatever is launched before `read`.
        """
        step.check(self._pools)
        pools, ratio, keys, count = self._pools, self.layout.ratio, self.keys, step.shape.tokens
        heads = queries.shape[1] if queries.dim() == 3 else 1
        self._check(queries, "queries", count, heads, keys.store.format.elements)
        self._check(weights, "weights", count, heads)
        # With nothing to resolve, top-k translates its result on the way out.
        table = None if pools.geometry.offloads else pools.tables.on_device.resident
        # Pieces that start on whole vectors share their compiled kernels.
        k, piece = pools.geometry.layout.top_k, max(_MAX_SCORES // step.history_rows & -FIELD_WORDS, 1)

        def score(part: slice) -> Tensor:
            return self.kernels.scores(
                queries[part], weights[part], keys, step.tokens.cut(part), step.history_rows
            )

        def choose(scores: Tensor, part: slice) -> Tensor:
            return self.kernels.top_k(scores, step.tokens.cut(part), ratio, k, table)

        step.await_fetches()
        if not (background and step.fetch_lanes and step.shape.queries == 1 and count <= piece):
            parts = (slice(first, first + piece) for first in range(0, count, piece))
            found = [choose(score(part), part) for part in parts]
            entries = found[0] if len(found) == 1 else torch.cat(found)
            return self.select(step, entries) if table is None else self._selection(step, entries, True)
        entries = torch.empty((count, k), dtype=torch.int32, device=pools.device)
        for part, lane in zip(chain(*micro_batches(count)), step.fetch_lanes, strict=False):
            scores = score(part)
            with lane.fork(scores, entries):
                rows = choose(scores, part)
                slots = self._locate(step, rows, part, lane.in_line) if table is None else rows
                if len(slots) == count:
                    entries = slots
                else:
                    entries[part] = slots
        return self._selection(step, entries, True, background=True)

    def select(self, step: Step, rows: Tensor) -> Selection:
        """Selects `rows`, int32 [tokens, top-k], for the whole group; a decode step fetches its misses here.

        A negative entry is no row, and neither is one that its token cannot see yet.
        """
        step.check(self._pools)
        self._has(self.layout.selects or None, "selection of its own")
        self._check(rows, "selected rows", step.shape.tokens, self._pools.geometry.layout.top_k)
        if rows.dtype != torch.int32:
            raise LayoutError(f"selected rows must be int32, not {rows.dtype}")
        step.await_fetches()
        return self._selection(step, self._locate(step, rows, slice(None)), step.is_decode)

    def read(self, selection: Selection) -> Iterator[Part]:
        """This layer's selected rows on the device: in one part or in several.

        A decode step has one part, unless it selected in the background. Use each part before taking the
        next, which may overwrite it.
        """
        step, group, entries, resolved = selection
        step.check(self._pools)
        if self._pages is None or group != self.layout.group:
            raise RequestError(f"layer {self.layout.index} does not share the selection of layer {group}")
        if step.selections[group] is not entries:
            raise RequestError(f"layer {group} has selected again, which may have evicted these rows")
        if step.in_background[group]:
            return self._read_as_it_lands(step, self._pages, entries)
        if not resolved:
            return stage(self._pools, step, entries, self._pages, self._host)
        cuts = [chunk.tokens for chunk in step.staging.chunks] if step.staging else [slice(0, len(entries))]
        return iter([Part(tokens, self._pages, entries[tokens]) for tokens in cuts])

    def gather(self, selection: Selection) -> Tensor:
        """The selected rows as float32 [tokens, top-k, elements], with zeros for none."""
        return torch.cat([codec.gather(part.store, part.slots) for part in self.read(selection)])

    def check(self, step: Step, x: Tensor, width: int) -> None:
        """Raises unless the step is current and `x` has a line of `width` for each of its tokens."""
        step.check(self._pools)
        self._check(x, "hidden states", step.shape.tokens, width)

    def _read_as_it_lands(self, step: Step, pages: RowStore, entries: Tensor) -> Iterator[Part]:
        lanes = iter(step.fetch_lanes)
        for batches in micro_batches(len(entries)):
            busy = [lane for lane in islice(lanes, len(batches)) if lane.busy]
            with self._pools.meter.waiting(self.layout.index, bool(busy and self._host)):
                for lane in busy:
                    lane.join()
            tokens = slice(batches[0].start, batches[-1].stop)
            yield Part(tokens, pages, entries[tokens])

    def _locate(self, step: Step, rows: Tensor, part: slice, in_line: bool = True) -> Tensor:
        """The entries for `rows`. Only a step of one token for each request can be taken in parts."""
        pools, group = self._pools, self.layout.index
        if step.is_decode and self._host:
            mode = pools.geometry.resolve_mode(step.shape.queries, reading=True)
            with pools.meter.waiting(group, in_line):
                slots, *fetch = self.kernels.resolve(
                    rows.contiguous(), step.segments.cut(part), pools.tables.on_device, self._hot, mode
                )
                self.kernels.copy_rows(
                    pools.host.stores[group], pools.stores[group], *fetch, follows_resolve=True
                )
            if pools.geometry.verified_rows:
                self._verify(rows.contiguous(), slots[0], step.tokens.cut(part))
            return slots[0]
        line, position, _ = step.tokens.cut(part)
        rows = torch.where(rows < ((position + 1) // self.layout.ratio)[:, None], rows, -1).contiguous()
        return translate(pools.tables.on_device.resident, line, rows) if step.is_decode else rows

    def _verify(self, rows: Tensor, slots: Tensor, tokens: Tokens) -> None:
        pools, group = self._pools, self.layout.index
        for place in range(pools.stores[group].layers):
            found = ListedRows(pools.stores[group].layer(place), slots)
            host = PagedRows(
                pools.host.stores[group].layer(place), pools.tables.on_device.host, self.layout.ratio
            )
            self.kernels.verify(rows, tokens, found, host, pools.geometry.verified_rows, pools.meter.verdicts)

    def _selection(self, step: Step, entries: Tensor, resolved: bool, background: bool = False) -> Selection:
        step.selections[self.layout.index], step.in_background[self.layout.index] = entries, background
        return Selection(step, self.layout.index, entries, resolved)

    def _has(self, cache: T | None, name: str) -> T:
        if cache is None:
            raise RequestError(f"layer {self.layout.index} has no {name}")
        return cache

    def _check(self, tensor: Tensor, name: str, *shape: int) -> None:
        if tensor.shape != shape or tensor.device != self._pools.device:
            raise LayoutError(
                f"{name} must be {[*shape]} on {self._pools.device}, not {[*tensor.shape]} on {tensor.device}"
            )
