"""The KV manager: the life of a request in the cache."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self, TypeVar

import numpy as np
import torch

from hisparse.cache import snapshots
from hisparse.cache.layer import LayerCache
from hisparse.cache.pools import Pools
from hisparse.cache.sizing import Sizing
from hisparse.cache.step import Step
from hisparse.cache.stepper import Stepper
from hisparse.errors import CapacityError, HisparseError, RequestError, TransferError, check_range
from hisparse.kernels.backend import Kernels, kernels_for
from hisparse.layout.layout import Layout
from hisparse.memory.device import choose_device, upload
from hisparse.offload.geometry import ROLLBACK_TOKENS
from hisparse.offload.ledger import Ledger
from hisparse.offload.outline import Loan
from hisparse.offload.request import Request, Snapshot
from hisparse.offload.settings import CacheSettings
from hisparse.offload.stats import CacheStats, PoolUsage

T = TypeVar("T")
_INTEGERS = (int, np.integer)


class KVManager:
    """Keeps requests' rows in resident pages, hot buffers and a pinned host pool.

    Its pools are allocated here. Call it from one thread, on one CUDA stream. A call that raises a
    HisparseError has changed nothing; for other errors see `failure`. `device` defaults to the current GPU,
    or to the CPU if there is none.
    """

    def __init__(
        self,
        layout: Layout,
        settings: CacheSettings,
        device: torch.device | str | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        self.layout, self.settings = layout, settings
        self.device = choose_device(device)
        self.kernels = kernels or kernels_for(self.device)
        with torch.inference_mode(False):  # So that the cache can be used in either mode.
            # For this package and its benchmarks.
            self.pools = pools = Pools(Sizing.of(layout, settings).fitted(), self.device, self.kernels.rows)
            self._layers = {layer.index: LayerCache(pools, layer, self.kernels) for layer in layout.layers}
        # For our own engine. None of these is part of the public API.
        self.geometry, self.meter, self.write_back = pools.geometry, pools.rows.meter, pools.write_back
        self.ledger = Ledger(pools.geometry, pools.tables, pools.host, pools.arena, pools.ready_for_spill)
        self._requests = self.ledger.requests
        self._stepper = Stepper(pools)
        self._has_rings = bool(layout.window_tokens or self.pools.lines.rings)
        self._step: Step | None = None
        self._guard = pools.guard

    @property
    def gpu_bytes(self) -> int:
        """All that the cache has allocated on its device."""
        return len(self.pools.memory)

    @property
    def failure(self) -> str | None:
        """Set if an error, such as Ctrl-C or a lack of memory, cut a change of pages or hot rows short.

        Rows could then be wrong, so the cache refuses further work. It can still be emptied and closed.
        """
        return self._guard.failure

    def layer(self, index: int) -> LayerCache:
        """The caches of a layer, by its number in the whole model."""
        if index not in self._layers:
            raise RequestError(f"layer {index} is not in this cache's layout")
        return self._layers[index]

    def admit(self, request_id: Hashable, max_tokens: int, start: Snapshot | None = None) -> None:
        """Reserves every pool up to the request's last token, spilling others' pages if need be.

        With `start`, the request begins with that snapshot's tokens. Raises CapacityError, which names
        the pool, if the request does not fit.
        """
        self._guard.check()
        if request_id in self._requests:
            raise RequestError(f"request {request_id!r} is already admitted")
        shared = self._shared_pages(max_tokens, start)
        offloaded = self.ledger.check_new(int(max_tokens), len(shared))
        self.pools.settle()

        def admit() -> None:
            request = self._place(lambda: self.ledger.admit(request_id, int(max_tokens), offloaded, shared))
            self.meter.begin_request(request.line)
            if start:
                snapshots.restore(self.pools, self.ledger, request, start)

        self._guard.change(admit)

    def grow(self, request_id: Hashable, max_tokens: int) -> None:
        """Lets an admitted request reach `max_tokens`, as if it had asked for them. It never shrinks.

        Raises CapacityError, which names the pool, if the further tokens do not fit.
        """
        self._guard.check()
        request = self._request(request_id)
        check_range("max_tokens", max_tokens, 1, self.settings.max_tokens, RequestError)
        if max_tokens > request.max_tokens:
            offloaded = self.ledger.check_growth(request, int(max_tokens))
            self.pools.settle()
            self._place(lambda: self.ledger.grow(request, int(max_tokens), offloaded))

    def refusal(
        self, max_tokens: int, start: Snapshot | None = None, without: Iterable[Hashable] = ()
    ) -> CapacityError | None:
        """What `admit` would raise if the requests in `without` had left the GPU."""
        self._guard.check()
        shared = self._shared_pages(max_tokens, start)
        try:
            self.ledger.check_new(max_tokens, len(shared), [*map(self._request, without)])
        except CapacityError as error:
            return error.with_traceback(None)
        return None

    def begin_step(self, tokens: Mapping[Any, int], pad_to: int | None = None) -> Step:
        """Extends each request by its number of new tokens, for the layers to write and read.

        `pad_to` pads a decode batch to that many requests, so that it fits a captured graph.
        """
        self._guard.check()
        requests = [self._request(request_id) for request_id in tokens]
        for (request_id, count), request in zip(tokens.items(), requests, strict=True):
            left = request.max_tokens - request.tokens
            if not (isinstance(count, _INTEGERS) and 0 < count <= left):
                raise RequestError(f"request {request_id!r} has room for {left:,} more tokens, not {count!r}")
        if pad_to is not None:
            check_range("pad_to", pad_to, max(len(requests), 1), self.settings.max_requests, RequestError)
        elif not requests:
            raise RequestError("a step needs a request, or pad_to")
        counts = [int(count) for count in tokens.values()]
        self.pools.background.wait_for(requests)

        def move_pages() -> None:
            most = self.settings.max_queries
            decodes = [request for request, count in zip(requests, counts, strict=True) if count <= most]
            if not self.geometry.writes_through:
                for request in decodes:
                    self.ledger.end_prefill(request)
            self.ledger.promote(decodes)

        def begin() -> Step:
            self._place(move_pages)
            self._step = self._stepper.build(requests, counts, pad_to)
            for request, count in zip(requests, counts, strict=True):
                request.tokens += count
                if self._has_rings and request.oldest_rollback < request.tokens - ROLLBACK_TOKENS:
                    request.oldest_rollback = request.tokens - ROLLBACK_TOKENS
            return self._step

        return self._guard.change(begin)

    def rollback(self, request_id: Hashable, tokens: int) -> None:
        """Takes back a request's last tokens, such as rejected drafts.

        A model with a window can go back 8 tokens from the furthest point that the request has reached.
        """
        request, ratio = self._request(request_id), self.layout.ratio
        check_range(
            "the tokens to roll back", tokens, 0, request.tokens - request.oldest_rollback, RequestError
        )
        self._end_step()
        kept = request.tokens - int(tokens)
        if request.has_hot_buffer and kept // ratio < request.tokens // ratio:
            self.pools.rows.forget(*upload(np.array([[request.line], [kept]], np.int32), self.device))
        request.tokens = kept  # Last, so that an error above leaves no stale row.

    def release(self, request_id: Hashable) -> None:
        """Frees all that a request holds. Releasing one that is not admitted does nothing."""
        if self.failure:
            self._requests.pop(request_id, None)
        elif request_id in self._requests:
            self.end_copies()  # Others' blocks may move into the holes.
            self._place(lambda: self.ledger.release(request_id))

    def save(self, request_id: Hashable) -> Snapshot:
        """Snapshots a request once its step has been launched. It can no longer roll back past here.

        Raises CapacityError if the host pool has no room.
        """
        return self._save(request_id, None)

    def save_in_background(
        self, request_id: Hashable, lender: Snapshot | None = None, known: int = 0
    ) -> Snapshot:
        """For the engine: a snapshot whose bytes only `admit` will read. The current stream goes on.

        It shares what it can of the first `known` pages of `lender`, which must be of the same text.
        """
        return self._save(request_id, Loan(lender, known))

    def end_copies(self) -> None:
        """For the engine: the current stream waits for all copies in the background."""
        self.pools.background.join()

    def is_being_copied(self, request_id: Hashable) -> bool:
        """For the engine: whether a step with this request would wait for a copy in the background."""
        return self._request(request_id) in self.pools.background.ends

    def drop(self, snapshot: Snapshot) -> None:
        """Frees a snapshot. Requests that started from it go on. Dropping twice does nothing."""

        def drop() -> None:
            self.pools.background.wait_for([snapshot])
            snapshot.owner = None
            self.pools.host.free(snapshot.pages)

        if snapshot.owner is self.pools:
            self._guard.change(drop)

    def length(self, request_id: Hashable) -> int:
        """The request's tokens so far, those of the current step included."""
        return self._request(request_id).tokens

    def stats(self, wait: bool = True) -> CacheStats:
        """Pool use and read counts. It waits for the device.

        Without `wait`, any thread may call it, and the device's counts are those last published.
        """
        pools, residency, admission = self.pools, self.ledger.residency, self.ledger.admission
        arena, page = pools.arena, self.layout.host_page_bytes
        host_used = (pools.host.pages - pools.host.free_pages) * page
        if wait:
            self.meter.publish()
            self.meter.wait()
        reads, checks = self.meter.reads(), self.meter.checks()
        return CacheStats(
            pools={
                "gpu": PoolUsage(
                    arena.capacity_bytes,
                    admission.reserved_bytes(admission.total),
                    arena.held_bytes,
                ),
                "host": PoolUsage(pools.host.pages * page, host_used, host_used),
                "requests": PoolUsage(self.settings.max_requests, len(self._requests), len(self._requests)),
            },
            reads=reads,
            link=self.meter.link(reads, checks),
            checks=checks,
            spilled_pages=residency.spilled_pages,
            promoted_pages=residency.promoted_pages,
        )

    def corrupted(self) -> list[Hashable]:
        """The requests in which `verify_rows` has found a wrong row, and all that read their host pages.

        The host's copy may be the bad one, and a request that has fetched it sees no difference. If the
        check is on, this waits for the device.
        """
        if not self.pools.geometry.verified_rows:
            return []
        lines, host = self.meter.lines_with_wrong_rows(), self.pools.host

        def blame(found: list[Request]) -> None:
            host.blame(np.concatenate([request.host_pages for request in found]))
            for request in self._requests.values():
                request.suspect |= host.suspects(request.host_pages, request.sources)

        if found := [r for r in self._requests.values() if r.line in lines and not r.suspect]:
            self._guard.change(lambda: blame(found))
        return [request_id for request_id, request in self._requests.items() if request.suspect]

    def take_misses(self) -> dict[Hashable, int]:
        """For the engine: each request's misses from the last call up to the meter's last `publish`."""
        by_line = self.meter.take_misses()
        return {request_id: by_line[request.line] for request_id, request in self._requests.items()}

    def close(self) -> None:
        """Waits for the device and unpins the host pool. The memory goes with the last reference."""
        self._end_step()
        self._guard.closed = True
        self.pools.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, request_id: Hashable) -> Request:
        if request_id not in self._requests:
            raise RequestError(f"request {request_id!r} is not admitted")
        return self._requests[request_id]

    def _shared_pages(self, max_tokens: int, start: Snapshot | None) -> np.ndarray:
        """Checks what a new request asks for, and returns the host pages that it can share."""
        if start and start.owner is not self.pools:
            raise RequestError("the snapshot was dropped, or is another cache's")
        check_range(
            "max_tokens",
            max_tokens,
            max(start.tokens if start else 0, 1),
            self.settings.max_tokens,
            RequestError,
        )
        return start.rows[: start.tokens // self.layout.page_tokens] if start else np.empty(0, dtype=np.int64)

    def _save(self, request_id: Hashable, loan: Loan | None) -> Snapshot:
        self._guard.check()
        request, before = self._request(request_id), self._host_use()
        try:
            return snapshots.save(self.pools, request, loan)
        except BaseException as error:
            # A write-back that was cut short elsewhere may have left a READ that nothing waits for.
            loose = self.write_back and not isinstance(error, HisparseError | torch.OutOfMemoryError)
            if loose or self._host_use() != before:
                self._guard.fail(error)
            raise

    def _host_use(self) -> tuple[int, int]:
        return self.pools.host.free_pages, int(self.pools.host.references.sum())

    def _place(self, decide: Callable[[], T]) -> T:
        """Carries out what the ledger decides, also if a write-back ends that early."""

        def place() -> T:
            self._end_step()
            try:
                decided = decide()
            except TransferError:
                self.pools.rows.apply(self.ledger.placement())
                raise
            self.pools.rows.apply(self.ledger.placement())
            return decided

        return self._guard.change(place)

    def _end_step(self) -> None:
        """Pages may move now, which would leave the step's slots pointing at other rows."""
        if self._step:
            self._step.end()
        self._step = None
