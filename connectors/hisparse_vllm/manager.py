"""Joins vLLM's scheduler to the ledger: vLLM asks for blocks of history, and the ledger's pages follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock, resolve_block_hashes
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

from hisparse.offload.guest.blocks import least_blocks
from hisparse.offload.guest.conversations import Conversations
from hisparse.offload.guest.plan import Plan
from hisparse.offload.ledger import Ledger
from hisparse.units import ceil_div
from hisparse_vllm.parts import PartPool

_CALM_STEPS = 64  # vLLM's windows take and free blocks at every step, and thousands during a prompt.
_NO_PAGES = np.empty(0, dtype=np.int64)
_PREFIX_SHARE = 4  # A quarter of the pool holds as many cached tokens as all of it does without offload.


class _Lender:
    """vLLM's pool, as the ledger takes pages from it. To vLLM, pages that can be spilled count as free."""

    def __init__(self, pool: BlockPool, parts: PartPool) -> None:
        self._pool, self._parts = pool, parts
        self._unused, self._take = pool.get_num_free_blocks, pool.get_new_blocks

    def free_blocks(self) -> int:
        """Less those that pages leave to the prefix cache: a lost prefix costs more than their misses.

        That is a block for each idle part, since parts may be scattered and their windows are cached too.
        """
        return self._unused() - min(
            self._parts.get_num_free_blocks(), len(self._pool.blocks) // _PREFIX_SHARE
        )

    def take(self, count: int) -> list[int]:
        return [block.block_id for block in self._take(count)]

    def give_back(self, blocks: list[int]) -> None:
        self._pool.free_blocks([self._pool.blocks[block] for block in blocks])

    def keep(self, numbers: list[int], reused: Callable[[int], None]) -> None:
        blocks = [self._pool.blocks[number] for number in numbers]
        self._pool.unpin_blocks(blocks, lambda block: reused(block.block_id))
        self._pool.deprioritize_blocks(blocks)  # They go before any cached prefix.

    def reclaim(self, blocks: list[int]) -> None:
        self._pool.touch([self._pool.blocks[block] for block in blocks])

    def spill_on_demand(self, ledger: Ledger, block_bytes: int) -> None:
        def get_new_blocks(count: int) -> list[KVCacheBlock]:
            if count and count > self.free_blocks() and ledger.spillable_bytes:
                ledger.make_room(count * block_bytes)
            return self._take(count)

        self._pool.get_new_blocks = get_new_blocks
        self._pool.get_num_free_blocks = lambda: self._unused() + ledger.spillable_bytes // block_bytes


class HistoryManager(FullAttentionManager):
    """Its `block_pool` holds parts, but it counts in whole blocks, as vLLM's admission does."""

    @dataclass(frozen=True, slots=True)
    class Params(FullAttentionManager.Params):
        plan: Plan
        block_bytes: int  # Of all pipeline stages together, as are the next.
        history_bytes: int
        parts: int
        window_blocks: int  # The most that the other groups take for a request.
        open_groups: tuple[int, ...]  # Those of them that tokens after a page edge read before it.

    @classmethod
    def max_allocated_blocks_per_request(cls, config: Any, *others: Any) -> int:
        pages, params = super().max_allocated_blocks_per_request(config, *others), config.params
        return ceil_div(pages, params.parts) + least_blocks(params.plan.geometry, params.block_bytes, pages)

    def __init__(self, group: Any, block_pool: BlockPool, **named: Any) -> None:
        params = group.manager_config.params
        self.plan: Plan = params.plan
        self.block_bytes: int = params.block_bytes
        self._most_blocks = block_pool.num_gpu_blocks - 1 - params.window_blocks
        lender = _Lender(block_pool, parts := PartPool(block_pool, params.parts, self.plan.host_pages))
        self.ledger = self.plan.ledger(lender, self.block_bytes, _CALM_STEPS)
        self.conversations = Conversations(
            self.ledger, self.block_bytes, params.parts, parts.make_host_room, bool(params.open_groups)
        )
        parts.host, parts.remembered = self.ledger.host, self.conversations.index
        super().__init__(group, block_pool=parts, **named)
        lender.spill_on_demand(self.ledger, self.block_bytes)
        gpu_usage = block_pool.get_usage  # Routers balance by it, so it becomes that of the fuller pool.
        block_pool.get_usage = lambda: max(gpu_usage(), 1 - parts.available_host_pages / self.plan.host_pages)
        self._being_written: set[int] = set()  # Parts that are cached already, but that this step fills.
        self.lent: dict[str, np.ndarray] = {}  # The host pages with which a request's external tokens begin.
        self._borrowed = _NO_PAGES
        self.prompt_tokens = 0  # Of the request that vLLM is about to admit.
        # Requests that resume in the background, and the host pages that their new tokens will need.
        self.parked: dict[str, int] = {}

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        hits: Sequence[KVCacheBlock],
        total_computed_tokens: int,
        num_local_computed_tokens: int,
        *positional: Any,
        **named: Any,
    ) -> int:
        held, ledger, pool = self.req_to_blocks.get(request_id, ()), self.ledger, self.block_pool
        if (pages := ceil_div(num_tokens, self.block_size)) <= len(held):
            return 0
        new = max(pages - len(held) - len(hits), 0)
        host_pages = new + pool.count_available(pool.host_pages(hits))
        if not held:
            host_pages += sum(self.parked.values())
        if total_computed_tokens > num_local_computed_tokens:
            lent = self.lent.get(request_id, _NO_PAGES)
            # A load cannot be preempted, so it leaves a page for everyone's next step.
            host_pages += pool.count_available(lent) - len(lent) + len(ledger.requests) + 1
        if (
            host_pages > pool.available_host_pages
            or not (held or ledger.free_lines)
            or any(hit.block_id in self._being_written for hit in hits)
        ):
            return pool.num_gpu_blocks + 1  # vLLM then waits or preempts, as for its own pool.
        own = ledger.admission.need(pages, True) - ledger.admission.need(len(held), True)
        needed = pool.blocks_needed(hits, (hits or held)[-1:], new) + own.least // self.block_bytes
        if hits and needed > self._most_blocks:  # They lie so far apart that only a new prefill fits.
            pool.forget([hit for hit in hits if not hit.ref_cnt])
            return pool.num_gpu_blocks + 1
        return needed

    def allocate_external_computed_blocks(self, request_id: str, *arguments: Any, **options: Any) -> None:
        """`allocate_new_blocks` follows, and serves these too."""
        self._borrowed = self.lent.pop(request_id, _NO_PAGES)

    def allocate_new_blocks(self, request_id: str, num_tokens: int, *others: int) -> list[KVCacheBlock]:
        held, ledger, pool = self.req_to_blocks[request_id], self.ledger, self.block_pool
        if (request := ledger.requests.get(request_id)) and num_tokens <= len(held) * self.block_size:
            return []
        pages = max(ceil_div(num_tokens, self.block_size), len(held))
        new, blocks = pool.take(held[-1:], pages - len(held))
        if self._record_new_block_ids:
            self.new_block_ids += blocks
        borrowed, self._borrowed = self._borrowed, _NO_PAGES
        pool.pair(new[: len(borrowed)], borrowed)
        held += new[: len(borrowed)]
        fresh = new[len(borrowed) :]
        pool.make_host_room(len(fresh), _NO_PAGES)
        if request:
            ledger.grow(request, pages * self.block_size, offloaded=True)
        else:
            shared = pool.host_pages(held)
            request = ledger.admit(request_id, pages * self.block_size, True, shared, self.prompt_tokens)
        pool.pair(fresh, request.host_pages[len(held) :])
        held += fresh
        return new

    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        if request_id in self.ledger.requests:
            self.ledger.release(request_id)
        return super().pop_blocks_for_free(request_id)

    def cache_blocks(self, request: Request, *arguments: Any, **options: Any) -> None:
        name = request.request_id
        before = self.num_cached_block.get(name, 0)
        super().cache_blocks(request, *arguments, **options)
        if (after := self.num_cached_block.get(name, 0)) > before:
            self._being_written.update(part.block_id for part in self.req_to_blocks[name][before:after])

    def reset_prefix_cache(self) -> None:
        self.conversations.forget_all()

    def new_step_starts(self) -> None:
        super().new_step_starts()
        self._being_written.clear()

    def prefix_is_being_written(self, request: Request, tokens: int) -> bool:
        """Such a request waits one step, so that no rank reads host rows in the step that writes them."""
        if not (tokens and self._being_written):
            return False
        hashes = resolve_block_hashes(request.block_hashes, self.block_pool.hash_block_size, self.block_size)
        hits = (
            self.block_pool.get_cached_block(hashes[page], [0]) for page in range(tokens // self.block_size)
        )
        return any(hit and hit[0].block_id in self._being_written for hit in hits)
