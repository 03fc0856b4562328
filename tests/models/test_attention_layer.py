import zlib
from functools import partial

import pytest
import torch
from msgspec import structs
from transformers import DeepseekV4Config, DeepseekV4Model

from hisparse import CacheSettings, KVManager
from hisparse.bench.synthetic import AttentionStack
from hisparse.engine.graphs import GraphRunner
from hisparse.kernels.attention.sparse import Window
from hisparse.kernels.rows.paging import ListedRows
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.builder import build_layout
from hisparse.layout.config import normalise
from hisparse.layout.layers import v4_layers
from hisparse.models.deepseek_v4.attention import Attention
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.names import published_name
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.models.deepseek_v4.weights import RandomWeights
from hisparse.tools.demo import DemoSettings, run_demo
from hisparse.units import MIB
from tests.support import REAL_ROWS, SMALL_GLM, SMALL_V4, small_layout

TOKENS = 300


class GivenWeights(RandomWeights):
    def __init__(self, tensors, device):
        super().__init__(torch.float32, device)
        self.tensors = tensors

    def tensor(self, name, *shape):
        assert self.tensors[name].shape == shape
        return self.tensors[name].to(self.device)


@pytest.fixture(
    scope="module", params=[{}, REAL_ROWS | {"sliding_window": 128, "index_topk": 40}], ids=["small", "wide"]
)
def reference(request):
    """A random transformers model's weights, and each attention layer's input and output for two texts."""
    values = SMALL_V4 | request.param
    extra = {"vocab_size": 256, "moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2}
    arguments = {key: value for key, value in values.items() if key != "model_type"}
    arguments["rope_scaling"] = dict(arguments["rope_scaling"])
    model = DeepseekV4Model(DeepseekV4Config(**arguments, **extra, num_hash_layers=0)).float().eval()
    weights, seen = {}, []
    for name, parameter in model.named_parameters():
        noise = torch.randn(
            parameter.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
        )
        if "norm" in name:
            noise = 1 + 0.1 * noise
        elif "proj" in name or "hc" in name:
            noise /= parameter.shape[-1] ** 0.5
        parameter.data = noise
        weights[published_name(name)] = noise

    def record(module, positional, named, output):
        seen.append((positional[0] if positional else named["hidden_states"], output[0]))

    for layer in model.layers:
        layer.self_attn.register_forward_hook(record, with_kwargs=True)
    # With this seed no top-k choice is closer than 2e-5 of the best score, so rounding cannot flip one.
    with torch.no_grad():
        model(torch.randint(256, (2, TOKENS), generator=torch.Generator().manual_seed(6)), use_cache=False)
    return normalise("small", values), weights, seen


def largest_difference(reference, device, schedule, kernels=None, folding=False, **options):
    """Runs steps of (tokens of text 0, tokens of text 1, drafts to reject) and compares every output."""
    config, weights, seen = reference
    layout, attention = build_layout(config, "float32"), AttentionConfig.of(config)
    if folding:  # As beside FP4 keys, but with exact ones.
        layout = structs.replace(layout, layers=v4_layers(config, folding=True))
    rope, weights = RopeTables.build(attention, 512, device), GivenWeights(weights, device)
    layers = [Attention(attention, layer, weights, rope) for layer in layout.layers]
    cache = KVManager(
        layout, CacheSettings(max_requests=3, max_tokens=512, max_queries=8, **options), device, kernels
    )
    cache.admit(0, 512), cache.admit(1, 512)
    differences = []
    for first, second, rejected in schedule:
        counts = {text: count for text, count in ((1, second), (0, first + rejected)) if count}
        spans = [
            (text, slice(cache.length(text), cache.length(text) + n)) for text, n in ((1, second), (0, first))
        ]
        step = cache.begin_step(counts, pad_to=3)
        for layer, (inputs, outputs) in zip(layers, seen, strict=True):
            x = torch.randn(step.shape.tokens, attention.hidden_size)
            x[: first + second] = torch.cat([inputs[span] for span in spans])
            found = layer(x.to(device), step, cache.layer(layer.index))[: first + second].cpu()
            differences.append((found - torch.cat([outputs[span] for span in spans])).abs().max())
        cache.rollback(0, rejected)
    return torch.stack(differences).max()


SCHEDULES = {
    "prefill": [(300, 300, 0)],
    "uneven chunks": [(3, 127, 0), (126, 1, 0), (1, 130, 0), (41, 0, 0), (129, 42, 0)],
    "decode": [(0, 121, 0)] + [(1, 1, 0)] * 140,
    "rejected drafts": [(119, 250, 0), (2, 1, 6), (1, 3, 7), (4, 1, 4), (2, 1, 6), (1, 0, 7), (120, 0, 8)]
    + [(2, 1, 5)] * 6,
}


@pytest.mark.long_except("small-cpu-always", "wide-cpu-always-uneven")
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("offload", ["always", "never"])
def test_the_layer_matches_transformers_in_float32(reference, device, schedule, offload):
    assert largest_difference(reference, device, schedule, offload=offload) < 1e-4


@pytest.mark.parametrize("schedule", ["uneven chunks", "rejected drafts"])
def test_the_layer_matches_transformers_with_folded_groups(reference, device, schedule):
    assert largest_difference(reference, device, SCHEDULES[schedule], folding=True, offload="never") < 1e-4


@pytest.mark.parametrize("reference", [{}], indirect=True, ids=["small"])
def test_every_back_end_matches_transformers(reference, backend):
    device, kernels = backend
    # The interpreter is too slow to reach a ratio-128 row; the tests of single kernels give it those.
    prompt = 38 if (device.type, kernels.name) == ("cpu", "triton") else 126
    schedule = [(prompt, 3, 0), (1, 1, 0), (2, 1, 2), (1, 1, 0)]
    assert largest_difference(reference, device, schedule, kernels, offload="always") < 1e-4


def decode_outputs(formats, dtype, device, offload, graphs=False):
    """Prefill, a mixed batch and padded decode. Under "auto" a later admission forces a spill."""
    config = normalise("small", SMALL_V4 | REAL_ROWS)
    layout, attention = build_layout(config, *formats.split("-")), AttentionConfig.of(config)
    model = AttentionStack(
        attention, layout, RandomWeights(dtype, device), RopeTables.build(attention, 1024, device)
    )
    settings = CacheSettings(max_requests=3, max_tokens=1024, offload=offload, max_queries=2)
    cache = KVManager(layout, settings, device)
    cache.pools.host_rows.memory.tensor.fill_(255)
    forward, generator, outputs = partial(model, cache=cache), torch.Generator().manual_seed(0), []
    runner = GraphRunner(forward) if graphs else forward
    schedule = (
        [{"a": 505}]
        + [{"a": 1}] * 10
        + [{"b": 250, "a": 1}, {"c": 700}]
        + [{"a": 2, "b": 1, "c": 1}] * 12
        + [{"b": 1}] * 8
    )
    for counts in schedule:
        for request in counts:
            if request not in cache._requests:
                cache.admit(request, 1024)
        step = cache.begin_step(counts, pad_to=3)
        x = torch.randn(step.shape.tokens, attention.hidden_size, generator=generator).to(device, dtype)
        outputs.append(runner(x, step).clone())
    stats = cache.stats()
    assert (stats.total_reads.misses > 100) == (offload != "never")
    assert (stats.spilled_pages > 0) == (offload == "auto")
    assert not graphs or runner.replays == 28
    outputs = torch.cat(outputs, 1)
    assert outputs.isfinite().all() and outputs.float().std() > 0.1
    return outputs.view(torch.uint8)


FORMATS = [
    ("fp8", torch.bfloat16),
    pytest.param("fp8-fp4", torch.bfloat16, marks=pytest.mark.long),  # Of rows, and of keys.
    ("fp8", torch.float32),
    ("bfloat16", torch.bfloat16),
    ("float32", torch.float32),
]


@pytest.mark.long_except("fp8-dtype0")
@pytest.mark.parametrize(("formats", "dtype"), FORMATS)
def test_offloaded_output_is_bit_identical_to_resident(device, formats, dtype):
    resident = decode_outputs(formats, dtype, device, "never")
    for offload in ("always", "auto"):
        assert torch.equal(decode_outputs(formats, dtype, device, offload), resident)


@pytest.mark.gpu
@pytest.mark.parametrize(("formats", "dtype"), FORMATS)
def test_graph_replay_is_bit_identical_to_eager_resident(formats, dtype):
    device = torch.device("cuda", 0)
    resident = decode_outputs(formats, dtype, device, "never")
    for offload in ("always", "auto", "never"):
        assert torch.equal(decode_outputs(formats, dtype, device, offload, graphs=True), resident)


def test_attention_over_656_byte_rows_is_bit_identical_offloaded(device):
    layout = small_layout(SMALL_GLM, "fp8", kv_lora_rank=512, qk_rope_head_dim=64).only([1, 2])
    no_window, sinks = RowStore.empty(layout.row_format, 64, 64, device), torch.zeros(4, device=device)

    def forward(x, step, cache):
        cache.layer(1).append_keys(step, x[:, 0, :16])
        cache.layer(1).append(step, x[:, 1])
        selection = cache.layer(1).select_top_k(step, x[:, :, 16:32], x[:, :, 32].abs())
        cache.layer(2).append(step, x[:, 2])
        window, outputs = Window(no_window, step.positions, 64, 0), []
        for layer in (cache.layer(1), cache.layer(2)):
            ((_, store, slots),) = layer.read(selection)
            outputs.append(layer.kernels.attention(x, sinks, step.tokens, window, ListedRows(store, slots)))
        return torch.stack(outputs)

    results = []
    for offload in ("never", "always"):
        cache = KVManager(layout, CacheSettings(max_requests=1, max_tokens=200, offload=offload), device)
        cache.admit("a", 200)
        runner, generator = GraphRunner(partial(forward, cache=cache)), torch.Generator().manual_seed(0)
        inputs = (
            torch.randn(150, 4, 576, generator=generator).to(device, torch.bfloat16).split([120] + [1] * 30)
        )
        results.append(torch.cat([runner(x, cache.begin_step({"a": len(x)})).clone() for x in inputs], 1))
    assert cache.stats().total_reads.misses > 50 and results[0].abs().mean() > 0.1
    assert torch.equal(*results)


@pytest.mark.gpu
def test_nothing_in_a_requests_life_waits_for_the_gpu():
    device, config = torch.device("cuda", 0), normalise("small", SMALL_V4 | REAL_ROWS)
    layout, attention = build_layout(config), AttentionConfig.of(config)
    model = AttentionStack(
        attention, layout, RandomWeights(torch.bfloat16, device), RopeTables.build(attention, 1024, device)
    )
    cache = KVManager(layout, CacheSettings(max_requests=3, max_tokens=1024), device)
    x = torch.randn(600, 64, device=device, dtype=torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for request in range(3):
            cache.admit(request, 1024)
            model(x, cache.begin_step({request: 600}), cache)
        for live in (3, 3, 3, 3, 2, 1):
            cache.release(live)
            model(x[:3], cache.begin_step(dict.fromkeys(range(live), 1), pad_to=3), cache)
        cache.rollback(0, 4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stats = cache.stats()
    assert stats.total_reads.misses and stats.spilled_pages and stats.promoted_pages


@pytest.mark.gpu
def test_flash_decodes_32_requests_of_128k_tokens_in_135_mib_each():
    if torch.cuda.mem_get_info()[0] < 32 * 1024 * MIB:
        pytest.skip("needs 32 GiB of free GPU memory")
    result = run_demo(DemoSettings(layers=43, requests=32, context=131072, steps=8))
    assert result.identical and result.real_dimensions and result.offloaded.graph_replays == 15
    assert result.offloaded.gpu_bytes_per_request <= 135 * MIB
    assert result.resident.gpu_bytes_per_request == pytest.approx(496 * MIB, rel=0.02)
    assert 0 < result.offloaded.hit_rate < 1
