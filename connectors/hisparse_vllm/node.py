"""A worker's place among the others, and the host pool that it shares with those of its node."""

import os

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.parallel_state import in_the_same_node_as

from hisparse.memory.device import require_memory
from hisparse.offload.guest.plan import Plan
from hisparse.offload.guest.ranks import Rank
from hisparse.offload.host_rows import HostRows
from hisparse_vllm.plan import ranks_of
from hisparse_vllm.startup import refuse


def rank_of(config: VllmConfig) -> Rank:
    ranks = ranks_of(config)
    sharers = min(ranks.per_stage, config.parallel_config.local_world_size)
    return Rank(ranks, get_pp_group().rank_in_group, get_tp_group().rank_in_group, sharers)


def port_offset(config: VllmConfig, rank: Rank) -> int:
    """Differs between all the workers of a deployment."""
    engine = config.parallel_config.data_parallel_index
    return (engine * rank.of.stages + rank.stage) * rank.of.per_stage + rank.index


def host_rows(plan: Plan, rank: Rank, device: torch.device) -> HostRows:
    """A shared pool has no name in any folder, so it ends with the last of its ranks."""
    if rank.sharers == 1:
        return plan.host_rows(device)
    group, first = get_tp_group(), rank.index - rank.share
    together = [
        all(in_the_same_node_as(group.cpu_group, writer)[writer : writer + rank.sharers])
        for writer in range(0, group.world_size, rank.sharers)
    ]
    refuse(["the ranks of a stage lie on several nodes: start each node with --nnodes"] * (not all(together)))
    require_memory(plan.host_bytes, torch.device("cpu"), "the host pool", "host")
    with os.fdopen(os.memfd_create("hisparse-host-pool"), "wb") as own:
        own.truncate(plan.host_bytes)
        paths = [""] * group.world_size
        torch.distributed.all_gather_object(paths, f"/proc/{os.getpid()}/fd/{own.fileno()}", group.cpu_group)
        with open(paths[first], "r+b") as shared:
            group.barrier()
            return plan.host_rows(device, shared.fileno())
