"""Turns vLLM's config into a plan, and refuses what is not known to be right."""

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform

from hisparse.errors import ConfigError
from hisparse.layout.builder import build_layout
from hisparse.layout.config import normalise
from hisparse.offload.guest.plan import Plan
from hisparse.offload.settings import MAX_QUERIES
from hisparse_vllm.names import CONNECTOR
from hisparse_vllm.settings import Settings

_MOST_IMPORTS = 64  # That can be under way beside a full batch.


def settings_of(config: VllmConfig) -> Settings:
    return Settings.parse(config.kv_transfer_config.kv_connector_extra_config)


def plan_of(config: VllmConfig) -> Plan:
    model, scheduler = config.model_config, config.scheduler_config
    # vLLM has checked the length itself, and lets a user exceed the model's positions.
    values = model.hf_config.to_dict() | {"max_position_embeddings": model.max_model_len}
    imports = config.kv_transfer_config.kv_role == "kv_consumer"
    return Plan.of(
        build_layout(normalise(model.model, values)),
        settings_of(config),
        requests=scheduler.max_num_seqs + min(scheduler.max_num_seqs, _MOST_IMPORTS) * imports,
        tokens=model.max_model_len,
        queries=1 + config.num_speculative_tokens,
    )


def check(config: VllmConfig) -> None:
    parallel, cache, speculation = config.parallel_config, config.cache_config, config.speculative_config
    backend = config.attention_config.backend
    gpu = current_platform.get_device_capability() if current_platform.is_cuda() else None
    untested = "it has not been tested with offload"
    for refused, what, why in (
        (
            config.kv_transfer_config.kv_connector != CONNECTOR or cache.kv_offloading_size is not None,
            "a second KV connector or --kv-offloading-size",
            "it would not move the rows in host memory, so output would be wrong",
        ),
        (
            config.attention_config.hisparse_config is not None,
            "vLLM's own HiSparse",
            "both would own the rows",
        ),
        (
            not (current_platform.is_cuda() or current_platform.is_cpu()),
            current_platform.device_name,
            untested,
        ),
        (
            gpu is not None and gpu.major not in (9, 10),
            f"GPUs of compute capability {gpu and gpu.as_version_str()}",
            "it needs FlashMLA, which vLLM has only for 9.x and 10.x, such as the H100, H200 and B200",
        ),
        (
            backend is not None and backend.name not in ("FLASHMLA_SPARSE", "FLASHMLA_SPARSE_DSV4"),
            f"the attention back end {backend and backend.name}",
            "only FlashMLA's row format and calls are handled",
        ),
        (parallel.pipeline_parallel_size > 1, "pipeline parallelism", untested),
        (parallel.data_parallel_size > 1, "data parallelism", untested),
        (
            parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1,
            "context parallelism",
            "it splits a request's rows between ranks",
        ),
        (parallel.nnodes > 1, "more than one node", "the ranks share one host pool"),
        (parallel.use_ubatching, "micro-batching", "two batches would share one step's buffers"),
        (
            speculation is not None and speculation.method not in ("ngram", "ngram_gpu"),
            f"speculation by {speculation and speculation.method}",
            "only n-gram speculation has been tested with offload",
        ),
        (
            config.num_speculative_tokens >= MAX_QUERIES,
            f"more than {MAX_QUERIES - 1} speculative tokens",
            "a hot buffer serves no more queries at once",
        ),
        (
            config.scheduler_config.disable_hybrid_kv_cache_manager,
            "--disable-hybrid-kv-cache-manager",
            untested,
        ),
        (cache.kv_sharing_fast_prefill, "--kv-sharing-fast-prefill", "it would skip the offloaded layers"),
        (config.model_config.enable_sleep_mode, "sleep mode", untested),
    ):
        if refused:
            raise ConfigError(f"hisparse does not support {what}: {why}")
    check_graph_mode(config)
    plan_of(config)


def check_graph_mode(config: VllmConfig) -> None:
    if config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL:
        why = "a prefill cannot be captured; use FULL_AND_PIECEWISE"
        raise ConfigError(f"hisparse does not support cudagraph_mode FULL: {why}")
