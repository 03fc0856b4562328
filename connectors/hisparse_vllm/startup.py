"""Checks a config that asks for the connector, and puts our model class in place.

Every vLLM process of any version loads this module, so it imports the rest only when it is asked for.
"""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hisparse_vllm.names import CONNECTOR, FAMILIES, V32


def hook(config_class: Any) -> None:
    """vLLM calls this method for any model before it starts a worker, and marks the config as done."""
    if not (stock := getattr(config_class, "try_verify_and_update_config", None)):
        return  # Such a vLLM must still run without us. The connector refuses to start in it.

    @functools.wraps(stock)
    def try_verify_and_update_config(config: Any) -> None:
        is_new = config.model_config is not None and not getattr(config.model_config, "config_updated", False)
        stock(config)
        if is_new and is_asked_for(config):
            refuse([text for some in refusals(config) for text in some])
            _use_our_model(config.model_config)
            _shard_by_head(config)

    config_class.try_verify_and_update_config = try_verify_and_update_config


def is_asked_for(config: Any) -> bool:
    return config.kv_transfer_config is not None and config.kv_transfer_config.has_connector(CONNECTOR)


def refusals(config: Any) -> tuple[list[str], list[str]]:
    """Of the command, and of this machine. Under an unknown vLLM the checks themselves might not run."""
    from hisparse_vllm.versions import version_refusals

    settings = config.kv_transfer_config.kv_connector_extra_config
    if unknown := version_refusals(settings, config.model_config.architecture):
        return unknown, []
    from hisparse_vllm.checks import command_refusals, machine_refusals

    return command_refusals(config), machine_refusals(config)


def refuse(causes: Sequence[str]) -> None:
    if causes:
        from hisparse.errors import ConfigError

        listed = [f"({number}) {text}" for number, text in enumerate(causes, 1)] if causes[1:] else causes
        raise ConfigError(f"hisparse cannot start: {'; '.join(listed)}")


def _shard_by_head(config: Any) -> None:
    """vLLM's default shards long prefills by token."""
    attention, is_split = config.attention_config, config.parallel_config.tensor_parallel_size > 1
    if FAMILIES[config.model_config.architecture] is V32 and is_split and attention.sparse_mla_shard_q:
        attention.sparse_mla_shard_q = False
        logging.getLogger("vllm.hisparse").warning(
            "hisparse turns sparse_mla_shard_q off, since each rank must know every token's selection"
        )


def _use_our_model(model: Any) -> None:
    from vllm.model_executor.model_loader.utils import _MODEL_ARCH_BY_HASH

    model.model_class_overrides = model.model_class_overrides | {
        model.architecture: FAMILIES[model.architecture].model_class
    }
    model._model_info = replace(model._model_info, supports_kv_cache_grouping=True)
    _MODEL_ARCH_BY_HASH.clear()  # An earlier engine of this process has left the stock class there.
