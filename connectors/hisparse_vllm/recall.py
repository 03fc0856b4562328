"""Tells the core's `Conversations` of vLLM's requests, their hashes and their blocks."""

from collections.abc import Mapping

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from hisparse.offload.guest.conversations import Blocks
from hisparse.offload.guest.orders import Orders
from hisparse.offload.request import Snapshot
from hisparse_vllm.manager import HistoryManager


class Recall:
    """vLLM allocates for a request right after it has asked what we hold, or else asks again."""

    def __init__(self, cache: KVCacheManager) -> None:
        self._history: HistoryManager = cache.coordinator.single_type_managers[0]
        self._conversations, self._page = self._history.conversations, self._history.block_size
        self._hashes_per_page = self._page // cache.block_pool.hash_block_size
        self._windows = [
            cache.coordinator.single_type_managers[group]
            for group in self._history.manager_config.params.open_groups
        ]
        self._requests: dict[str, Request] = {}
        self._found: tuple[Snapshot, range, bool] | None = None

    def look_up(self, request: Request, held_tokens: int, imports: bool) -> int:
        """The tokens that the host pool has beyond those held. An import brings its own windows."""
        index, hashes = self._conversations.index, self._hashes(request, request.get_max_cache_hit_length())
        if imports or not self._windows:
            snapshot, pages = index.lender(hashes)
        else:
            pages = len(snapshot.rows) if (snapshot := index.find(hashes)) else 0
        wanted = range(held_tokens // self._page, pages)
        self._found = (snapshot, wanted, imports) if snapshot and wanted else None
        self._history.lent = {request.request_id: snapshot.rows[wanted.start : pages]} if snapshot else {}
        return len(wanted) * self._page

    def admitted(self, request: Request, external_tokens: int) -> int:
        """Returns how many of the external tokens come from the host pool."""
        self._requests[request.request_id] = request
        found, self._found = self._found, None
        if not (found and external_tokens):
            return 0
        snapshot, wanted, imports = found
        blocks = self._blocks(request.request_id, wanted.stop)
        self._conversations.restore(
            snapshot, wanted.start, blocks._replace(windows=()) if imports else blocks
        )
        return len(wanted) * self._page

    def add_orders(self, orders: Orders, new: Mapping[str, int]) -> None:
        """`new` has the first token of each request that starts or starts again."""
        conversations, page = self._conversations, self._page
        for name, start in new.items():
            request = self._requests[name]
            conversations.begin(name, self._hashes(request, request.num_tokens - 1), start)
        for name, member in orders.members.items():
            request = self._requests[name]
            hashed = len(request.block_hashes) // self._hashes_per_page
            for edge in conversations.due(name, min(member.end // page, hashed)):
                conversations.save(name, self._hashes(request, edge * page), self._blocks(name, edge))
        orders.restores, orders.saves = conversations.take_copies()

    def finished(self, request: Request) -> None:
        self._requests.pop(request.request_id, None)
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
