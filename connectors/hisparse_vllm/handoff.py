"""The scheduler's end of prefill/decode: what to offer or import, and how long to hold it.

The state of all prompt tokens but the last is sent. The decoder computes that one, for its logits.
"""

import hashlib
import logging
from functools import partial
from itertools import chain
from typing import Any

import msgspec
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager
from vllm.v1.request import Request, RequestStatus

from hisparse.offload.guest.handoff import Offers, Tickets
from hisparse.offload.guest.orders import Cargo, Orders
from hisparse.offload.guest.ranks import Ranks
from hisparse.transport.settings import TransferSettings
from hisparse.units import ceil_div

_log = logging.getLogger("vllm.hisparse")


class Sender(Offers):
    """An offer pins its blocks itself: vLLM frees a request's oldest window block before it finishes."""

    def __init__(self, cache: KVCacheManager, readers: Ranks) -> None:
        super().__init__(readers)
        self._cache = cache
        self._waiting: dict[str, Request] = {}
        managers = cache.coordinator.single_type_managers
        self._has_ring = any(isinstance(manager, CircularBufferManager) for manager in managers)

    def admitted(self, request: Request) -> None:
        if not _asks(request, "do_remote_decode") or self.was_made(name := request.request_id):
            return
        if self._has_ring and request.max_tokens > 1:
            _log.warning(
                "Request %r is not handed over: its reply would overwrite it. Set max_tokens to 1", name
            )
        else:
            self._waiting[name] = request

    def add_orders(self, orders: Orders) -> None:
        self.add_revocations(orders)
        for name in self._waiting.keys() & orders.members.keys():
            if orders.members[name].end >= self._waiting[name].num_prompt_tokens:
                blocks, cargo = _cargo(self._cache, self._waiting.pop(name), held_tokens=0)
                for manager, own in zip(self._cache.coordinator.single_type_managers, blocks, strict=True):
                    manager.block_pool.touch(own)
                self.make(
                    name, cargo, partial(self._cache.block_pool.free_blocks, [*chain(*blocks)][::-1]), orders
                )

    def finished(self, request: Request) -> dict[str, Any] | None:
        self._waiting.pop(request.request_id, None)
        completed = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        params = self.finish(request.request_id, completed)
        return params and {"do_remote_prefill": True, "do_remote_decode": False} | params


class Receiver(Tickets):
    def __init__(self, cache: KVCacheManager, ranks: Ranks, settings: TransferSettings) -> None:
        super().__init__(ranks, settings)
        self._cache = cache

    def arrived(self, request: Request) -> None:
        try:
            if _asks(request, "do_remote_prefill"):
                self.accept(request.request_id, request.kv_transfer_params)
        except ValueError as error:
            _log.warning("Request %r is computed here. Its kv_transfer_params: %s", request.request_id, error)

    def importable_tokens(self, request: Request, held_tokens: int) -> int:
        return max(request.num_prompt_tokens - 1 - held_tokens, 0) if request.request_id in self else 0

    def admitted(self, request: Request, external_tokens: int, lent_tokens: int) -> None:
        """The history of the first `lent_tokens` of them comes from the host pool."""
        held = request.num_prompt_tokens - 1 - external_tokens
        cargo = _cargo(self._cache, request, held, lent_tokens)[1] if external_tokens else None
        self.use(request.request_id, cargo)


def warn_of_wrong_role(request: Request, flag: str, role: str) -> None:
    if _asks(request, flag):
        _log.warning("Request %r asks for %s, which a %s does not serve", request.request_id, flag, role)


def _asks(request: Request, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag)) and len(request.prompt_token_ids or ()) > 1


def _cargo(
    cache: KVCacheManager, request: Request, held_tokens: int, lent_tokens: int = 0
) -> tuple[list[list[KVCacheBlock]], Cargo]:
    tokens, managers = request.num_prompt_tokens - 1, cache.coordinator.single_type_managers
    blocks, skipped = [], []
    for manager in managers:
        first = manager.get_num_skipped_tokens(tokens) // manager.block_size
        cached = manager.prefix_cacheable(manager.manager_config)
        held = held_tokens * cached + lent_tokens * (manager is managers[0])
        skipped.append(max(held // manager.block_size - first, 0))
        own = manager.req_to_blocks[request.request_id]
        blocks.append(own[first + skipped[-1] : ceil_div(tokens, manager.block_size)])
    adapter = request.lora_request and request.lora_request.lora_name
    images = (image.identifier for image in request.mm_features)
    label = hashlib.sha256(
        msgspec.json.encode([list(request.prompt_token_ids), request.cache_salt, adapter, *images])
    ).digest()
    numbers = [[block.block_id for block in group] for group in blocks]
    return blocks, Cargo(label, numbers, managers[0].block_pool.host_pages(blocks[0]).tolist(), skipped)
