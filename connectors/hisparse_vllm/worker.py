"""The connector's calls in a worker."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from hisparse.errors import LayoutError
from hisparse.metrics.tally import Tally, Values
from hisparse.offload.guest.blocks import tables_per_block
from hisparse.offload.guest.copies import Copies
from hisparse.offload.guest.misses import Misses
from hisparse.offload.guest.transfers import Transfers
from hisparse.traces.guest import GuestRecorder
from hisparse_vllm.layer import OffloadedLayer
from hisparse_vllm.messages import Orders, Report
from hisparse_vllm.plan import settings_of
from hisparse_vllm.startup import refuse


class WorkerSide:
    _vllm_config: VllmConfig
    _kv_cache_config: Any
    _connector_metadata: Orders
    _transfers: Transfers
    _recorder: GuestRecorder | None = None
    _misses: Misses | None = None

    def register_kv_caches(self, kv_caches: object) -> None:
        layers = self._vllm_config.compilation_config.static_forward_context.values()
        self._layer = next(layer for layer in layers if isinstance(layer, OffloadedLayer))
        self._rows, self._transfers, self._recorder = self._layer.shared
        self._copies = Copies(self._rows, self._meet)
        self._tally = Tally(
            self._rows.meter,
            self._transfers,
            get_tp_group().rank_in_group,
            logging.getLogger("vllm.hisparse"),
        )
        self._finished: set[str] = set()
        if settings_of(self._vllm_config).explain and get_tp_group().rank_in_group == 0:
            self._misses = Misses(self._rows.hot.counters)
        params = self._kv_cache_config.kv_cache_groups[0].manager_config.params
        self._check_against_scheduler(params)
        self._rows.parts = params.parts
        self._rows.warm()
        self._idle = True

    def _check_against_scheduler(self, params: Any) -> None:
        """Each node of a server has a command line of its own."""
        rows, geometry = self._rows, params.plan.geometry
        if (rows.host.pages, rows.geometry.settings) != (params.plan.host_pages, geometry.settings):
            refuse(["this node's sizes differ from the first's: give each the same flags and connector keys"])
        tables = tables_per_block(rows.geometry.layout, rows.pool.shape[1])
        blocks = len(self._layer.indexer.k_cache.kv_cache) / params.parts
        if (tables, blocks) != (tables_per_block(geometry.layout, params.block_bytes), len(rows.pool)):
            raise LayoutError("vLLM's caches do not have the sizes that hisparse expects of this model")

    def start_load_kv(
        self,
        forward_context: object,
        request_ids: Sequence[str] = (),
        attn_metadata: Any = None,
        **unused: Any,
    ) -> None:
        orders, self._idle = self._connector_metadata, not request_ids
        self._copies.start(orders)
        self._rows.apply(orders.placement)
        self._decodes: Sequence[str] = ()
        if request_ids:
            members = [orders.members[name] for name in request_ids]
            decodes, lengths = self._layer.step_of(attn_metadata, members)
            self._rows.begin(members, decodes, lengths)
            self._decodes = request_ids[:decodes]
        self._transfers.start(orders)

    def _meet(self) -> None:
        if (group := get_tp_group()).world_size > 1:
            group.all_reduce(torch.zeros(16, device=self._rows.device))

    def finish_forward(self) -> None:
        if self._recorder:
            self._recorder.collect({name: self._connector_metadata.members[name] for name in self._decodes})
        if self._misses and self._decodes:
            self._misses.after_step(self._connector_metadata.members)
        self._rows.end()

    def wait_for_save(self) -> None:
        """It follows any draft model, whose windows are saved and offered with the others."""
        self._copies.finish(self._connector_metadata)
        self._transfers.written()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        if self._recorder:
            self._recorder.finished(finished_req_ids)
        if self._misses:
            self._finished |= finished_req_ids
        ended = self._transfers.ended_pulls(finished_req_ids)
        failed = {request for request, succeeded in ended.items() if not succeeded}
        resumed = self._connector_metadata.resumed  # Their copies end with this step.
        return KVConnectorTransferResults(finished_recving={*ended, *resumed}, failed_recving=failed)

    def build_connector_worker_meta(self) -> Report | None:
        """It follows the forward pass, so this step's offers are made here."""
        report = Report(
            self._transfers.offer(self._connector_metadata.offers), self._transfers.ended_offers()
        )
        if self._misses:
            report.misses, report.counted = self._misses.take(self._finished), [*self._finished]
            self._finished.clear()
        return report if any(vars(report).values()) else None

    def increases(self) -> Values:
        return self._tally.increases(wait=self._idle)

    def shutdown(self) -> None:
        if self._recorder:
            self._recorder.save()
        if hasattr(self, "_transfers"):  # The scheduler's connector has none.
            self._transfers.close()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """The layers do their own reads and writes."""

    def save_kv_layer(self, *arguments: Any, **options: Any) -> None:
        """As above."""
