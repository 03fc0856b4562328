"""DeepSeek-V4 offload inside vLLM, as a plugin and a KV connector. See docs/vllm.md."""

from hisparse_vllm.names import ARCHITECTURE, CONNECTOR, TESTED_VERSION, VISION_ARCHITECTURE


def register() -> None:
    """The plugin's entry point. Nothing that it registers acts until a config names the connector."""
    import vllm
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    tested = vllm.__version__.partition("+")[0] == TESTED_VERSION
    module = "hisparse_vllm.connector" if tested else "hisparse_vllm.untested"
    KVConnectorFactory.register_connector(CONNECTOR, module, CONNECTOR)
    if tested:
        from vllm.model_executor.models.config import MODELS_CONFIG_MAP

        from hisparse_vllm.startup import OffloadConfig, VisionConfig

        MODELS_CONFIG_MAP[ARCHITECTURE] = OffloadConfig
        MODELS_CONFIG_MAP[VISION_ARCHITECTURE] = VisionConfig
