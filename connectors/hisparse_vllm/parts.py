"""The history's blocks, several of which share a block of vLLM's pool. Each has a host page for its rows."""

from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile
from typing import Any

import numpy as np
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import FreeKVCacheBlockQueue, KVCacheBlock

from hisparse.offload.holds import Holds
from hisparse.offload.host_pages import HostPages
from hisparse.offload.prefixes import PrefixIndex
from hisparse.units import ceil_div


class PartPool(BlockPool):
    """A block of `whole` has a reference for each of its parts that is in use.

    A cached part that nobody uses is *idle*, and waits in the free queue, oldest first. It is forgotten when
    its block is given to another use, or when its host page is needed.
    """

    host: HostPages
    remembered: PrefixIndex

    def __init__(self, whole: BlockPool, parts: int, host_pages: int) -> None:
        self._whole, self._parts = whole, parts
        self._users = Holds(host_pages)  # By host page: its parts that are in use.
        super().__init__(
            whole.num_gpu_blocks * parts,
            whole.enable_caching,
            whole.hash_block_size,
            whole.enable_kv_cache_events,
            num_hash_lookahead_tokens=whole.num_hash_lookahead_tokens,
        )
        self.free_block_queue = FreeKVCacheBlockQueue([])
        self.host_page = np.full(self.num_gpu_blocks, -1)
        self._idle_since = np.zeros_like(self.host_page)  # By the clock of `remembered`.

    @property
    def kv_event_queue(self) -> list[Any]:
        return self._whole.kv_event_queue

    @kv_event_queue.setter
    def kv_event_queue(self, queue: list[Any]) -> None:
        """The scheduler takes the events of both pools from the whole one."""

    @property
    def available_host_pages(self) -> int:
        """Free, or held only by idle parts and remembered conversations."""
        return self.host.pages - self._users.held

    def count_available(self, host_pages: np.ndarray) -> int:
        return self._users.count_unheld(host_pages)

    def host_pages(self, parts: Sequence[KVCacheBlock]) -> np.ndarray:
        return self.host_page[[part.block_id for part in parts]]

    def blocks_needed(self, hits: Sequence[KVCacheBlock], last: Sequence[KVCacheBlock], count: int) -> int:
        """The free blocks that it takes to use the `hits`, and to add `count` parts after the `last` one."""
        idle = {block.block_id for block in map(self._block_of, hits) if not block.ref_cnt}
        return len(idle) + ceil_div(max(count - len(self._unused_after(last)), 0), self._parts)

    def take(self, last: Sequence[KVCacheBlock], count: int) -> tuple[list[KVCacheBlock], list[int]]:
        """New parts to follow the `last` one, and the blocks that were taken for them."""
        parts = self._unused_after(last)[:count]
        blocks = self._whole.get_new_blocks(ceil_div(count - len(parts), self._parts))
        parts = [*parts, *(part for block in blocks for part in self._parts_of(block))][:count]
        for part in parts:
            part.ref_cnt = 1
            self._block_of(part).ref_cnt += 1
        for block in blocks:
            block.ref_cnt -= 1
        return parts, [block.block_id for block in blocks]

    def pair(self, parts: Sequence[KVCacheBlock], host_pages: np.ndarray) -> None:
        self.host_page[[part.block_id for part in parts]] = self.host.share(host_pages)
        self._users.add(host_pages)

    def make_host_room(self, pages: int, kept: np.ndarray) -> bool:
        """Evicts until so many are free, if the available ones that are not `kept` suffice."""
        if self.host.free_pages < pages and self.available_host_pages - self.count_available(kept) < pages:
            return False
        while self.host.free_pages < pages:
            oldest = next(self.free_block_queue.iter_blocks_after(None), None)
            if oldest is None or self.remembered.goes_before(
                self.host_page[oldest.block_id], self._idle_since[oldest.block_id]
            ):
                evicted = self.remembered.evict()
                assert evicted, "a host page is held by nothing that is known"
                continue
            self.forget([oldest])
            if not self._holds_prefix(block := self._block_of(oldest)):
                self._whole.deprioritize_blocks([block])
        return True

    def touch(self, parts: Sequence[KVCacheBlock]) -> None:
        idle = [part for part in parts if not part.ref_cnt]
        self._users.add(self.host_pages(idle))
        self._whole.touch([*map(self._block_of, idle)])
        super().touch(parts)

    def free_blocks(self, parts: Iterable[KVCacheBlock], evict_first: bool = False) -> None:
        unused = []
        for part in parts:
            part.ref_cnt -= 1
            if not part.ref_cnt:
                unused.append(part)
        self._users.remove(self.host_pages(unused))
        self.free_block_queue.append_n(unused)
        self._idle_since[[part.block_id for part in unused]] = self.remembered.clock
        self.forget([part for part in unused if part.block_hash is None or evict_first])
        for number, neighbours in groupby(unused, lambda part: part.block_id // self._parts):
            references = [block := self._whole.blocks[number]] * len([*neighbours])
            if self._holds_prefix(block):
                self._whole.unpin_blocks(references, self._reused)
            else:
                self._whole.free_blocks(references)

    def reset_prefix_cache(self) -> bool:
        return True  # The whole pool's reset counts as a reuse of every block.

    def _reused(self, block: KVCacheBlock) -> None:
        self.forget([part for part in self._parts_of(block) if part.block_hash is not None])

    def forget(self, idle: list[KVCacheBlock]) -> None:
        for part in idle:
            self.free_block_queue.remove(part)
            self._maybe_evict_cached_block(part)
        if idle:
            self.host.free(self.host_pages(idle))

    def _unused_after(self, last: Sequence[KVCacheBlock]) -> list[KVCacheBlock]:
        """`last` is one part, or none."""
        later = [self._parts_of(self._block_of(part))[part.block_id % self._parts + 1 :] for part in last]
        return [*takewhile(lambda part: not part.ref_cnt and part.block_hash is None, *later or [[]])]

    def _holds_prefix(self, block: KVCacheBlock) -> bool:
        return any(part.block_hash is not None for part in self._parts_of(block))

    def _block_of(self, part: KVCacheBlock) -> KVCacheBlock:
        return self._whole.blocks[part.block_id // self._parts]

    def _parts_of(self, block: KVCacheBlock) -> list[KVCacheBlock]:
        return self.blocks[block.block_id * self._parts : (block.block_id + 1) * self._parts]
