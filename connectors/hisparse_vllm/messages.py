"""A step's messages, as the types that vLLM asks for."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata

from hisparse.offload.guest import orders


class Orders(orders.Orders, KVConnectorMetadata): ...


class Report(orders.Report, KVConnectorWorkerMetadata): ...
