"""The connector's calls in the scheduler."""

import logging
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from hisparse.units import format_bytes
from hisparse_vllm.checks import settings_of
from hisparse_vllm.handoff import Receiver, Sender
from hisparse_vllm.manager import HistoryManager
from hisparse_vllm.messages import Orders
from hisparse_vllm.tally import Values

_log = logging.getLogger("vllm.hisparse")


class SchedulerSide:
    _vllm_config: VllmConfig

    def bind_kv_cache_manager(self, cache: KVCacheManager) -> None:
        config = self._vllm_config
        role, ranks = config.kv_transfer_config.kv_role, config.parallel_config.tensor_parallel_size
        self._history: HistoryManager = cache.coordinator.single_type_managers[0]
        self._sender = Sender(cache, ranks) if role == "kv_producer" else None
        self._receiver = (
            Receiver(cache, ranks, settings_of(config).transfer) if role == "kv_consumer" else None
        )
        plan = self._history.plan
        tokens, on_gpu = plan.host_pages * self._history.block_size, config.cache_config.kv_cache_size_tokens
        _log.log(
            logging.WARNING if tokens < on_gpu else logging.INFO,
            "hisparse: the host pool of %s holds %s tokens, and the KV cache %s. Both limit admission.",
            format_bytes(plan.host_bytes),
            f"{tokens:,}",
            f"{on_gpu:,}",
        )

    def on_new_request(self, request: Request) -> None:
        if self._receiver:
            self._receiver.arrived(request)

    def may_load_async(self, request: Request) -> bool:
        return self.get_num_new_matched_tokens(request, 0)[1]

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = self._receiver.importable_tokens(request, num_computed_tokens) if self._receiver else 0
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Request, blocks: object, num_external_tokens: int) -> None:
        if self._sender:
            self._sender.admitted(request)
        if self._receiver:
            self._receiver.admitted(request, num_external_tokens)

    def build_connector_meta(self, step: SchedulerOutput) -> Orders:
        step.has_sync_kv_loads = True  # Workers then get `start_load_kv` before the forward pass.
        new = {request.req_id for request in step.scheduled_new_reqs}
        orders = Orders(gone=step.finished_req_ids | (step.preempted_req_ids or set()) | new)
        for request in step.num_scheduled_tokens:
            if growth := self._history.growth(request, from_start=request in new):
                orders.grown[request] = growth
        if self._sender:
            self._sender.add_orders(step.num_scheduled_tokens, orders)
        if self._receiver:
            orders.pulls, self._receiver.pulls = self._receiver.pulls, []
        return orders

    def update_connector_output(self, output: KVConnectorOutput) -> None:
        if self._sender and output.kv_connector_worker_meta:
            self._sender.heard(output.kv_connector_worker_meta)

    def request_finished_all_groups(
        self, request: Request, block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        if self._receiver:
            self._receiver.finished(request)
        return False, self._sender.finished(request) if self._sender else None

    def has_pending_push_work(self) -> bool:
        """Only in a step do the workers say that an offer has ended."""
        return bool(self._sender and self._sender.offers)

    def pool_use(self) -> Values:
        history, blocks = self._history, self._history.block_pool
        plan, block_bytes = history.plan, history.block_bytes
        gpu = (blocks.num_gpu_blocks - 1) * block_bytes  # vLLM keeps one block empty.
        return {
            "hisparse_pool_capacity_bytes": {"gpu": gpu, "host": plan.host_bytes},
            "hisparse_pool_used_bytes": {
                "gpu": gpu - blocks.get_num_free_blocks() * block_bytes,
                "host": plan.host_bytes - history.available_host_pages * plan.geometry.layout.host_page_bytes,
            },
        }
