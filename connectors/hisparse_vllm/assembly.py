"""What a model's class adds to vLLM's: a rank's rows and transfers, and the cache groups."""

import logging

from msgspec import structs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups
from vllm.v1.kv_cache_interface import KVCacheGroup

from hisparse.errors import CapacityError
from hisparse.memory.device import choose_device
from hisparse.offload.guest.ranks import Rank
from hisparse.offload.guest.rows import GuestRows
from hisparse.offload.guest.transfers import Transfers
from hisparse.traces.guest import GuestRecorder
from hisparse.units import MIB, format_bytes
from hisparse_vllm.checks import graph_refusals
from hisparse_vllm.groups import Layers, regroup
from hisparse_vllm.layer import Shared
from hisparse_vllm.node import host_rows, port_offset, rank_of
from hisparse_vllm.plan import expects_transfers, plan_of, readers_of, settings_of, stages_of
from hisparse_vllm.startup import is_asked_for, refuse
from hisparse_vllm.versions import release

_UNPLANNED_RING = {"slots": 2, "chunk_bytes": 8 * MIB}  # It must fit into what vLLM has left of the GPU.
_log = logging.getLogger("vllm.hisparse")


class Grouping:
    """vLLM keeps a model's class registered for the life of a process, so it must serve stock engines too."""

    @classmethod
    def get_kv_cache_groups(cls, vllm_config: VllmConfig, layer_configs: Layers) -> list[KVCacheGroup]:
        if not is_asked_for(vllm_config):
            return get_kv_cache_groups(vllm_config, layer_configs)
        return regroup(vllm_config, plan_of(vllm_config), layer_configs)


def assemble(config: VllmConfig) -> Shared:
    """Call it as the weights are allocated, so that vLLM's memory profile sees it."""
    refuse(graph_refusals(config))  # Again, since vLLM may change the mode after our first check.
    rank, device = rank_of(config), choose_device(config.device_config.device_type)
    plan = plan_of(config).only(stages_of(config)[rank.stage])
    step_tokens, host = config.scheduler_config.max_num_batched_tokens, host_rows(plan, rank, device)
    graphs = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    rows = GuestRows(plan.geometry, host, step_tokens, device, rank.share == 0, graphs)
    shared = Shared(rows, _transfers(config, rows, rank), _recorder(config, rows, rank))
    charge(config, rows.fixed_bytes + shared.transfers.ring_bytes)
    return shared


def charge(config: VllmConfig, ours: int) -> None:
    """Takes what offload keeps outside vLLM's pool out of a budget that the user has set."""
    if not config.cache_config.kv_cache_memory_bytes:
        return
    if ours >= config.cache_config.kv_cache_memory_bytes:
        message = f"--kv-cache-memory-bytes must exceed hisparse's fixed buffers, {format_bytes(ours)}"
        raise CapacityError(f"{message}: raise it, or lower --max-num-seqs", "gpu", permanent=True)
    config.cache_config.kv_cache_memory_bytes -= ours


def _transfers(config: VllmConfig, rows: GuestRows, rank: Rank) -> Transfers:
    connector, settings, expected = (
        config.kv_transfer_config,
        settings_of(config).transfer,
        expects_transfers(config),
    )
    changes = (
        {"port": settings.port and settings.port + port_offset(config, rank)} if expected else _UNPLANNED_RING
    )
    identity = {
        "engine": f"vLLM {release()} on {rows.device.type}, blocks of version 2",
        "model": config.model_config.served_model_name,
        "indexer keys": str(config.attention_config.indexer_kv_dtype),
    }
    if (drafts := config.speculative_config) and drafts.method in ("mtp", "dspark"):
        identity["draft model"] = drafts.method  # Its windows travel too.
    readers = readers_of(config).per_stage
    transfers = Transfers(rows, structs.replace(settings, **changes), identity, rank, readers, _log)
    if expected and connector.is_kv_producer:
        transfers.exporter()
    if expected and connector.is_kv_consumer:
        transfers.importer()
    return transfers


def _recorder(config: VllmConfig, rows: GuestRows, rank: Rank) -> GuestRecorder | None:
    if rank.index or not (recording := settings_of(config).record):
        return None
    name = f"engine{config.parallel_config.data_parallel_index}" + f"-stage{rank.stage}" * (
        rank.of.stages > 1
    )
    return GuestRecorder(rows, recording, name, _log)
