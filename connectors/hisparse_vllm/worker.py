"""The connector's calls in a worker."""

import logging
from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from hisparse.errors import LayoutError
from hisparse.metrics.tally import Tally, Values
from hisparse.offload.guest.rows import Lengths
from hisparse.offload.guest.transfers import Transfers
from hisparse_vllm.attention import Offloaded
from hisparse_vllm.messages import Orders, Report


class WorkerSide:
    _vllm_config: VllmConfig
    _kv_cache_config: Any
    _connector_metadata: Orders
    _transfers: Transfers | None = None

    def register_kv_caches(self, kv_caches: object) -> None:
        layers = self._vllm_config.compilation_config.static_forward_context.values()
        self._layer: Any = next(layer for layer in layers if isinstance(layer, Offloaded))
        self._rows, self._transfers = self._layer.shared.rows, self._layer.shared.transfers
        self._tally = Tally(
            self._rows.meter,
            self._transfers,
            get_tp_group().rank_in_group,
            logging.getLogger("vllm.hisparse"),
        )
        parts = self._kv_cache_config.kv_cache_groups[0].manager_config.params.parts
        if len(self._layer.indexer.k_cache.kv_cache) != parts * len(self._rows.pool):
            raise LayoutError("vLLM's caches do not have the sizes that hisparse expects of V4's")
        if self._transfers:
            self._transfers.parts = parts
        self._rows.warm()
        self._idle = True

    def start_load_kv(
        self,
        forward_context: object,
        request_ids: Sequence[str] = (),
        attn_metadata: Any = None,
        **unused: Any,
    ) -> None:
        orders, self._idle = self._connector_metadata, not request_ids
        self._rows.apply(orders.placement)
        if request_ids:
            batch = attn_metadata[self._layer.swa_cache_layer.prefix]
            lengths = Lengths(batch.query_start_loc, batch.seq_lens, batch.token_to_req_indices)
            self._rows.begin([orders.members[name] for name in request_ids], batch.num_decodes, lengths)
        if self._transfers:
            self._transfers.start(orders)

    def finish_forward(self) -> None:
        self._rows.end()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        ended = self._transfers.ended_pulls(finished_req_ids) if self._transfers else {}
        failed = {request for request, succeeded in ended.items() if not succeeded}
        return KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def build_connector_worker_meta(self) -> Report | None:
        """It follows the forward pass, so this step's offers are made here."""
        if not (transfers := self._transfers):
            return None
        tickets, ended = transfers.offer(self._connector_metadata.offers), transfers.ended_offers()
        return Report(tickets, ended) if tickets or ended else None

    def increases(self) -> Values:
        return self._tally.increases(wait=self._idle)

    def shutdown(self) -> None:
        if self._transfers:
            self._transfers.close()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """vLLM never calls the per-layer hooks for V4."""

    def save_kv_layer(self, *arguments: Any, **options: Any) -> None:
        """As above."""

    def wait_for_save(self) -> None:
        """The layers have written their rows to the host already."""
