"""What is refused at the start, because it is not known to be right. Each refusal says what to change."""

import os
from collections.abc import Callable
from contextlib import suppress

import torch
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform

from hisparse.errors import HisparseError
from hisparse.memory.device import require_memory
from hisparse.offload.settings import MAX_QUERIES
from hisparse.units import GIB
from hisparse_vllm.names import CONNECTOR, FAMILIES, V4, V32, V41
from hisparse_vllm.plan import expects_transfers, layout_of, plan_of, settings_of, stages_of

_UNTESTED = "is untested with offload"
_VISION = "DeepseekV4ForConditionalGeneration"


def command_refusals(config: VllmConfig) -> list[str]:
    """Those that hold on any machine."""
    found = [*_modes(config), *_ranks(config), *graph_refusals(config)]
    architecture = config.model_config.architecture
    if config.kv_transfer_config.kv_connector != CONNECTOR:
        return ["a second KV connector would not move the rows in host memory: name only ours", *found]
    if architecture not in FAMILIES:
        what = "DeepSeek-V4-Vision" if architecture == _VISION else architecture
        known = ", ".join(FAMILIES)
        found.insert(0, f"this model is {what}, and only {known} are offloaded: leave the connector out")
        return found + _errors(lambda: settings_of(config))
    with suppress(HisparseError):  # A model that has no layout has no plan either, and is listed for that.
        found += {V4: _v4_modes, V32: _v32_modes, V41: _v41_modes}[FAMILIES[architecture]](config)
        found += _ports(config) if expects_transfers(config) else []
    return found + _errors(lambda: plan_of(config))


def machine_refusals(config: VllmConfig) -> list[str]:
    found, parallel = [], config.parallel_config
    if envs.VLLM_PLUGINS is not None and "hisparse" not in envs.VLLM_PLUGINS:
        found.append("VLLM_PLUGINS leaves our plugin out: add hisparse to it")
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        found.append(f"{current_platform.device_name} {_UNTESTED}: use an NVIDIA GPU")
    found += _gpu(config) if current_platform.is_cuda() else []
    has_ranks = parallel.data_parallel_size_local > 0 and parallel.distributed_executor_backend != "ray"
    if has_ranks and not _errors(lambda: settings_of(config)):
        size, record = int(settings_of(config).host_pool_gib * GIB), settings_of(config).record
        lacking = _errors(lambda: require_memory(size, torch.device("cpu"), "the host pool", "host"))
        found += [f"{cause}: lower host_pool_gib" for cause in lacking]
        found += _errors(record.check_folder) if record else []
    return found


def graph_refusals(config: VllmConfig) -> list[str]:
    full = config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL
    return ["cudagraph_mode FULL would capture prefills: use FULL_AND_PIECEWISE"] * full


def _gpu(config: VllmConfig) -> list[str]:
    gpu, family = current_platform.get_device_capability(), FAMILIES.get(config.model_config.architecture)
    if gpu.major not in (9, 10):
        return [
            f"vLLM has no FlashMLA for GPUs of compute capability {gpu.as_version_str()}: "
            "use one of 9.x or 10.x, such as the H100, H200 or B200"
        ]
    if gpu.major == 10 and family is V41:
        return ["V4.1 has other rows and kernels on this GPU, which are untested: use an H100 or H200"]
    if gpu.major == 10 and family is V32 and config.attention_config.backend is None:
        return [f"vLLM may prefer another back end on this GPU: add --attention-backend {V32.backends[0]}"]
    return []


def _modes(config: VllmConfig) -> list[str]:
    cache, speculation = config.cache_config, config.speculative_config
    attention, allocator = config.attention_config, os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    backend = attention.backend
    _, backends, block_tokens = FAMILIES.get(config.model_config.architecture, V4)
    refused = {
        "a pooling model has no decodes to offload: drop --runner and --convert, or the connector": (
            config.model_config.runner_type == "pooling"
        ),
        "--kv-offloading-size would not move our rows: set remember instead, and add it to host_pool_gib": (
            cache.kv_offloading_size is not None
        ),
        "remember finds conversations by prefix hashes: drop remember, or drop --no-enable-prefix-caching": (
            config.kv_transfer_config.get_from_extra_config("remember", False)
            and not cache.enable_prefix_caching
        ),
        "vLLM's own HiSparse would own the same rows: drop hisparse_config": attention.hisparse_config,
        f"the attention back end {backend and backend.name} has other rows and calls: use FlashMLA": (
            backend is not None and backend.name not in backends
        ),
        f"a host page holds {block_tokens} tokens: set --block-size to that, or drop it": (
            cache.user_specified_block_size and cache.block_size != block_tokens
        ),
        f"speculation by {speculation and speculation.method} {_UNTESTED}: use mtp, dspark, ngram or none": (
            speculation is not None and speculation.method not in ("mtp", "dspark", "ngram", "ngram_gpu")
        ),
        "the scheduler must know how many drafts a step verifies: drop enable_adaptive_verification": (
            speculation is not None and speculation.enable_adaptive_verification
        ),
        f"a hot buffer serves no more than {MAX_QUERIES - 1} speculative tokens: lower their number": (
            config.num_speculative_tokens >= MAX_QUERIES
        ),
        f"--disable-hybrid-kv-cache-manager {_UNTESTED}: drop it": (
            config.scheduler_config.disable_hybrid_kv_cache_manager
        ),
        "vLLM's checksums would not find our rows: drop enable_kv_checksum, as we check each chunk": (
            getattr(config.kv_transfer_config, "enable_kv_checksum", False)
        ),
        "--kv-sharing-fast-prefill would skip the offloaded layers: drop it": cache.kv_sharing_fast_prefill,
        "vLLM allows no connector under expandable_segments: take that out of PYTORCH_CUDA_ALLOC_CONF": (
            "expandable_segments:True" in allocator and not config.model_config.enable_cumem_allocator
        ),
    }
    return [text for text, applies in refused.items() if applies]


def _ranks(config: VllmConfig) -> list[str]:
    parallel = config.parallel_config
    ranks, on_node = parallel.tensor_parallel_size, parallel.local_world_size
    executor, other = parallel.distributed_executor_backend, "--distributed-executor-backend mp"
    is_own = executor in (None, "mp", "uni")
    refused = {
        "context parallelism splits a request's rows between ranks: use tensor or data parallelism": (
            parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
        ),
        f"stages of {ranks} ranks lie unevenly on nodes of {on_node}: make one a multiple of the other": (
            max(ranks, on_node) % max(min(ranks, on_node), 1)
        ),
        f"data parallelism under Ray {_UNTESTED}: start each node with --data-parallel-size-local": (
            parallel.data_parallel_backend == "ray"
        ),
        "the ranks that divide a node's pool cannot change: drop --enable-elastic-ep": (
            parallel.enable_elastic_ep
        ),
        "micro-batches would share one step's buffers: drop --enable-dbo and --ubatch-size": (
            parallel.use_ubatching
        ),
        f"pipeline or data parallelism under {executor} {_UNTESTED}: use {other}": (
            not is_own and (parallel.pipeline_parallel_size > 1 or parallel.data_parallel_size > 1)
        ),
        f"a transfer needs one scheduler for all ranks: use {other}": (
            executor == "external_launcher" and expects_transfers(config)
        ),
        f"--enable-fault-tolerance {_UNTESTED}: drop it": parallel.enable_fault_tolerance,
    }
    return [text for text, applies in refused.items() if applies]


def _ports(config: VllmConfig) -> list[str]:
    port, workers = settings_of(config).transfer.port, config.parallel_config.world_size_across_dp
    return [f"each of {workers} workers adds its number to the transfer port {port}: lower it"] * (
        port + workers > 1 << 16
    )


def _v32_modes(config: VllmConfig) -> list[str]:
    parallel, cache, speculation = config.parallel_config, config.cache_config, config.speculative_config
    refused = {
        f"rows of {cache.cache_dtype} {_UNTESTED}: set --kv-cache-dtype to fp8 or bfloat16": (
            cache.cache_dtype not in ("auto", "bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla")
        ),
        "all layers' rows must be alike: drop --kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        "each rank must know every token's selection: drop sparse_mla_shard_q_mode": (
            parallel.tensor_parallel_size > 1 and config.attention_config.sparse_mla_shard_q_mode != "default"
        ),
        f"speculation other than MTP {_UNTESTED} for this model: use mtp, or none": (
            speculation is not None and speculation.method != "mtp"
        ),
    }
    return _refused_outside_v4(config) + [text for text, applies in refused.items() if applies]


def _v41_modes(config: VllmConfig) -> list[str]:
    dtype = config.cache_config.cache_dtype
    refused = {
        f"rows of {dtype} {_UNTESTED}: set --kv-cache-dtype to fp8": dtype
        not in ("auto", "fp8", "fp8_ds_mla"),
        "a trace has rows of one ratio, and V4.1 has two: drop record": (
            config.kv_transfer_config.get_from_extra_config("record", None)
        ),
    }
    return _refused_outside_v4(config) + [text for text, applies in refused.items() if applies]


def _refused_outside_v4(config: VllmConfig) -> list[str]:
    refused = {
        f"pipeline parallelism {_UNTESTED} for this model: use tensor or data parallelism": (
            config.parallel_config.pipeline_parallel_size > 1
        ),
        f"--enable-lora {_UNTESTED} for this model: merge the adapter into its weights": config.lora_config,
    }
    return [text for text, applies in refused.items() if applies]


def _v4_modes(config: VllmConfig) -> list[str]:
    groups, dtype = layout_of(config).groups, config.cache_config.cache_dtype
    is_fp8 = dtype == "auto" or dtype.startswith("fp8")
    return [f"FlashMLA has no rows of {dtype} for V4: set --kv-cache-dtype to fp8"] * (not is_fp8) + [
        f"pipeline stage {number} has no ratio-4 layer: use fewer stages"
        for number, stage in enumerate(stages_of(config))
        if not any(layer in groups for layer in stage)
    ]


def _errors(attempt: Callable[[], object]) -> list[str]:
    try:
        attempt()
    except HisparseError as error:
        return [str(error)]
    return []
