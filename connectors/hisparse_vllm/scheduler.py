"""The connector's calls in the scheduler."""

import logging
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from hisparse.metrics.tally import PoolTally, Values
from hisparse.units import format_bytes
from hisparse_vllm.capacity import capacity
from hisparse_vllm.handoff import Receiver, Sender, warn_of_wrong_role
from hisparse_vllm.journal import Journal
from hisparse_vllm.manager import HistoryManager
from hisparse_vllm.messages import Orders
from hisparse_vllm.plan import ranks_of, readers_of, settings_of
from hisparse_vllm.recall import Recall
from hisparse_vllm.shortcuts import take_shortcuts

_log = logging.getLogger("vllm.hisparse")


class SchedulerSide:
    _vllm_config: VllmConfig

    def bind_kv_cache_manager(self, cache: KVCacheManager) -> None:
        config = self._vllm_config
        role, transfer = config.kv_transfer_config, settings_of(config).transfer
        self._history: HistoryManager = cache.coordinator.single_type_managers[0]
        if len(cache.coordinator.single_type_managers) == 1:
            _stand_alone(self._history, cache.block_pool)
        take_shortcuts(cache)
        self._sender = Sender(cache, readers_of(config)) if role.is_kv_producer else None
        self._receiver = Receiver(cache, ranks_of(config), transfer) if role.is_kv_consumer else None
        self._recall = Recall(cache, config) if settings_of(config).remember else None
        self._journal = Journal(ranks_of(config).stages) if settings_of(config).explain else None
        if self._journal:  # The route's way in.
            EngineCore.hisparse_requests = lambda core: core.scheduler.connector.listed_requests()
        self._lent = self._imported = 0  # Tokens, as of the last lookup.
        self._pool, self._groups = cache.block_pool, cache.kv_cache_config
        self._replayed = max(group.prefix_replay_tokens for group in self._groups.kv_cache_groups)
        self._pool_tally = PoolTally(self._history.ledger, self._history.conversations)
        fit = capacity(config, cache.kv_cache_config)
        _log.log(
            logging.WARNING if fit.by_host < fit.by_gpu else logging.INFO,
            "hisparse: %d requests of %s tokens can decode at once, against %d without offload. "
            "The GPU has room for %d, and the host pool of %s for %d.",
            min(fit.by_gpu, fit.by_host),
            f"{config.model_config.max_model_len:,}",
            fit.stock,
            fit.by_gpu,
            format_bytes(self._history.plan.host_bytes),
            fit.by_host,
        )

    def listed_requests(self) -> tuple[str, Any]:
        """With the data-parallel rank, as metrics name it."""
        assert self._journal
        rank = self._vllm_config.parallel_config.data_parallel_index
        return str(rank), msgspec.to_builtins(self._journal.listed())

    def on_new_request(self, request: Request) -> None:
        if self._journal:
            self._journal.arrived(request)
        if self._receiver:
            self._receiver.arrived(request)
        else:
            warn_of_wrong_role(request, "do_remote_prefill", "kv_producer")
        if not self._sender:
            warn_of_wrong_role(request, "do_remote_decode", "kv_consumer")

    def may_load_async(self, request: Request) -> bool:
        return bool(self._receiver and self._receiver.importable_tokens(request, 0))

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self._history.prefix_is_being_written(request, num_computed_tokens):
            return None, False
        imported = self._receiver.importable_tokens(request, num_computed_tokens) if self._receiver else 0
        lent = self._recall.look_up(request, num_computed_tokens, imported > 0) if self._recall else 0
        self._lent, self._imported, self._history.prompt_tokens = lent, imported, request.num_tokens
        return imported or lent, imported > 0 or bool(self._recall and self._recall.parks)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """An import brings even the windows that vLLM keeps out of its prefix cache."""
        imports = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS or self._imported
        if imports and request.request_id not in self._history.parked:
            return self._groups.transfer_group_ids
        return 0, *self._history.manager_config.params.open_groups

    def get_external_cache_hit_sources(self, request: Request, tokens: int) -> dict[CacheHitSource, int]:
        sources = {CacheHitSource.HOST: min(self._lent, tokens), CacheHitSource.P2P: tokens - self._lent}
        return {source: count for source, count in sources.items() if count > 0}

    def update_state_after_alloc(self, request: Request, blocks: object, num_external_tokens: int) -> None:
        lent = self._recall.admitted(request, num_external_tokens) if self._recall else 0
        if self._journal and num_external_tokens and self._imported:
            self._journal.importing(request)
        if self._sender:
            self._sender.admitted(request)
        if self._receiver:
            self._receiver.admitted(request, min(num_external_tokens, self._imported), lent)

    def build_connector_meta(self, step: SchedulerOutput) -> Orders:
        step.has_sync_kv_loads = True  # Workers then get `start_load_kv` before the forward pass.
        running, new = (
            step.scheduled_cached_reqs,
            {r.req_id: r.num_computed_tokens for r in step.scheduled_new_reqs},
        )
        starts = dict(zip(running.req_ids, running.num_computed_tokens, strict=True)) | new
        # V4.1 computes the last tokens of a prefix again, for their windows alone.
        held = {r.req_id: r.replay_start + self._replayed for r in step.scheduled_new_reqs if r.replay_start}
        orders = Orders.for_step(self._history.ledger, starts, step.num_scheduled_tokens, new, held)
        if self._journal:
            self._journal.scheduled(new, step.preempted_req_ids or ())
        if self._recall:
            self._recall.add_orders(orders, new)
        if self._sender:
            self._sender.add_orders(orders)
        if self._receiver:
            self._receiver.add_pulls(orders)
        return orders

    def update_connector_output(self, output: KVConnectorOutput) -> None:
        if self._journal:
            self._journal.hear(output)
        if self._sender and output.kv_connector_worker_meta:
            self._sender.hear(output.kv_connector_worker_meta)

    def request_finished_all_groups(
        self, request: Request, block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        if self._journal:
            self._journal.finished(request)
        if self._recall:
            self._recall.finished(request)
        if self._receiver:
            self._receiver.use(request.request_id, None)
        return False, self._sender.finished(request) if self._sender else None

    def reset_cache(self) -> bool:
        self._history.conversations.forget_all()
        return True

    def has_pending_push_work(self) -> bool:
        """Only in a step do the workers say that an offer has ended."""
        return bool(self._sender and self._sender.any_open)

    def pool_use(self) -> Values:
        history, capacity = self._history, self._pool.num_gpu_blocks - 1  # vLLM keeps one block empty.
        needed = capacity - self._pool.get_num_free_blocks()
        return self._pool_tally.read(
            capacity * history.block_bytes,
            needed * history.block_bytes,
            history.block_pool.available_host_pages,
        )


def _stand_alone(history: Any, pool: Any) -> None:
    """With a lone group vLLM would look for prefixes in its whole blocks, and reset only the parts."""
    find, parts = history.find_longest_cache_hit, history.block_pool
    history.find_longest_cache_hit = lambda **named: find(**named | {"block_pool": parts})
    parts.reset_prefix_cache = pool.reset_prefix_cache
