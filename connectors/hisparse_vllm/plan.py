"""Turns vLLM's config into the sizes that its scheduler and all its ranks agree on."""

from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.models.utils import compute_skip_topk_layers

from hisparse.layout.builder import KVFormat, build_layout
from hisparse.layout.config import ModelConfig, normalise
from hisparse.layout.layout import Layout
from hisparse.layout.sharing import without_sharing
from hisparse.offload.guest.plan import Plan
from hisparse.offload.guest.ranks import Ranks
from hisparse_vllm.names import FAMILIES, V32
from hisparse_vllm.settings import Settings

_MOST_IMPORTS = 64  # That can be under way beside a full batch.


def settings_of(config: VllmConfig) -> Settings:
    return Settings.parse(config.kv_transfer_config.kv_connector_extra_config)


def layout_of(config: VllmConfig) -> Layout:
    model = config.model_config
    # vLLM has checked the length itself, and lets a user exceed the model's positions.
    values = model.hf_config.to_dict() | {"max_position_embeddings": model.max_model_len}
    own = without_sharing(normalise(model.model, values))
    if FAMILIES[model.architecture] is not V32:  # vLLM's V4 selects in each layer.
        return build_layout(own)
    shared, layers = compute_skip_topk_layers(model.hf_config), range(model.hf_config.num_hidden_layers)
    kinds = ["shared" if layer in shared else "full" for layer in layers]
    as_run = {**own.values, "indexer_types": kinds, "use_index_cache": True}  # vLLM never reads the last.
    rows: KVFormat = "fp8" if config.cache_config.cache_dtype.startswith("fp8") else "bfloat16"
    return build_layout(ModelConfig(own.name, as_run), rows, "fp8")


def plan_of(config: VllmConfig) -> Plan:
    layout, requests = layout_of(config), config.scheduler_config.max_num_seqs
    imports = config.kv_transfer_config.is_kv_consumer and expects_transfers(config)
    return Plan.of(
        layout,
        settings_of(config),
        requests=requests + min(requests, _MOST_IMPORTS) * imports,
        tokens=config.model_config.max_model_len,
        queries=1 + config.num_speculative_tokens,
        copies=_pools_on_a_node(config, layout),
    )


def expects_transfers(config: VllmConfig) -> bool:
    """A server under plain "kv_both" may get them too, but sets no memory aside."""
    connector = config.kv_transfer_config
    return connector.kv_role != "kv_both" or "transfer" in connector.kv_connector_extra_config


def ranks_of(config: VllmConfig) -> Ranks:
    return Ranks(config.parallel_config.pipeline_parallel_size, config.parallel_config.tensor_parallel_size)


def readers_of(config: VllmConfig) -> Ranks:
    """The ranks of the decode servers that this one offers its prompts to."""
    own = ranks_of(config)
    return own._replace(per_stage=settings_of(config).transfer.decode_ranks or own.per_stage)


def stages_of(config: VllmConfig) -> list[range]:
    """Each pipeline stage's layers."""
    layers, stages = config.model_config.hf_config.num_hidden_layers, ranks_of(config).stages
    return [range(*get_pp_indices(layers, stage, stages)) for stage in range(stages)]


def _pools_on_a_node(config: VllmConfig, layout: Layout) -> float:
    """A pool for each data-parallel rank, of the layers that the fullest node has."""
    parallel, stages = config.parallel_config, stages_of(config)
    groups = [sum(layer in stage for layer in layout.groups) for stage in stages]
    per_node = max(parallel.local_world_size // parallel.tensor_parallel_size, 1)
    fullest = max(sum(groups[first : first + per_node]) for first in range(0, len(stages), per_node))
    return max(parallel.data_parallel_size_local, 1) * fullest / max(len(layout.groups), 1)
