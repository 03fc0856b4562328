"""The class that `--kv-transfer-config` names. vLLM makes one in the scheduler and one in each worker."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole, SupportsHMA
from vllm.v1.kv_cache_interface import KVCacheConfig

from hisparse.errors import ConfigError
from hisparse_vllm.manager import HistoryManager
from hisparse_vllm.metrics import Exposition, Stats
from hisparse_vllm.scheduler import SchedulerSide
from hisparse_vllm.worker import WorkerSide


class HisparseOffloadConnector(SchedulerSide, WorkerSide, KVConnectorBase_V1, SupportsHMA):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if not any(group.manager_cls is HistoryManager for group in kv_cache_config.kv_cache_groups):
            raise ConfigError("hisparse needs its plugin: VLLM_PLUGINS, if set, must list hisparse")

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str:
        return "BLHNC"  # All layers' bytes of a block lie together, so it can hold a page instead.

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # An offer holds its own blocks, whatever becomes of the request.

    def get_kv_connector_stats(self) -> Stats | None:
        values = self.pool_use() if self.role == KVConnectorRole.SCHEDULER else self.increases()
        return Stats(values) if values else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Exposition:
        return Exposition(*arguments)
