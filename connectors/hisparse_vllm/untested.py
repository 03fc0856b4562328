"""Stands in for the connector under any other vLLM, whose internals are not touched at all."""

import vllm

from hisparse.errors import ConfigError
from hisparse_vllm.names import TESTED_VERSION

raise ConfigError(
    f"hisparse supports vLLM {TESTED_VERSION}, not {vllm.__version__}: it attaches to internals that change"
)
