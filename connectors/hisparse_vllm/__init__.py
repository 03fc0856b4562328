"""Offload for DeepSeek-V4, V4.1, V3.2 and GLM in vLLM, as a plugin and a KV connector: see docs/vllm.md."""

from hisparse_vllm.names import CONNECTOR


def register() -> None:
    """The plugin's entry point. Nothing that it registers acts until a config names the connector."""
    from vllm.config import VllmConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from hisparse_vllm.startup import hook

    KVConnectorFactory.register_connector(CONNECTOR, "hisparse_vllm.connector", CONNECTOR)
    hook(VllmConfig)
