"""Which releases of vLLM the connector runs in.

A *seam* is a piece of vLLM's source that we subclass, wrap or mirror. seams.json has their digests for each
tested release, and `python -m hisparse_vllm.versions` prints those of the installed one.
"""

import ast
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import vllm
from packaging.version import Version

from hisparse_vllm.names import FAMILIES, V4, V32, V41, Family

TRY_KEY = "try_untested_vllm"
_DIGESTS = Path(__file__).with_name("seams.json")
# By file: its classes, functions and methods, or none for all of it.
_COMMON = {
    "config/vllm.py": ["VllmConfig.try_verify_and_update_config"],
    "distributed/kv_transfer/kv_connector/v1/base.py": ["KVConnectorBase_V1"],
    "model_executor/layers/sparse_attn_indexer.py": ["sparse_attn_indexer"],
    "v1/attention/backends/mla/indexer.py": ["DeepseekV32IndexerMetadataBuilder"],
    "v1/core/block_pool.py": ["BlockPool"],
    "v1/core/kv_cache_coordinator.py": ["KVCacheCoordinator", "HybridKVCacheCoordinator"],
    "v1/core/kv_cache_manager.py": ["KVCacheManager.allocate_slots"],
    "v1/core/kv_cache_planning.py": ["_get_kv_cache_bytes_per_block", "get_kv_cache_config_from_groups"],
    "v1/core/kv_cache_utils.py": ["FreeKVCacheBlockQueue"],
    "v1/core/sched/scheduler.py": ["Scheduler._handle_failed_recving", "Scheduler._connector_finished"],
    "v1/core/single_type_kv_cache_manager.py": ["SingleTypeKVCacheManager", "FullAttentionManager"],
    "v1/worker/gpu/kv_connector.py": ["ActiveKVConnector"],
    "v1/worker/gpu/model_runner.py": ["GPUModelRunner.execute_model", "GPUModelRunner.sample_tokens"],
}
_OF_FAMILY: dict[Family, dict[str, list[str]]] = {
    V4: {
        "model_executor/layers/indexer_topk.py": [],
        "models/deepseek_v4/attention.py": [],
        "models/deepseek_v4/compressor.py": [],
        "models/deepseek_v4/cpu/cpu_sparse.py": ["DeepseekV4CPUAttention"],
        "models/deepseek_v4/nvidia/flashmla.py": [],
        "models/deepseek_v4/nvidia/model.py": ["DeepseekV4DecoderLayer", "DeepseekV4ForCausalLM"],
        "models/deepseek_v4/sparse_mla.py": [],
        "v1/attention/backends/mla/sparse_swa.py": [],
    },
    V32: {
        "model_executor/layers/attention/sparse_mla_attention.py": ["SparseMLACommonImpl"],
        "models/deepseek_v32/attention.py": [],
        "models/deepseek_v32/nvidia/model.py": [],
        "v1/attention/backends/mla/flashattn_mla_sparse.py": [],
        "v1/attention/backends/mla/flashmla_sparse.py": [],
        "v1/attention/backends/mla/sparse_utils.py": [],
    },
    V41: {
        "models/deepseek_v41/attention.py": [],
        "models/deepseek_v41/compressor.py": [],
        "models/deepseek_v41/decoder_replay_layers.py": [],
        "models/deepseek_v41/nvidia/flashmla.py": [],
        "models/deepseek_v41/nvidia/model.py": ["DeepseekV4DecoderLayer", "DeepseekV4Model"],
        "models/deepseek_v41/nvidia/specialized_decode/hopper/attention.py": [],
        "models/deepseek_v41/sparse_mla.py": [],
        "v1/attention/backends/mla/sparse_swa.py": [],
    },
}


def release() -> str:
    """The release that this vLLM is, or is a patch of."""
    version = Version(vllm.__version__)
    return f"{version.major}.{version.minor}.0"


def version_refusals(settings: Mapping[str, Any], architecture: str) -> list[str]:
    known, version = json.loads(_DIGESTS.read_bytes()), Version(vllm.__version__)
    is_later = version > min(map(Version, known))
    if version.public in known or (is_later and settings.get(TRY_KEY) is True):
        return []
    advice = (
        f"install vLLM {' or '.join(known)}" + f", or set {TRY_KEY} to try it at your own risk" * is_later
    )
    if release() not in known or not is_later:
        return [f"vLLM {version} is untested, and we attach to internals that change: {advice}"]
    found = digests(FAMILIES.get(architecture, V4))
    changed = [seam for seam, digest in found.items() if digest != known[release()][seam]]
    return [f"vLLM {version} has changed {', '.join(changed)}, which we attach to: {advice}"] * bool(changed)


def digests(family: Family) -> dict[str, str]:
    """From the files, none of which is imported."""
    found: dict[str, str] = {}
    for file, names in (_COMMON | _OF_FAMILY[family]).items():
        path = Path(vllm.__file__).parent / file
        source = path.read_text(encoding="utf-8") if path.exists() else ""
        tree = ast.parse(source if names else "")
        pieces = {f"{file}:{name}": _definition(source, tree, name) for name in names} or {file: source}
        found |= {seam: hashlib.sha256(text.encode()).hexdigest()[:12] for seam, text in pieces.items()}
    return found


def _definition(source: str, node: Any, dotted: str) -> str:
    for name in dotted.split("."):
        node = next((child for child in node.body if getattr(child, "name", None) == name), None)
        if node is None:
            return ""
    return "\n".join(source.split("\n")[node.lineno - 1 : node.end_lineno])


if __name__ == "__main__":
    every = {seam: digest for family in _OF_FAMILY for seam, digest in digests(family).items()}
    print(json.dumps({release(): every}, indent=2, sort_keys=True))
