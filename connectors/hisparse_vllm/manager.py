"""The scheduler's side of offload: a host page for each block of history, and extra blocks for each request.

Every decision is made here, once, so tensor-parallel ranks cannot differ.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from hisparse.offload.host import HostPages
from hisparse.units import ceil_div
from hisparse_vllm.plan import Plan
from hisparse_vllm.tables import Growth


@dataclass
class _Holding:
    host_pages: list[int] = field(default_factory=list)
    extra: list[KVCacheBlock] = field(default_factory=list)
    told: tuple[int, int] = (0, 0)  # How many of each the workers know of.


class HistoryManager(FullAttentionManager):
    """A host page has one reference for its block, and one for each user. Without users it is *idle*."""

    @dataclass(frozen=True, slots=True)
    class Params(FullAttentionManager.Params):
        plan: Plan
        block_bytes: int

    @classmethod
    def max_allocated_blocks_per_request(cls, config: Any, *others: Any) -> int:
        pages = super().max_allocated_blocks_per_request(config, *others)
        return pages + config.params.plan.extra_blocks(pages, config.params.block_bytes)

    def __init__(self, *positional: Any, **named: Any) -> None:
        super().__init__(*positional, **named)
        self.plan: Plan = self.manager_config.params.plan
        self.block_bytes: int = self.manager_config.params.block_bytes
        self._host = HostPages(self.plan.host_pages)
        self._page_of: dict[int, int] = {}
        self._idle: OrderedDict[int, object] = OrderedDict()  # Cached blocks and their hashes, oldest first.
        self._holdings: dict[str, _Holding] = defaultdict(_Holding)

    @property
    def available_host_pages(self) -> int:
        return self._host.free_pages + len(self._idle)

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Sequence[KVCacheBlock],
        total_computed_tokens: int,
        num_local_computed_tokens: int,
        *positional: Any,
        **named: Any,
    ) -> int:
        held, pages = self._holdings.get(request_id) or _Holding(), ceil_div(num_tokens, self.block_size)
        wanted = (
            pages - len(held.host_pages) - sum(hit.block_id not in self._idle for hit in new_computed_blocks)
        )
        if total_computed_tokens > num_local_computed_tokens:
            # An import cannot be preempted, so it leaves a page for everyone's next step.
            wanted += len(self._holdings) + 1
        if wanted > self.available_host_pages:
            return self.block_pool.num_gpu_blocks + 1  # vLLM then waits or preempts, as for its own pool.
        known = total_computed_tokens, num_local_computed_tokens
        history = super().get_num_blocks_to_allocate(
            request_id, num_tokens, new_computed_blocks, *known, *positional, **named
        )
        return history + max(self.plan.extra_blocks(pages, self.block_bytes) - len(held.extra), 0)

    def add_local_computed_blocks(self, request_id: str, hits: Sequence[KVCacheBlock], *others: int) -> None:
        super().add_local_computed_blocks(request_id, hits, *others)
        self._holdings[request_id].host_pages += self.share(hits)

    def allocate_new_blocks(self, request_id: str, *others: int) -> list[KVCacheBlock]:
        """vLLM calls this after it has added prefix hits and imported blocks, so it serves those too."""
        new = super().allocate_new_blocks(request_id, *others)
        held, blocks = self._holdings[request_id], self.req_to_blocks[request_id]
        if unpaired := blocks[len(held.host_pages) :]:
            held.host_pages += self._pair(unpaired)
        if (missing := self.plan.extra_blocks(len(blocks), self.block_bytes) - len(held.extra)) > 0:
            held.extra += self.block_pool.get_new_blocks(missing)
        return new

    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        blocks = super().pop_blocks_for_free(request_id)
        self.unshare(blocks)
        return [*blocks, *self._holdings.pop(request_id, _Holding()).extra]

    def growth(self, request_id: str, from_start: bool) -> Growth | None:
        held = self._holdings[request_id]
        (pages, blocks), held.told = (
            (0, 0) if from_start else held.told,
            (len(held.host_pages), len(held.extra)),
        )
        if pages == len(held.host_pages):
            return None
        return Growth(held.host_pages[pages:], [block.block_id for block in held.extra[blocks:]])

    def host_pages(self, blocks: Sequence[KVCacheBlock]) -> list[int]:
        return [self._page_of[block.block_id] for block in blocks]

    def share(self, blocks: Sequence[KVCacheBlock]) -> list[int]:
        for block in blocks:
            self._idle.pop(block.block_id, None)
        return self._host.share(np.array(self.host_pages(blocks), dtype=np.int64)).tolist()

    def unshare(self, blocks: Sequence[KVCacheBlock]) -> None:
        pages = np.array(self.host_pages(blocks), dtype=np.int64)
        self._host.free(pages)
        # A prefix loses its last pages first, as in vLLM's pool.
        for place in np.flatnonzero(self._host.references[pages] == 1)[::-1]:
            block = blocks[place]
            self._idle[block.block_id] = block.block_hash
            if block.block_hash is None:
                self._reclaim(block.block_id)

    def _pair(self, blocks: Sequence[KVCacheBlock]) -> list[int]:
        for block in blocks:
            if block.block_id in self._idle:  # vLLM has evicted what it held.
                self._reclaim(block.block_id)
        while self._host.free_pages < len(blocks):
            self._reclaim(next(iter(self._idle)))
        pages = self._host.share(self._host.allocate(len(blocks))).tolist()
        self._page_of.update((block.block_id, page) for block, page in zip(blocks, pages, strict=True))
        return pages

    def _reclaim(self, block_id: int) -> None:
        """Frees an idle page. Its block must be no prefix hit from now on, unless it has a new use."""
        if self._idle.pop(block_id) == self.block_pool.blocks[block_id].block_hash:
            self.block_pool.evict_blocks({block_id})
        self._host.free(np.array([self._page_of.pop(block_id)]))
