"""The `vllm serve` command that carries a plan out."""

import json
import os
from collections.abc import Mapping

from hisparse.layout.source import is_hub_name, is_preset
from hisparse.planner.node.hardware import Node
from hisparse.planner.node.pool import STEP_TOKENS

PLACEHOLDER = "MODEL"
_PUBLISHED = {
    "deepseek-v4-flash": "deepseek-ai/DeepSeek-V4-Flash",
    "deepseek-v4-pro": "deepseek-ai/DeepSeek-V4-Pro",
}


def served_model(name: str) -> str:
    """What vLLM calls the model that `plan` was given. A config of another name says nothing of that."""
    if is_preset(name):
        return _PUBLISHED.get(name.lower(), PLACEHOLDER)
    if is_hub_name(name):
        return name
    path = os.path.abspath(os.path.expanduser(name))
    folder = os.path.dirname(path) if os.path.basename(path) == "config.json" else path
    return folder if os.path.isdir(folder) else PLACEHOLDER


def serve_arguments(
    model: str,
    node: Node,
    max_model_len: int,
    max_num_seqs: int,
    speculative_tokens: int = 0,
    connector: Mapping[str, float] | None = None,
) -> list[str]:
    """The words after `vllm serve`. `connector` holds its settings; None is stock vLLM."""
    flags: dict[str, object] = {
        "--tensor-parallel-size": node.tensor_parallel_size if node.tensor_parallel_size > 1 else None,
        "--data-parallel-size": node.data_parallel_size if node.data_parallel_size > 1 else None,
        "--kv-cache-dtype": "fp8",
        "--kv-cache-memory-bytes": node.cache_bytes,
        "--max-model-len": max_model_len,
        "--max-num-seqs": max_num_seqs,
        "--max-num-batched-tokens": STEP_TOKENS,
    }
    if speculative_tokens:
        speculation = {"method": "mtp", "num_speculative_tokens": speculative_tokens}
        flags["--speculative-config"] = json.dumps(speculation)
    if connector:
        transfer = {"kv_connector": "HisparseOffloadConnector", "kv_role": "kv_both"}
        flags["--kv-transfer-config"] = json.dumps(transfer | {"kv_connector_extra_config": dict(connector)})
    words = [word for flag, value in flags.items() if value is not None for word in (flag, str(value))]
    return [model, *["--enable-expert-parallel"] * (node.gpus > 1), *words]
