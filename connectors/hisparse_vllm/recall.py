"""Tells the core's `Conversations` of vLLM's requests, their hashes and their blocks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from hisparse.offload.guest.conversations import Blocks
from hisparse.offload.guest.orders import Orders
from hisparse.offload.request import Snapshot
from hisparse.units import ceil_div
from hisparse_vllm.manager import HistoryManager


class _Found(NamedTuple):
    snapshot: Snapshot
    pages: range
    imports: bool
    parks: bool


def may_park(config: VllmConfig) -> bool:
    """Whether a request may wait for its blocks outside the batch, as one of vLLM's asynchronous loads."""
    scheduler = config.scheduler_config
    # vLLM cannot reset its cache for new weights while a request waits so.
    resets = (
        config.model_config.enable_sleep_mode or config.weight_transfer_config or envs.VLLM_SERVER_DEV_MODE
    )
    # At such a limit it would hold up the whole queue.
    limited = scheduler.max_num_inflight_kv_loads or scheduler.max_async_kv_loads_per_step
    # Unless vLLM has checked that all of its tokens fit, two could each hold what the other needs.
    return scheduler.scheduler_reserve_full_isl and not (resets or limited)


def _hold_windows_at_edges(coordinator: Any, page: int, reach: int) -> None:
    """Accepted drafts may carry a reply `reach` tokens past an edge before its hash lets it be saved."""
    stock = coordinator.remove_skipped_blocks

    def remove_skipped_blocks(name: str, tokens: int, num_prompt_tokens: int | None = None) -> None:
        if tokens > (num_prompt_tokens or 0) and tokens % page <= reach:
            tokens -= tokens % page
        stock(name, tokens, num_prompt_tokens)

    coordinator.remove_skipped_blocks = remove_skipped_blocks


class Recall:
    """vLLM allocates for a request right after it has asked what we hold, or else asks again."""

    def __init__(self, cache: KVCacheManager, config: VllmConfig) -> None:
        self._history: HistoryManager = cache.coordinator.single_type_managers[0]
        self._conversations, self._page = self._history.conversations, self._history.block_size
        self._hashes_per_page = self._page // cache.block_pool.hash_block_size
        self._windows = [
            cache.coordinator.single_type_managers[group]
            for group in self._history.manager_config.params.open_groups
        ]
        self._requests: dict[str, Request] = {}
        self._found: _Found | None = None
        self._resumed: list[str] = []
        self._drafts = config.speculative_config is not None
        self._may_park = may_park(config)
        if self._drafts:
            reach = config.num_speculative_tokens + config.num_hash_lookahead_tokens
            _hold_windows_at_edges(cache.coordinator, self._page, reach)

    @property
    def parks(self) -> bool:
        """Whether the request of the last `look_up` is to sit out the step that brings its blocks back."""
        return bool(self._found and self._found.parks)

    def look_up(self, request: Request, held_tokens: int, imports: bool) -> int:
        """The tokens that the host pool has beyond those held. An import brings its own windows."""
        index, hashes = self._conversations.index, self._hashes(request, request.get_max_cache_hit_length())
        if imports or not self._windows:
            snapshot, pages = index.lender(hashes)
        else:
            pages = len(snapshot.rows) if (snapshot := index.find(hashes)) else 0
        wanted = range(held_tokens // self._page, pages)
        parks = self._may_park and not imports and self._conversations.belongs_in_background(len(wanted))
        self._found = _Found(snapshot, wanted, imports, parks) if snapshot and wanted else None
        self._history.lent = {request.request_id: snapshot.rows[wanted.start : pages]} if snapshot else {}
        return len(wanted) * self._page

    def admitted(self, request: Request, external_tokens: int) -> int:
        """Returns how many of the external tokens come from the host pool."""
        self._requests[request.request_id] = request
        found, self._found = self._found, None
        if not (found and external_tokens):
            return 0
        (snapshot, wanted, imports, parks), name = found, request.request_id
        blocks = self._blocks(name, wanted.stop)
        blocks = blocks._replace(windows=()) if imports else blocks
        self._conversations.restore(snapshot, wanted.start, blocks, runs_now=not (imports or parks))
        if parks:
            self._resumed.append(name)
            self._history.parked[name] = ceil_div(request.num_tokens, self._page) - wanted.stop
        return len(wanted) * self._page

    def add_orders(self, orders: Orders, new: Mapping[str, int]) -> None:
        """`new` has the first token of each request that starts or starts again."""
        conversations, page = self._conversations, self._page
        for name, start in new.items():
            request = self._requests[name]
            self._history.parked.pop(name, None)
            conversations.begin(
                name, self._hashes(request, request.num_tokens - 1), request.num_tokens, start
            )
        for name, member in orders.members.items():
            request = self._requests[name]
            hashed = len(request.block_hashes) // self._hashes_per_page
            for edge in conversations.due(name, min(member.end // page, hashed)):
                # Rejected drafts may move the step's start back, as far as the last known token.
                early = edge * page <= min(member.end - member.tokens, request.num_tokens - self._drafts)
                conversations.save(name, self._hashes(request, edge * page), self._blocks(name, edge), early)
        conversations.add_copies(orders)
        orders.resumed, self._resumed = self._resumed, []

    def finished(self, request: Request) -> None:
        self._requests.pop(request.request_id, None)
        self._history.parked.pop(request.request_id, None)
        self._conversations.end(request.request_id)

    def _hashes(self, request: Request, tokens: int) -> list[bytes]:
        """vLLM chains its hashes, so a page's last one names all up to there."""
        step = self._hashes_per_page
        return request.block_hashes[step - 1 : tokens // self._page * step : step]

    def _blocks(self, name: str, pages: int) -> Blocks:
        tokens, windows = pages * self._page, []
        for manager in self._windows:
            first = manager.get_num_skipped_tokens(tokens) // manager.block_size
            windows += manager.req_to_blocks[name][first : tokens // manager.block_size]
        history = [part.block_id for part in self._history.req_to_blocks[name][:pages]]
        whole = not any(block.is_null for block in windows)
        return Blocks(history, [block.block_id for block in windows] * whole)
