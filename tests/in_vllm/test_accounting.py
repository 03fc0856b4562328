"""A request's bytes against vLLM's own accounting, from its attention layers, built without memory.

The CPU cannot run all of them, so their kernels are left out. What caches they declare is vLLM's own code.
"""

import json
from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.models.deepseek_v4 import attention as v4
from vllm.models.deepseek_v32 import attention as v32
from vllm.models.deepseek_v41 import attention as v41
from vllm.transformers_utils.config import get_config
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from hisparse import CacheSettings
from hisparse.layout.builder import build_layout
from hisparse.layout.config import V4, V41, load_config
from hisparse.layout.sharing import without_sharing
from hisparse.layout.source import preset_names
from hisparse.offload.guest import GuestSettings, Plan
from hisparse.planner.capacity import make_plan
from hisparse_vllm import groups

# What the layers' weights need and a preset leaves out. None of it bears on the caches.
WIDTHS = {
    "hidden_size": 128,
    "num_attention_heads": 64,
    "q_lora_rank": 128,
    "o_groups": 8,
    "o_lora_rank": 128,
}
WIDTHS |= {"index_n_heads": 32, "rms_norm_eps": 1e-6, "rope_theta": 10000, "compress_rope_theta": 160000}


class NoKernels:
    get_fp8_ds_mla_row_bytes = MLAAttentionImpl.get_fp8_ds_mla_row_bytes
    is_sparse, supports_quant_query_input, supports_dense_mha_prefill = True, False, False
    dcp_world_size = 1

    def __init__(self, *arguments, **options):
        pass


def without_kernels(base):
    methods = {
        "forward_mqa": None,
        "_o_proj": None,
        "get_padded_num_q_heads": staticmethod(lambda heads: heads),
    }
    return type("Attention", (base,), methods)


@pytest.fixture
def caches(tmp_path, monkeypatch):
    """Makes the cache configs of a model's layers, by name."""
    alone = SimpleNamespace(world_size=1, rank_in_group=0)
    for group in ("_TP", "_DCP", "_PCP"):
        monkeypatch.setattr(parallel_state, group, alone)
    monkeypatch.setattr(torch.cuda, "Event", object)
    monkeypatch.setattr(FlashMLASparseBackend, "get_impl_cls", lambda: NoKernels)

    def caches(values, kv_format="fp8"):
        (tmp_path / "config.json").write_text(json.dumps(WIDTHS | values))
        model, family, config = get_config(tmp_path, False), values["model_type"], VllmConfig()
        config.model_config = SimpleNamespace(
            hf_config=model, hf_text_config=model, max_model_len=1024, dtype=torch.bfloat16
        )
        caches.config, config.kernel_config.enable_jit_warmup = config, False
        config.attention_config.sparse_mla_prefill_workspace_factor = 1
        config.cache_config.block_size = 256 if family == V4 else 64
        config.cache_config.cache_dtype, config.cache_config.kv_cache_layout = "fp8_ds_mla", "BLHNC"
        if kv_format == "fp4":  # As on Blackwell.
            monkeypatch.setattr(v41, "_use_v41_mxfp8_kv_record", lambda: True)
            monkeypatch.setattr(v41, "_indexer_uses_fp4", lambda config: True)
            config.cache_config.cache_dtype = "nvfp4_ds_mla"
        with set_current_vllm_config(config), torch.device("meta"):
            selected = torch.empty(1, model.index_topk, dtype=torch.int32)
            for index in range(model.num_hidden_layers):
                prefix = f"model.layers.{index}.attn"
                if family in (V4, V41):
                    without_kernels((v4 if family == V4 else v41).DeepseekV4Attention)(
                        config, prefix, selected
                    )
                else:
                    v32.DeepseekV32Attention(config, model, prefix, selected, FlashMLASparseBackend)
            layers = config.compilation_config.static_forward_context
            return {name: own for name, layer in layers.items() if (own := layer.get_kv_cache_config(config))}

    return caches


def decoding_bytes(caches, tokens):
    """The most that a request holds with one token in flight."""
    config = SimpleNamespace(
        model_config=SimpleNamespace(max_model_len=tokens),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1),
        max_in_flight_tokens=1,
    )
    return sum(cache.max_memory_usage_bytes(config) for cache in caches.values())


def assert_same_caches(layout, theirs):
    """The same layers hold indexer keys, and the same hold rows that outlive a window."""
    keys, rows = set(), set()
    for name, cache in theirs.items():
        if cache.manager_cls is FullAttentionManager:
            (keys if name.endswith("indexer.k_cache") else rows).add(int(name.split(".")[2]))
    assert keys == {layer.store for layer in layout.layers if layer.selects}
    assert rows == {layer.store for layer in layout.layers if layer.ratio}


@pytest.mark.parametrize(
    ("name", "kv_format", "shortest"),
    [*((name, "fp8", 32 << 10) for name in preset_names()), ("deepseek-v4.1-flash", "fp4", 128 << 10)],
)
def test_a_request_takes_what_vllm_counts(caches, name, kv_format, shortest):
    """In a shorter request the windows weigh more, and vLLM rounds each of those up to blocks."""
    config = load_config(name)
    theirs, layout = caches(config.values, kv_format), build_layout(config, kv_format)
    assert_same_caches(layout, theirs)
    for tokens in (shortest, 150_001, layout.max_tokens):
        ours = make_plan(layout, CacheSettings(max_requests=1, max_tokens=tokens)).gpu_bytes_resident
        assert ours == pytest.approx(decoding_bytes(theirs, tokens), rel=0.02)


def test_vllm_lets_every_layer_of_v4_select_whatever_its_config_says(caches):
    keys = {"index_topk_freq": 4, "index_topk_pattern": "FSSS" * 5 + "F", "use_index_cache": True}
    config = load_config("deepseek-v4-flash").replace(**keys)
    assert len(build_layout(config).groups) == 6
    assert_same_caches(build_layout(without_sharing(config)), caches(config.values))


@pytest.mark.parametrize("fp4", [False, True])
@pytest.mark.parametrize("name", ["deepseek-v4-flash", "deepseek-v4-pro"])
def test_the_scheduler_and_the_layers_cut_a_block_into_the_same_parts(caches, monkeypatch, name, fp4):
    """Only Blackwell runs FP4 indexer keys, so this is as near to them as a CPU comes."""
    monkeypatch.setattr(v4, "dsa_indexer_uses_fp4", lambda config: fp4)
    layout, theirs = build_layout(load_config(name)), caches(load_config(name).values)
    built = caches.config.compilation_config.static_forward_context
    layers = {layer.index: built[f"model.layers.{layer.index}.attn"] for layer in layout.layers}
    for index in layout.groups:
        del theirs[layers[index].prefix]
    plan = Plan.of(layout, GuestSettings(host_pool_gib=1), 1, 1024, 1)
    history = groups.regroup(caches.config, plan, theirs)[0]
    params, keys = history.manager_config.params, layers[min(layout.groups)].indexer.k_cache
    groups.bind_in_parts(layers, layout, stages=1)
    pool = torch.empty(3, params.block_bytes, dtype=torch.uint8)
    keys.bind_kv_cache(pool[:, None, : 64 * keys.head_dim].unflatten(2, (64, -1)))
    assert keys.kv_cache.shape == (3 * params.parts, 64, 68 if fp4 else 132)
    assert keys.kv_cache.stride(0) % 576 == 0 and keys.kv_cache.stride(0) >= history.page_size_bytes
    assert params.parts >= (6 if fp4 else 4)


@pytest.mark.parametrize("name", ["deepseek-v4-flash", "deepseek-v4-pro", "deepseek-v4.1-flash"])
def test_the_windows_are_grouped_as_in_stock_vllm(caches, name):
    layout, theirs = build_layout(load_config(name)), caches(load_config(name).values)
    offloaded = {f"model.layers.{index}.attn" for index in layout.groups}
    kept = {name: cache for name, cache in theirs.items() if name not in offloaded}
    _, *ours = groups.regroup(caches.config, Plan.of(layout, GuestSettings(1), 1, 1024, 1), kept)
    stock = [
        g for g in get_kv_cache_groups(caches.config, theirs) if g.manager_cls is not FullAttentionManager
    ]
    assert stock and [group.kv_cache_specs for group in ours] == [group.kv_cache_specs for group in stock]


@pytest.mark.parametrize(("name", "parts"), [("deepseek-v3.2", 5), ("glm-5.1", 5), ("glm-5.2", 18)])
def test_a_block_holds_a_page_of_every_layer_or_the_keys_of_several_pages(caches, name, parts):
    layout, theirs = build_layout(load_config(name)), caches(load_config(name).values)
    keys = {name: cache for name, cache in theirs.items() if name.endswith("k_cache")}
    rows_bytes = sum(cache.spec.page_size_bytes for name, cache in theirs.items() if name not in keys)
    (history,) = groups.regroup(caches.config, Plan.of(layout, GuestSettings(1), 1, 1024, 1), keys)
    params = history.manager_config.params
    assert params.parts == parts and params.block_bytes % (parts * 656) == 0
    assert rows_bytes <= params.block_bytes < 1.03 * parts * len(keys) * 64 * 132


def test_the_last_pipeline_stage_has_room_for_the_windows_of_a_draft_model(caches, monkeypatch):
    config = load_config("deepseek-v4-flash")
    layout, theirs = build_layout(config), caches(config.values)
    for index in layout.groups:
        del theirs[f"model.layers.{index}.attn"]
    theirs |= {
        f"model.layers.{43 + n}.attn.swa_cache": theirs["model.layers.0.attn.swa_cache"] for n in range(9)
    }
    monkeypatch.setattr(groups, "stages_of", lambda config: [range(39), range(39, 43)])
    found = groups.regroup(caches.config, Plan.of(layout, GuestSettings(host_pool_gib=1), 1, 1024, 1), theirs)
    last = [[spec for name, spec in g.kv_cache_specs.items() if int(name.split(".")[2]) >= 39] for g in found]
    assert last[0][0].block_stride_alignment >= max(sum(s.page_size_bytes for s in own) for own in last)
