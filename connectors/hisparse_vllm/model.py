"""The platform's DeepSeek-V4, with its ratio-4 layers offloaded."""

import logging
import os

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.parallel_state import in_the_same_node_as
from vllm.models.deepseek_v4 import DeepseekV4ForCausalLM
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups
from vllm.v1.kv_cache_interface import KVCacheGroup

from hisparse.errors import CapacityError, ConfigError
from hisparse.memory.device import choose_device, require_memory
from hisparse.offload.guest.plan import Plan
from hisparse.offload.guest.rows import GuestRows
from hisparse.offload.guest.transfers import Transfers
from hisparse.offload.host_rows import HostRows
from hisparse.units import format_bytes
from hisparse_vllm.attention import Shared, attach, mixin_for
from hisparse_vllm.checks import check_graph_mode, plan_of, settings_of
from hisparse_vllm.groups import Layers, bind_in_parts, regroup
from hisparse_vllm.names import TESTED_VERSION
from hisparse_vllm.startup import is_asked_for


class OffloadedDeepseekV4(DeepseekV4ForCausalLM):
    """vLLM keeps this class registered for the life of a process, so it must serve stock engines too."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if not is_asked_for(vllm_config):
            return
        check_graph_mode(vllm_config)  # Again, since vLLM may change the mode after our first check.
        plan, device = plan_of(vllm_config), choose_device(vllm_config.device_config.device_type)
        layout, ranks = plan.geometry.layout, get_tp_group()
        layers = {layer.index: self.model.layers[layer.index].attn for layer in layout.layers}
        mixin_for(next(iter(layers.values())))
        # Allocated with the weights, so that vLLM's memory profile sees it.
        host = _host_rows(plan, device)
        step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        rows = GuestRows(plan.geometry, host, step_tokens, device, writes_host=ranks.rank_in_group == 0)
        shared = Shared(rows, _transfers(vllm_config, rows))
        for index in layout.groups:
            attach(layers[index], index, shared)
        bind_in_parts(layers, layout)
        if vllm_config.cache_config.kv_cache_memory_bytes:
            _charge(vllm_config, rows.fixed_bytes + (shared.transfers.ring_bytes if shared.transfers else 0))

    @classmethod
    def get_kv_cache_groups(cls, vllm_config: VllmConfig, layer_configs: Layers) -> list[KVCacheGroup]:
        if not is_asked_for(vllm_config):
            return get_kv_cache_groups(vllm_config, layer_configs)
        return regroup(vllm_config, plan_of(vllm_config), layer_configs)


def _charge(config: VllmConfig, ours: int) -> None:
    """Takes what offload keeps outside vLLM's pool out of a budget that the user has set."""
    if ours >= config.cache_config.kv_cache_memory_bytes:
        message = f"--kv-cache-memory-bytes must exceed hisparse's fixed buffers, {format_bytes(ours)}"
        raise CapacityError(f"{message}: raise it, or lower --max-num-seqs", "gpu", permanent=True)
    config.cache_config.kv_cache_memory_bytes -= ours


def _host_rows(plan: Plan, device: torch.device) -> HostRows:
    """One pool for all ranks. It has no name in any folder, so it ends with the last of them."""
    ranks = get_tp_group()
    if ranks.world_size == 1:
        return plan.host_rows(device)
    if not all(in_the_same_node_as(ranks.cpu_group)):
        raise ConfigError("hisparse does not support more than one node: the ranks share one host pool")
    require_memory(plan.host_bytes, torch.device("cpu"), "the host pool", "host")
    with os.fdopen(os.memfd_create("hisparse-host-pool"), "wb") as own:
        own.truncate(plan.host_bytes)
        with open(ranks.broadcast_object(f"/proc/{os.getpid()}/fd/{own.fileno()}"), "r+b") as first:
            ranks.barrier()
            return plan.host_rows(device, first.fileno())


def _transfers(config: VllmConfig, rows: GuestRows) -> Transfers | None:
    role, settings, ranks = config.kv_transfer_config.kv_role, settings_of(config).transfer, get_tp_group()
    if role == "kv_both":
        return None
    identity = {
        "engine": f"vLLM {TESTED_VERSION} on {rows.device.type}, blocks of version 2",
        "model": config.model_config.served_model_name,
        "indexer keys": str(config.attention_config.indexer_kv_dtype),
    }
    return Transfers(
        rows,
        settings,
        identity,
        role == "kv_producer",
        ranks.rank_in_group,
        ranks.world_size,
        logging.getLogger("vllm.hisparse"),
    )
