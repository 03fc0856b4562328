"""Puts our model class in place when a config asks for the connector."""

from dataclasses import replace

from vllm.config import VllmConfig
from vllm.model_executor.models.config import DeepseekV4ForCausalLMConfig

from hisparse_vllm.names import ARCHITECTURE, CONNECTOR

_MODEL_CLASS = "hisparse_vllm.model:OffloadedDeepseekV4"


class OffloadConfig(DeepseekV4ForCausalLMConfig):
    @classmethod
    def verify_and_update_config(cls, config: VllmConfig) -> None:
        super().verify_and_update_config(config)
        if is_asked_for(config):
            # Imported here, so that a vLLM that does not ask loads nothing of hisparse.
            from vllm.model_executor.model_loader.utils import _MODEL_ARCH_BY_HASH

            from hisparse_vllm.checks import check

            check(config)
            model = config.model_config
            model.model_class_overrides = model.model_class_overrides | {ARCHITECTURE: _MODEL_CLASS}
            model._model_info = replace(model._model_info, supports_kv_cache_grouping=True)
            _MODEL_ARCH_BY_HASH.clear()  # An earlier engine of this process has left the stock class there.


class VisionConfig(DeepseekV4ForCausalLMConfig):
    @classmethod
    def verify_and_update_config(cls, config: VllmConfig) -> None:
        super().verify_and_update_config(config)
        if is_asked_for(config):
            from hisparse.errors import ConfigError

            raise ConfigError(
                "hisparse does not support DeepSeek-V4-Vision, which this model is: it offloads only "
                f"the text model, {ARCHITECTURE}"
            )


def is_asked_for(config: VllmConfig) -> bool:
    return config.kv_transfer_config is not None and config.kv_transfer_config.has_connector(CONNECTOR)
