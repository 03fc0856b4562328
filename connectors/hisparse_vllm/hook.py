"""What a ratio-4 layer calls: write new rows, resolve a decode's selection, stage a prefill's history.

`begin` runs before each forward pass and fills fixed buffers. `write` and `decode` read only those, and
never wait for the device, so a CUDA graph can capture them. Outside a step they touch no row.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hisparse.errors import LayoutError, RequestError
from hisparse.kernels.backend import Kernels
from hisparse.kernels.rows.batch import Segments
from hisparse.kernels.rows.paging import translate
from hisparse.kernels.rows.resolve import COUNTERS, HotState
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.layout import PAGE_ROWS
from hisparse.memory.device import upload
from hisparse.memory.pinned import HostMemory
from hisparse.offload.predicate import is_decode_batch
from hisparse.units import ceil_div, round_up
from hisparse_vllm.plan import Plan
from hisparse_vllm.tables import Growth, Tables


class Batch(NamedTuple):
    """A step, in vLLM's terms. Its first `decodes` requests read through hot buffers."""

    requests: Sequence[str]
    counts: Sequence[int]  # Each request's tokens.
    decodes: int
    query_start_loc: Tensor
    seq_lens: Tensor
    request_of_token: Tensor


class Run(NamedTuple):
    """Prefill requests whose histories fit the staging buffer together."""

    requests: slice
    host_slots: Tensor


class Hook:
    """A `layer` is a place in `plan.layers`."""

    def __init__(self, plan: Plan, host: HostMemory, device: torch.device, kernels: Kernels) -> None:
        geometry, layers = plan.geometry, len(plan.layers)
        lines, format = geometry.settings.max_requests, geometry.layout.row_format
        self.plan, self.device = plan, device
        self._kernels, self._host_memory = kernels, host
        self.host = host.tensor.view(layers, plan.host_pages, -1)
        self._host_rows = [RowStore(own.view(-1, 1, format.page_bytes(1)), format, 1) for own in self.host]
        self._tables = Tables(plan, device)
        self.fixed_bytes = self._tables.storage.nbytes

        def filled(value: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            tensor = torch.full(shape, value, dtype=dtype, device=device)
            self.fixed_bytes += tensor.nbytes
            return tensor

        def store(pages: int) -> RowStore:
            return RowStore(filled(0, pages, 1, plan.page_bytes, dtype=torch.uint8), format, PAGE_ROWS)

        # The compressor writes a step's rows to the outbox, each at its token's number.
        self.outbox, self.staging = store(ceil_div(plan.step_tokens, PAGE_ROWS)), store(geometry.table_pages)
        self.outbox_slots = filled(-1, plan.step_tokens, dtype=torch.int64)
        self._host_slots = filled(-1, plan.step_tokens)
        self._numbers = filled(1, max(plan.step_tokens, self.staging.rows)).cumsum_(0).sub_(1)
        self._segments = Segments(*filled(0, 4, round_up(lines, 4))[:, :lines])
        self._first_staged_page = filled(0, lines)
        self._position_of, self._age = (filled(value, layers, lines, geometry.hot_rows) for value in (-1, 0))
        self._clock = filled(0, layers, lines)
        self.counters = filled(0, layers, lines, len(COUNTERS), dtype=torch.int64)
        self.staged_rows = 0
        self._identity = filled(0, 0)
        self._runs: list[Run] | None = None
        self.bind(torch.empty((0, plan.page_bytes), dtype=torch.uint8, device=device))

    def bind(self, pool: Tensor) -> None:
        """Takes vLLM's pool as uint8 [blocks, bytes]. Graphs stay valid if it is a part of the last one."""
        plan = self.plan
        if pool.shape[1] % plan.page_bytes or not pool.is_contiguous():
            raise LayoutError(f"vLLM's blocks of {pool.stride(0):,} bytes are not whole pages")
        self.pool = pool
        self.pages = RowStore(pool.view(-1, 1, plan.page_bytes), plan.geometry.layout.row_format, PAGE_ROWS)
        tables = pool.view(torch.int32).view(-1, plan.page_bytes // 4 // plan.tables_per_page)
        slot_of = tables[:, : len(plan.layers) * PAGE_ROWS].unflatten(1, (-1, PAGE_ROWS))
        hot = HotState(slot_of, self._position_of, self._age, self._clock, self.counters)
        self._hot = [hot.group(layer) for layer in range(len(plan.layers))]
        if len(self._identity) < (pages := len(self.pages.pages)):
            self._identity = torch.arange(pages, dtype=torch.int32, device=self.device)

    def update(self, gone: Iterable[str], grown: Mapping[str, Growth]) -> None:
        if taken := self._tables.update(gone, grown, self.pool.shape[1] // self.plan.page_bytes):
            self._position_of.index_fill_(1, upload(np.array(taken), self.device), -1)

    def begin(self, batch: Batch) -> None:
        geometry, count, tokens = self.plan.geometry, len(batch.requests), sum(batch.counts)
        ratio, queries = geometry.layout.ratio, geometry.settings.max_queries
        if not is_decode_batch(batch.counts[: batch.decodes], queries):
            raise RequestError(f"vLLM decodes more than {queries} tokens of a request at once")
        if 0 in batch.counts:  # Resolve finds a request's only token by the request's place.
            raise RequestError("vLLM sent a request without a token")
        line, first, size, start = (column[:count] for column in self._segments)
        upload(np.array([self._tables.lines[r].number for r in batch.requests], np.int32), self.device, line)
        first.copy_(batch.query_start_loc[:count])
        self._segments.first_token[count:].fill_(tokens)
        # Only the device knows how many drafts the last step accepted.
        torch.sub(batch.query_start_loc[1 : count + 1], first, out=size)
        torch.sub(batch.seq_lens[:count], size, out=start)
        request, token = batch.request_of_token[:tokens], self._numbers[:tokens]
        position = token + (start - first)[request]
        closes = position % ratio == ratio - 1
        self.outbox_slots[:tokens] = torch.where(closes, token, -1)
        new_row = torch.where(closes, position // ratio, -1)[:, None]
        self._host_slots[:tokens] = translate(self._tables.host, line[request], new_row)[:, 0]
        if queries > 1:  # The rows of rejected drafts will be written again, so their hot copies must go.
            hot = self._position_of[:, line]
            self._position_of[:, line] = hot.masked_fill_(hot >= (start // ratio)[:, None], -1)
        self._runs = self._plan_runs(batch)

    def end(self) -> None:
        if self._runs is not None:
            self._segments.tokens.zero_(), self._segments.first_token.zero_()
            self._host_slots.fill_(-1)
            self._runs = None

    def write(self, layer: int, tokens: int) -> None:
        """Sends the outbox to the host. It comes first, since a token can select the row that it closes."""
        slots = self._numbers[:tokens], self._host_slots[:tokens]
        self._kernels.copy_rows(self.outbox, self._host_rows[layer], *slots)

    def decode(self, layer: int, selected: Tensor, requests: int) -> tuple[Tensor, Tensor]:
        """Fetches the misses of `selected` [tokens, k]. Returns slots of `pages`, and an identity table."""
        geometry = self.plan.geometry
        mode = geometry.resolve_mode(geometry.settings.max_queries, reading=True)
        if len(selected) > requests * mode.queries:
            raise RequestError(f"{len(selected)} tokens are too many for a decode of {requests} requests")
        segments = Segments(*(column[:requests] for column in self._segments))
        slots, *fetch = self._kernels.resolve(
            selected.contiguous(), segments, self._tables.by_layer[layer], self._hot[layer], mode
        )
        self._kernels.copy_rows(self._host_rows[layer], self.pages, *fetch, follows_resolve=True)
        return slots[0], self._identity.expand(requests, -1)

    def stage(self, layer: int, prefills: slice, table_width: int) -> Iterator[tuple[slice, Tensor]]:
        """Fills `staging` for each run in turn, and yields its requests and the batch's block table."""
        pages = self._first_staged_page[: prefills.stop, None] + self._numbers[:table_width]
        table = pages.clamp_max_(len(self.staging.pages) - 1)
        for requests, slots in [Run(prefills, self._numbers[:0])] if self._runs is None else self._runs:
            self._kernels.copy_rows(self._host_rows[layer], self.staging, slots, self._numbers[: len(slots)])
            self.staged_rows += len(slots)
            yield requests, table

    def _plan_runs(self, batch: Batch) -> list[Run]:
        runs: list[tuple[int, list[int]]] = []
        first_pages = np.zeros(len(batch.requests), dtype=np.int32)
        for place in range(batch.decodes, len(batch.requests)):
            pages = self._tables.lines[batch.requests[place]].host_pages
            if not runs or len(runs[-1][1]) + len(pages) > len(self.staging.pages):
                runs.append((place, []))
            first_pages[place] = len(runs[-1][1])
            runs[-1][1].extend(pages)
        if not runs:
            return []
        upload(first_pages, self.device, self._first_staged_page[: len(first_pages)])
        ends = [first for first, _ in runs[1:]] + [len(batch.requests)]
        return [
            Run(slice(first, end), self._slots(pages)) for (first, pages), end in zip(runs, ends, strict=True)
        ]

    def _slots(self, pages: list[int]) -> Tensor:
        firsts = upload(np.array(pages, dtype=np.int32) * PAGE_ROWS, self.device)
        return (firsts[:, None] + self._numbers[:PAGE_ROWS]).flatten()
