"""How many of the longest requests can decode at once. vLLM's figure charges each for a prefill step."""

from typing import Any, NamedTuple

from vllm.config import VllmConfig

from hisparse.units import ceil_div


class Capacity(NamedTuple):
    stock: int
    by_gpu: int
    by_host: int


def capacity(config: VllmConfig, cache: Any) -> Capacity:
    """`cache` is the scheduler's KVCacheConfig."""
    (history, *windows), blocks = cache.kv_cache_groups, cache.num_blocks - 1
    params, pages = history.manager_config.params, history.max_num_blocks_per_req(config)
    in_flight = config.max_concurrent_batches * (1 + config.num_speculative_tokens)
    window_blocks = sum(ceil_div(g.sliding_window_reach + in_flight, g.block_size) + 1 for g in windows)
    stock_block_bytes = max(params.history_bytes + params.plan.geometry.page_bytes, params.block_bytes)
    return Capacity(
        stock=blocks * params.block_bytes // stock_block_bytes // (pages + window_blocks),
        by_gpu=blocks // (history.max_allocated_blocks_per_request(config) + window_blocks),
        by_host=params.plan.host_pages // pages,
    )
