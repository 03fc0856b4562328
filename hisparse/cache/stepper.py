"""Turns a list of requests into a `Step`: a few numpy operations, one upload, no wait for the device."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hisparse.cache.overlap import MOST_MICRO_BATCHES
from hisparse.cache.pools import Pools
from hisparse.cache.step import FIELD_WORDS, Step, StepShape, WindowScratch, block_ratios
from hisparse.kernels.rows.batch import Segments, Tokens
from hisparse.kernels.rows.slots import NewRows
from hisparse.layout.layout import PAGE_ROWS
from hisparse.memory.device import allocate_words, upload
from hisparse.offload.batch import new_row_fields, new_rows_in
from hisparse.offload.lane import Lane
from hisparse.offload.launches import RepeatedLaunches
from hisparse.offload.predicate import is_decode_batch
from hisparse.offload.request import Request
from hisparse.offload.tables import TableName
from hisparse.units import round_up

NO_RING = 1 << 30  # A ring longer than any position: a scratch window does not wrap.


class _Spans:
    """The arrays of a batch, by request and by token."""

    def __init__(self, requests: list[Request], counts: list[int]) -> None:
        self.line = np.array([request.line for request in requests], dtype=np.int64)
        self.start = np.array([request.tokens for request in requests], dtype=np.int64)
        self.count = np.array(counts, dtype=np.int64)
        self.first_token = self.count.cumsum() - self.count
        self.owner, self.position = _ranges(self.start, self.count)
        self.token_line = self.line[self.owner]


class _Field(NamedTuple):
    values: np.ndarray
    padding: int


class Stepper:
    def __init__(self, pools: Pools) -> None:
        self._pools = pools
        self._block_ratios = block_ratios(layout := pools.geometry.layout)
        self._runs, self._new_row_fields = layout.ratio_runs, new_row_fields(layout)
        self._layers_of_ratio = Counter(layer.ratio for layer in layout.layers if layer.offloadable)
        self._repeated = RepeatedLaunches(pools.device)
        self._lanes = Lane(pools.device), Lane(pools.device)
        self._fetch_lanes = tuple(Lane(pools.device, urgent=True) for _ in range(MOST_MICRO_BATCHES))

    def build(self, requests: list[Request], counts: list[int], pad_to: int | None) -> Step:
        pools, geometry, spans = self._pools, self._pools.geometry, _Spans(requests, counts)
        is_decode, queries = is_decode_batch(counts, geometry.settings.max_queries), max(counts, default=1)
        shape = StepShape(len(counts), sum(counts), queries)
        if padded := is_decode and pad_to is not None:
            assert pad_to is not None
            shape = StepShape(pad_to, pad_to * queries, queries)

        scratch, window_base, window_slots = self._windows(spans, is_decode)
        by_request = [
            _Field(spans.line, 0),
            _Field(spans.first_token, len(spans.position)),
            _Field(spans.count, 0),
            _Field(spans.start, 0),
        ]
        by_token = [
            _Field(spans.token_line, 0),
            _Field(spans.position, -1),
            _Field(spans.start[spans.owner], 0),
            _Field(window_base, 0),
            _Field(window_slots, -1),
            *(_Field(self._new_slots("blocks", spans, ratio), -1) for ratio in self._block_ratios),
        ]
        segments, token_fields, new_rows = self._upload(by_request, by_token, shape, fixed=is_decode)
        line, position, start, base, window, *block_slots = token_fields
        ends = spans.start + spans.count
        chunks, staging = pools.rows.plan(
            spans.line.tolist(), counts, ends.tolist(), [n <= geometry.settings.max_queries for n in counts]
        )
        step = Step(
            segments=Segments(*segments),
            tokens=Tokens(line, position, start),
            new_rows=new_rows,
            chunks=chunks,
            staging=staging,
            shape=shape,
            is_decode=is_decode,
            history_rows=geometry.layout.pages(geometry.settings.max_tokens if is_decode else int(ends.max()))
            * PAGE_ROWS,
            block_slots=dict(zip(self._block_ratios, block_slots, strict=True)),
            window_slots=window,
            window_base=base,
            window_scratch=scratch,
            owner=pools,
            guard=pools.guard,
        )
        if is_decode:  # The kernels of other batches fill the GPU on their own.
            (step.side_lane, step.other_lane), step.fetch_lanes = self._lanes, self._fetch_lanes
        for ratio, layers in self._layers_of_ratio.items():
            pools.rows.meter.appended_rows += layers * int((self._new_slots("host", spans, ratio) >= 0).sum())
        if padded:  # Such steps come in few shapes.
            self._repeated.run((shape, chunks[0].spilled), lambda: pools.rows.place(step))
        else:
            pools.rows.place(step)
        return step

    def _new_slots(self, table: TableName, spans: _Spans, ratio: int) -> np.ndarray:
        """The slot of the row that each token closes, or -1."""
        row = np.where(spans.position % ratio == ratio - 1, spans.position // ratio, -1)
        return self._pools.tables.slots(
            table, spans.token_line, row, self._pools.geometry.layout.page_tokens // ratio
        )

    def _upload(
        self, by_request: list[_Field], by_token: list[_Field], shape: StepShape, fixed: bool
    ) -> tuple[Sequence[Tensor], Sequence[Tensor], list[NewRows]]:
        """Both sets of fields on the device, and room for the new rows. Decodes share one buffer."""
        pools, requests, tokens = (
            self._pools,
            _pack(by_request, shape.requests),
            _pack(by_token, shape.tokens),
        )
        known = np.concatenate([requests.ravel(), tokens.ravel()])
        words = len(known) + self._new_row_fields * tokens.shape[1]
        buffer = pools.lines.step if fixed else allocate_words(words, pools.device)
        upload(known, pools.device, buffer[: len(known)])
        request_fields = buffer[: requests.size].view(requests.shape)[:, : shape.requests]
        token_fields = buffer[requests.size : words].view(-1, tokens.shape[1])[:, : shape.tokens]
        given, new = token_fields[: len(tokens)], token_fields[len(tokens) :]
        return request_fields.unbind(), given.unbind(), new_rows_in(new, self._runs)

    def _windows(self, spans: _Spans, is_decode: bool) -> tuple[WindowScratch | None, np.ndarray, np.ndarray]:
        """Each token's window and its own slot in it: in its request's ring, or in a prompt's scratch."""
        geometry = self._pools.geometry
        if is_decode or not geometry.layout.window_tokens:
            base = spans.token_line * geometry.window_ring
            return None, base, base + spans.position % geometry.window_ring
        scratch, base = self._window_scratch(spans)
        return scratch, base, base + spans.position

    def _window_scratch(self, spans: _Spans) -> tuple[WindowScratch, np.ndarray]:
        """Lays out each request's earlier window rows and its new ones, end to end."""
        geometry, device = self._pools.geometry, self._pools.device
        ring = geometry.window_ring
        earlier = np.minimum(spans.start, geometry.layout.window_tokens - 1)
        ends = (earlier + spans.count).cumsum()
        base = ends - spans.count - spans.start

        def slots(start: np.ndarray, count: np.ndarray) -> tuple[Tensor, Tensor]:
            owner, position = _ranges(start, count)
            in_ring, in_scratch = spans.line[owner] * ring + position % ring, base[owner] + position
            return upload(in_ring.astype(np.int32), device), upload(in_scratch.astype(np.int32), device)

        kept = np.minimum(spans.count, ring)
        in_ring, in_scratch = slots(spans.start + spans.count - kept, kept)
        scratch = WindowScratch(int(ends[-1]), slots(spans.start - earlier, earlier), (in_scratch, in_ring))
        return scratch, base[spans.owner]


def _ranges(start: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges start to start + count, joined: each element's range, and its value."""
    owner = np.arange(len(count)).repeat(count)
    return owner, np.arange(len(owner)) + (start - count.cumsum() + count)[owner]


def _pack(fields: list[_Field], length: int) -> np.ndarray:
    packed = np.empty((len(fields), round_up(length, FIELD_WORDS)), dtype=np.int32)
    for line, (values, padding) in zip(packed, fields, strict=True):
        line[: len(values)], line[len(values) :] = values, padding
    return packed
