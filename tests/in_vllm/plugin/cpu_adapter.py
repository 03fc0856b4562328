"""Makes V4 quick on any CPU."""

import ctypes
import dataclasses
import os

import torch


def register():
    from vllm import ModelRegistry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.mla import indexer, sparse_swa
    from vllm.v1.worker.utils import KVBlockZeroer

    ModelRegistry.register_model("DeepSeekV4MTPModel", "cpu_drafter:Drafter")
    ModelRegistry.register_model("DSparkDraftModel", "cpu_drafter:BlockDrafter")
    indexer._supports_native_decode = lambda queries: queries == 1  # The CPU's scan takes no more.
    if ranks := os.environ.get("RANKS_ON_A_NODE"):  # By that count vLLM tells which ranks share a node.
        CpuPlatform.device_count = staticmethod(lambda: int(ranks))
    _allow_chunks_and_prefixes()
    _allow_v32()
    _allow_v41()
    _mend_interpreter()
    _add_uneven_collectives()
    _skip_experts_of_other_ranks()
    # Two Triton kernels take minutes in the interpreter. CPU attention never reads what the first one makes.
    type(sparse_swa._COMPUTE_SWA_INDICES_AND_LENS_KERNEL).__call__ = lambda *arguments, **options: None
    KVBlockZeroer.zero_block_ids = _zero_blocks
    linear = torch.nn.functional.linear

    def wide_linear(x, weight, bias=None):
        """Quicker than bfloat16 under AVX2, and its rounded result does not depend on the batch."""
        return linear(x.double(), weight.double(), bias if bias is None else bias.double()).to(x.dtype)

    torch.nn.functional.linear = wide_linear


def _allow_chunks_and_prefixes():
    """vLLM allows them only with AMX, which our kernels do not use. A test may also schedule as on a GPU."""
    from vllm.platforms.cpu import CpuPlatform

    stock = CpuPlatform.check_and_update_config

    def as_if_with_amx(config):
        torch.cpu._is_amx_tile_supported = lambda: True
        stock(config)
        config.scheduler_config.async_scheduling = config.additional_config.get("async_scheduling", False)
        torch.cpu._is_amx_tile_supported = lambda: False

    torch.cpu._is_amx_tile_supported = lambda: False
    CpuPlatform.check_and_update_config = staticmethod(as_if_with_amx)


def _allow_v32():
    from vllm import ModelRegistry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    def get_attn_backend_cls(selected, attn_selector_config, **unused):
        """As on Hopper."""
        import cpu_v32

        cpu_v32.install()
        is_fp8 = attn_selector_config.kv_cache_dtype.startswith("fp8")
        usual = "FLASHMLA_SPARSE" if is_fp8 else "FLASH_ATTN_MLA_SPARSE"
        return (selected or AttentionBackendEnum[usual]).get_path()

    CpuPlatform.get_attn_backend_cls = staticmethod(get_attn_backend_cls)
    for name in ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"):
        ModelRegistry.register_model(name, "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM")
    ModelRegistry.register_model("DeepseekV32MTPModel", "vllm.models.deepseek_v32.nvidia.mtp:DeepseekV32MTP")


def _allow_v41():
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    stock = DummyModelLoader.load_model

    def load_model(loader, vllm_config, **others):
        if vllm_config.model_config.hf_config.model_type == "deepseek_v41":
            import cpu_v41

            cpu_v41.install()
        return stock(loader, vllm_config, **others)

    DummyModelLoader.load_model = load_model


def _add_uneven_collectives():
    """Experts need them across data-parallel ranks, and vLLM has none for the CPU."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def all_gatherv(group, tensors, dim, sizes):
        each = [None] * group.world_size
        torch.distributed.all_gather_object(each, [own.clone() for own in tensors], group.cpu_group)
        return [torch.cat(parts, dim) for parts in zip(*each, strict=True)]

    def reduce_scatterv(group, tensor, dim, sizes):
        (every,) = all_gatherv(group, [tensor[None]], 0, None)
        return every.double().sum(0).to(tensor.dtype).split(sizes, dim)[group.rank_in_group]

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv


def _skip_experts_of_other_ranks():
    """vLLM's CPU kernel takes every expert for a local one."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    stock = CPUUnquantizedExperts.apply

    def apply(experts, *, topk_ids, topk_weights, expert_map, **others):
        if expert_map is not None:
            local = expert_map[topk_ids.long()].to(topk_ids.dtype)
            topk_ids, topk_weights = local.clamp_min(0), topk_weights * (local >= 0)
        stock(experts, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **others)

    CPUUnquantizedExperts.apply = apply


def _mend_interpreter():
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # Twice as quick.
    load = builder.create_masked_load

    def load_with_any_mask(pointers, mask, *others):
        """A scalar comparison becomes an integer when it is broadcast, as in the n-gram kernel."""
        return load(pointers, interpreter.TensorHandle(mask.data.astype(bool), interpreter.tl.int1), *others)

    builder.create_masked_load = load_with_any_mask


def _zero_blocks(zeroer, blocks):
    for address, stride, words in zip(*(column.tolist() for column in zeroer._meta[:3]), strict=True):
        for block in blocks:
            ctypes.memset(address + block * stride * 4, 0, words * 4)
