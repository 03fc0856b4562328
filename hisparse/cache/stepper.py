"""Turns a list of requests into a `Step`: a few numpy operations, one upload, no wait for the device."""

import numpy as np
from torch import Tensor

from hisparse.cache.launches import RepeatedLaunches
from hisparse.cache.pools import Pools
from hisparse.cache.request import Request
from hisparse.cache.staging import plan_staging
from hisparse.cache.step import FIELD_WORDS, Step, StepShape, WindowScratch, WriteSlots, block_ratios
from hisparse.cache.tables import TableName
from hisparse.kernels.rows.batch import Segments, Tokens
from hisparse.layout.layout import PAGE_ROWS
from hisparse.memory.device import allocate_words, upload
from hisparse.offload.lane import Lane
from hisparse.offload.overlap import MOST_MICRO_BATCHES
from hisparse.offload.predicate import is_decode_batch
from hisparse.units import round_up

NO_RING = 1 << 30  # A ring longer than any position: a scratch window does not wrap.


class _Batch:
    """The arrays of a batch, by request and by token."""

    def __init__(self, requests: list[Request], counts: list[int]) -> None:
        self.line = np.array([request.line for request in requests], dtype=np.int64)
        self.start = np.array([request.tokens for request in requests], dtype=np.int64)
        self.count = np.array(counts, dtype=np.int64)
        self.first_token = self.count.cumsum() - self.count
        self.owner, self.position = _ranges(self.start, self.count)


class Stepper:
    def __init__(self, pools: Pools) -> None:
        self._pools = pools
        layout = pools.geometry.layout
        self._block_ratios = block_ratios(layout)
        ratios = [layout.ratio] * 3 + self._block_ratios
        self._ratios = upload(np.array(ratios, dtype=np.int32), pools.device)
        tables: list[TableName] = ["resident", "host"]
        tables += ["blocks" for _ in self._block_ratios]
        self._table_starts = np.stack(
            [pools.tables.cells(table, 0, np.zeros(1, np.int64)) for table in tables]
        )
        self._repeated = RepeatedLaunches(pools.device)
        self._lanes = (
            Lane(pools.device),
            tuple(Lane(pools.device, urgent=True) for _ in range(MOST_MICRO_BATCHES)),
        )

    def build(self, requests: list[Request], counts: list[int], pad_to: int | None) -> Step:
        pools, geometry = self._pools, self._pools.geometry
        layout, batch = geometry.layout, _Batch(requests, counts)
        is_decode = is_decode_batch(counts, geometry.settings.max_queries)
        queries = max(counts, default=1)
        shape = StepShape(len(counts), sum(counts), queries)
        if is_decode and pad_to is not None:
            shape = StepShape(pad_to, pad_to * queries, queries)
        line, position = batch.line[batch.owner], batch.position

        scratch, window_base = None, line * geometry.window_ring
        window_slot = window_base + position % geometry.window_ring
        if not is_decode and layout.window_tokens:
            scratch, window_base = self._window_scratch(batch)
            window_slot = window_base + position

        # A position is the token's slot in its own request, so compressing it gives the new row's number.
        page, offset = np.divmod(position, layout.page_tokens)
        pages = pools.tables.values[self._table_starts + (line * geometry.table_pages + page)]
        slots = [position, *np.where(pages >= 0, pages * layout.page_tokens + offset, -1)]
        by_request = _pack([batch.line, batch.first_token, batch.count, batch.start], shape.requests, 0)
        by_token = _pack(
            [line, batch.start[batch.owner], window_base, position, window_slot, *slots], shape.tokens, -1
        )
        by_request[1, len(counts) :] = len(line)
        by_token[:3, len(line) :] = 0
        segments, fields, compressed, device_slots = self._upload(by_request, by_token, len(slots), is_decode)
        new_rows, resident, host, *blocks = compressed[:, : shape.tokens].unbind()
        token_line, start, base, token_position, window = fields[:5, : shape.tokens].unbind()
        longest = geometry.settings.max_tokens if is_decode else int(position.max()) + 1
        step = Step(
            shape=shape,
            is_decode=is_decode,
            tokens=Tokens(token_line, token_position, start),
            segments=Segments(*segments[:, : shape.requests].unbind()),
            history_rows=layout.pages(longest) * PAGE_ROWS,
            write=WriteSlots(
                device_slots[:, : shape.tokens],
                host,
                dict(zip(self._block_ratios, blocks, strict=True)),
                window,
            ),
            window_base=base,
            window_scratch=scratch,
            staging=None if is_decode else plan_staging(pools, requests, counts),
            owner=pools,
        )
        if is_decode:  # The kernels of other batches fill the GPU on their own.
            step.side_lane, step.fetch_lanes = self._lanes
        on_device, on_host = pages[:2, position % layout.ratio == layout.ratio - 1] >= 0  # Of each new row.
        pools.meter.appended_rows += int(on_host.sum())
        placing = is_decode and geometry.offloads and not on_device.all()

        def find_slots() -> None:
            pools.kernels.compress_slots(fields[-len(slots) :], self._ratios, compressed)
            found = resident
            if placing:  # A new row of a spilled page goes straight into the hot buffer, where it is no miss.
                tables, mode = pools.tables.on_device, geometry.resolve_mode(queries, reading=False)
                found = pools.kernels.resolve(
                    new_rows[:, None], step.segments, tables, pools.hot, mode
                ).slots[..., 0]
            step.write.device.copy_(found)

        if is_decode and pad_to is not None:  # Such steps come in few shapes.
            self._repeated.run((shape, placing), find_slots)
        else:
            find_slots()
        return step

    def _upload(
        self, by_request: np.ndarray, by_token: np.ndarray, slot_fields: int, fixed: bool
    ) -> list[Tensor]:
        """The two arrays on the device, then room for the compressed slots and each group's device slots."""
        pools, width = self._pools, by_token.shape[1]
        shapes = [by_request.shape, by_token.shape, (slot_fields, width), (len(pools.stores), width)]
        sizes = [lines * words for lines, words in shapes]
        buffer = pools.lines.step if fixed else allocate_words(sum(sizes), pools.device)
        upload(np.concatenate([by_request.ravel(), by_token.ravel()]), pools.device, buffer[: sum(sizes[:2])])
        return [
            part.view(shape)
            for part, shape in zip(buffer[: sum(sizes)].split_with_sizes(sizes), shapes, strict=True)
        ]

    def _window_scratch(self, batch: _Batch) -> tuple[WindowScratch, np.ndarray]:
        """Lays out each request's earlier window rows and its new ones, end to end."""
        geometry, device = self._pools.geometry, self._pools.device
        ring = geometry.window_ring
        earlier = np.minimum(batch.start, geometry.layout.window_tokens - 1)
        ends = (earlier + batch.count).cumsum()
        base = ends - batch.count - batch.start

        def slots(start: np.ndarray, count: np.ndarray) -> tuple[Tensor, Tensor]:
            owner, position = _ranges(start, count)
            in_ring, in_scratch = batch.line[owner] * ring + position % ring, base[owner] + position
            return upload(in_ring.astype(np.int32), device), upload(in_scratch.astype(np.int32), device)

        kept = np.minimum(batch.count, ring)
        in_ring, in_scratch = slots(batch.start + batch.count - kept, kept)
        scratch = WindowScratch(int(ends[-1]), slots(batch.start - earlier, earlier), (in_scratch, in_ring))
        return scratch, base[batch.owner]


def _ranges(start: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges start to start + count, joined: each element's range, and its value."""
    owner = np.arange(len(count)).repeat(count)
    return owner, np.arange(len(owner)) + (start - count.cumsum() + count)[owner]


def _pack(fields: list[np.ndarray], length: int, padding: int) -> np.ndarray:
    packed = np.full((len(fields), round_up(length, FIELD_WORDS)), padding, dtype=np.int32)
    packed[:, : len(fields[0])] = np.concatenate(fields).reshape(len(fields), len(fields[0]))
    return packed
