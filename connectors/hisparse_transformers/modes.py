"""The generation modes that offload supports."""

from typing import Any

from transformers import GenerationConfig
from transformers.generation.configuration_utils import GenerationMode

from hisparse.errors import ConfigError

_ARGUMENTS = ("past_key_values", "cache", "inputs_embeds", "position_ids", "custom_generate")
_OPTIONS = (
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
    "prefill_chunk_size",
    "token_healing",
)


def check_mode(config: GenerationConfig, arguments: dict[str, Any]) -> None:
    """Raises for a call that would reorder, rewind or keep the cache, or run the model a second time."""
    mode = config.get_generation_mode(arguments.get("assistant_model"))
    refused = [name for name in _ARGUMENTS if arguments.get(name) is not None]
    refused += [name for name in _OPTIONS if getattr(config, name, None)]
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        refused.append(mode.value.replace("_", " "))
    if config.use_cache is False:
        refused.append("use_cache=False")
    if config.guidance_scale not in (None, 1):
        refused.append("guidance_scale")
    if refused:
        raise ConfigError(
            f"offload does not support {' or '.join(refused)}: "
            "generate greedily or by sampling, or call hisparse_transformers.disable(model)"
        )
