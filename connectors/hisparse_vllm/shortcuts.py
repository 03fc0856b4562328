"""Spares vLLM's scheduler work that changes nothing. With several times the batch, it would set the pace."""

from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager
from vllm.v1.request import Request, RequestStatus


def take_shortcuts(cache: KVCacheManager) -> None:
    _cache_only_at_edges(cache.coordinator)
    _allocate_only_at_edges(cache)
    # For a connector, vLLM lists the blocks of each request that ends: 50,000 numbers for 128K tokens.
    cache.get_block_ids_for_computed_tokens = lambda *arguments, **options: ()


def _cache_only_at_edges(coordinator: Any) -> None:
    """Only a whole page is cached, yet vLLM looks at every group in each step."""
    stock, history = coordinator.cache_blocks, coordinator.single_type_managers[0]

    def cache_blocks(request: Request, tokens: int) -> None:
        if tokens // history.block_size > history.num_cached_block.get(request.request_id, 0):
            stock(request, tokens)

    coordinator.cache_blocks = cache_blocks


def _allocate_only_at_edges(cache: KVCacheManager) -> None:
    """While the smallest blocks have room, all have. A window frees its oldest as it takes the next."""
    stock = cache.allocate_slots
    growing = [m for m in cache.coordinator.single_type_managers if not isinstance(m, CircularBufferManager)]
    finest = min(growing, key=lambda manager: manager.block_size)

    def allocate_slots(request: Request, tokens: int, *others: Any, **options: Any) -> KVCacheBlocks | None:
        if request.status == RequestStatus.RUNNING:
            blocks, end = finest.req_to_blocks[request.request_id], request.num_computed_tokens + tokens
            if end + options.get("num_lookahead_tokens", 0) <= len(blocks) * finest.block_size:
                done = request.num_computed_tokens - request.num_in_flight_tokens
                left = finest.get_num_skipped_tokens(done) // finest.block_size
                # One block behind the window can wait, but not the thousands that a prompt's chunk leaves.
                if left < 2 or blocks[left - 2].is_null:
                    cache.cache_blocks(request, min(end, request.num_tokens))
                    return cache.empty_kv_cache_blocks
        return stock(request, tokens, *others, **options)

    cache.allocate_slots = allocate_slots
