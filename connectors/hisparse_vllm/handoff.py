"""The scheduler's end of prefill/decode: what to offer or import, and how long to hold it.

The state of all prompt tokens but the last is sent. The decoder computes that one, for its logits.
"""

import hashlib
import itertools
import logging
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request, RequestStatus

from hisparse.transport.settings import TransferSettings
from hisparse.transport.wire import Ticket
from hisparse.units import ceil_div
from hisparse_vllm.messages import Orders, Report
from hisparse_vllm.transfers import Cargo

_log = logging.getLogger("vllm.hisparse")


class _Params(msgspec.Struct):
    """Our part of `kv_transfer_params`, which comes from a client."""

    hisparse_version: Literal[1]
    hisparse_tickets: list[Ticket]


@dataclass
class _Offer:
    blocks: list[list[KVCacheBlock]]
    tickets: list[Any]  # By rank.
    ranks_done: int = 0


class Sender:
    """An offer pins its blocks itself: vLLM frees a request's oldest window block before it finishes."""

    def __init__(self, cache: KVCacheManager, ranks: int) -> None:
        self._cache, self._ranks = cache, ranks
        self._numbers = itertools.count()
        self._waiting: dict[str, Request] = {}
        self._latest: dict[str, int] = {}
        self._revoked: list[int] = []
        self.offers: dict[int, _Offer] = {}

    def admitted(self, request: Request) -> None:
        if _asks(request, "do_remote_decode") and request.request_id not in self._latest:
            self._waiting[request.request_id] = request

    def add_orders(self, scheduled: dict[str, int], orders: Orders) -> None:
        orders.revoked, self._revoked = self._revoked, []
        for name in self._waiting.keys() & scheduled.keys():
            request = self._waiting[name]
            if request.num_computed_tokens + scheduled[name] >= request.num_prompt_tokens:
                del self._waiting[name]
                blocks, cargo = _cargo(self._cache, request, held_tokens=0)
                for manager, own in zip(self._cache.coordinator.single_type_managers, blocks, strict=True):
                    manager.block_pool.touch(own)
                number = self._latest[name] = next(self._numbers)
                self.offers[number], orders.offers[number] = _Offer(blocks, [None] * self._ranks), cargo

    def finished(self, request: Request) -> dict[str, Any] | None:
        self._waiting.pop(request.request_id, None)
        if (number := self._latest.pop(request.request_id, None)) not in self.offers:
            return None
        if request.status not in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED):
            self._revoked.append(number)
            return None
        # The workers' tickets may come with this same step. `heard` fills the list before the reply is sent.
        tickets = self.offers[number].tickets
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "hisparse_version": 1,
            "hisparse_tickets": tickets,
        }

    def heard(self, report: Report) -> None:
        for number, rank, ticket in report.tickets:
            self.offers[number].tickets[rank] = msgspec.to_builtins(ticket)
        for number in report.ended:
            offer = self.offers[number]
            offer.ranks_done += 1
            if offer.ranks_done == self._ranks:
                del self.offers[number]
                self._cache.block_pool.free_blocks(reversed([*itertools.chain(*offer.blocks)]))


class Receiver:
    """A ticket is used once. After a failure or a preemption the request is computed here."""

    def __init__(self, cache: KVCacheManager, ranks: int, settings: TransferSettings) -> None:
        self._cache, self._ranks, self._settings = cache, ranks, settings
        self._tickets: dict[str, list[Ticket]] = {}
        self.pulls: list[tuple[str, list[Ticket], Cargo | None]] = []

    def arrived(self, request: Request) -> None:
        if not _asks(request, "do_remote_prefill"):
            return
        try:
            tickets = msgspec.convert(request.kv_transfer_params, _Params).hisparse_tickets
            if len(tickets) != self._ranks:
                raise ValueError(f"the prefill server has {len(tickets)} ranks, and this one {self._ranks}")
            if refused := [ticket.host for ticket in tickets if not self._settings.allows(ticket.host)]:
                raise ValueError(f"{refused[0]!r} is not among the allowed peers")
            self._tickets[request.request_id] = tickets
        except ValueError as error:
            _log.warning("Request %r is computed here. Its kv_transfer_params: %s", request.request_id, error)

    def importable_tokens(self, request: Request, held_tokens: int) -> int:
        return (
            max(request.num_prompt_tokens - 1 - held_tokens, 0) if request.request_id in self._tickets else 0
        )

    def admitted(self, request: Request, imported_tokens: int) -> None:
        if tickets := self._tickets.pop(request.request_id, None):
            held = request.num_prompt_tokens - 1 - imported_tokens
            cargo = _cargo(self._cache, request, held)[1] if imported_tokens else None
            self.pulls.append((request.request_id, tickets, cargo))

    def finished(self, request: Request) -> None:
        self.admitted(request, imported_tokens=0)


def _asks(request: Request, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag)) and len(request.prompt_token_ids or ()) > 1


def _cargo(
    cache: KVCacheManager, request: Request, held_tokens: int
) -> tuple[list[list[KVCacheBlock]], Cargo]:
    tokens, managers = request.num_prompt_tokens - 1, cache.coordinator.single_type_managers
    blocks, skipped = [], []
    for manager in managers:
        first = manager.get_num_skipped_tokens(tokens) // manager.block_size
        skipped.append(max(held_tokens // manager.block_size - first, 0))
        own = manager.req_to_blocks[request.request_id]
        blocks.append(own[first + skipped[-1] : ceil_div(tokens, manager.block_size)])
    adapter = request.lora_request and request.lora_request.lora_name
    label = hashlib.sha256(
        msgspec.json.encode([list(request.prompt_token_ids), request.cache_salt, adapter])
    ).digest()
    numbers = [[block.block_id for block in group] for group in blocks]
    return blocks, Cargo(label, numbers, managers[0].block_pool.host_pages(blocks[0]).tolist(), skipped)
