"""Whole checkpoints: what they compute, and how bad ones are refused."""

import json
import shutil

import pytest
import torch

from hisparse import CacheSettings, CheckpointError, ConfigError, Engine, EngineSettings, KVManager, Sampling
from hisparse.checkpoint.shards import INDEX, Shards
from hisparse.engine.source import ModelSource
from hisparse.layout.builder import build_layout
from hisparse.models.deepseek_v4.moe_backends import choose_variant
from tests import oracle
from tests.support import TINY_MODEL, random_tokens, write_model

CPU = torch.device("cpu")
SHAPES = {
    "tiny": TINY_MODEL,
    "real rows": {"index_topk": 16, "swiglu_limit": 1.0},
    "odd": TINY_MODEL
    | {"compress_ratios": [128, 4, 4], "num_hidden_layers": 3, "num_hash_layers": 0, "hc_mult": 3}
    | {"n_routed_experts": 5, "num_experts_per_tok": 3, "scoring_func": "sigmoid", "hidden_size": 96},
    "nothing to offload": TINY_MODEL
    | {"compress_ratios": [0, 128], "num_hidden_layers": 2, "num_hash_layers": 2},
}


def logits_of(folder, tokens, device=CPU, backend="auto"):
    """All logits, from an uneven prefill and then decode, offloaded."""
    source = ModelSource.open(folder)
    model = source.load(torch.float32, device, len(tokens), backend)
    settings = CacheSettings(max_requests=1, max_tokens=len(tokens), offload="always")
    with KVManager(build_layout(source.config, "float32"), settings, device) as cache:
        cache.admit(0, len(tokens))
        chunks = torch.tensor(tokens, device=device).split([13, len(tokens) - 23] + [1] * 10)
        streams = [model.streams(chunk, cache.begin_step({0: len(chunk)}), cache) for chunk in chunks]
        return model.logits(torch.cat(streams), cache.kernels).cpu()


def assert_matches(folder, reference, device=CPU, backend="auto"):
    tokens = random_tokens(262)
    expected = oracle.reference_logits(reference, tokens)
    assert expected.std() > 0.5
    assert (logits_of(folder, tokens, device, backend) - expected).abs().max() < 1e-4


@pytest.mark.long_except("quantised", "tiny-plain")
@pytest.mark.parametrize("quantised", [False, True], ids=["plain", "quantised"])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_logits_and_greedy_tokens_match_transformers(tmp_path, device, shape, quantised):
    folder = write_model(tmp_path, quantised, **shape)
    assert all(tensor.view(torch.uint8).any() for tensor in oracle.read_tensors(folder).values())
    reference, prompt = oracle.load_reference(folder), random_tokens(120, seed=1)
    assert_matches(folder, reference, device)
    settings = EngineSettings(
        dtype="float32", kv_format="float32", offload="always", max_context=262, device=device.type
    )
    with Engine(folder, settings) as engine:
        (result,) = engine.generate([prompt], Sampling(max_tokens=20, ignore_eos=True))
    assert len(set(result.token_ids)) > 2
    oracle.assert_greedy(reference, prompt, result.token_ids)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_weight_of_576_rows_has_a_short_last_block(tmp_path, device, backend):
    folder = write_model(
        tmp_path / "a",
        True,
        **TINY_MODEL | {"q_lora_rank": 576, "o_lora_rank": 72, "moe_intermediate_size": 160},
    )
    assert oracle.read_tensors(folder)["layers.0.attn.wq_a.scale"].shape == (5, 1)
    assert_matches(
        folder, oracle.load_reference(oracle.write_dequantised(folder, tmp_path / "b")), device, backend
    )


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), True, **TINY_MODEL)


def test_fp8_experts_float_scales_and_another_block_size_load(tmp_path, device, quantised):
    tensors, config = oracle.read_tensors(quantised), oracle.read_config(quantised)
    config["quantization_config"]["weight_block_size"] = [16, 32]
    for name in [name.removesuffix("scale") for name in tensors if name.endswith(".scale")]:
        rows, columns = tensors[name + "weight"].shape
        columns *= 2 if ".experts." in name else 1
        tensors[name + "weight"] = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        tensors[name + "scale"] = 2.0 ** torch.randint(-4, -2, (rows // 16, columns // 32))
    folder = oracle.write_single_file(tmp_path / "a", tensors, config)
    assert_matches(folder, oracle.load_reference(oracle.write_dequantised(folder, tmp_path / "b")), device)


@pytest.mark.parametrize("original_format", [True, False])
def test_what_transformers_saves_loads(tmp_path, original_format):
    reference = oracle.load_reference(write_model(tmp_path / "a", **TINY_MODEL))
    reference.save_pretrained(tmp_path / "b", max_shard_size="200KB", save_original_format=original_format)
    assert "embed.weight" not in oracle.read_tensors(tmp_path / "b")
    assert_matches(tmp_path / "b", reference)


def test_draft_layers_are_skipped_and_int32_tables_read_the_same(tmp_path, quantised):
    tensors = oracle.read_tensors(quantised)
    tensors["layers.0.ffn.gate.tid2eid"] = tensors["layers.0.ffn.gate.tid2eid"].int()
    tensors |= {"mtp.0.attn.wq_a.weight": torch.ones(3)}
    changed, tokens = (
        oracle.write_single_file(tmp_path, tensors, oracle.read_config(quantised)),
        random_tokens(40),
    )
    assert torch.equal(logits_of(changed, tokens), logits_of(quantised, tokens))


def test_a_vision_checkpoint_loads_as_its_text_model_if_its_config_says_what_it_is(tmp_path, quantised):
    tensors, config = oracle.read_tensors(quantised), oracle.read_config(quantised)
    added = ["vision.blocks.0.attn.wqkv.weight", "aligner.w1.weight", "image_start", "image_newline"]
    for layer in range(config["num_hidden_layers"]):
        added += [f"layers.{layer}.ffn.gate.bias", f"layers.{layer}.ffn.gate.bias_vl"]
    assert "layers.0.ffn.gate.bias" not in tensors and "layers.3.ffn.gate.bias" in tensors
    tensors = {name: torch.randn(config["n_routed_experts"]) for name in added} | tensors
    vision, tokens = (
        oracle.write_single_file(tmp_path, tensors, config | {"vision_n_layers": 1}),
        random_tokens(40),
    )
    assert torch.equal(logits_of(vision, tokens), logits_of(quantised, tokens))
    (vision / "config.json").write_text(json.dumps(config))
    assert "aligner.w1.weight has no place" in refusal(vision)


@pytest.mark.gpu
def test_weights_stay_quantised_and_loading_builds_no_dense_experts(tmp_path):
    folder = write_model(tmp_path, True, n_routed_experts=64, hidden_size=512, moe_intermediate_size=512)
    stored = json.loads((folder / INDEX).read_text())["metadata"]["total_size"]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = ModelSource.open(folder).load(torch.bfloat16, torch.device("cuda", 0), 64)
    assert [variant.name for variant in model.moe_variants] == ["triton-mxfp4"]
    assert torch.cuda.max_memory_allocated() - before < 1.1 * stored


def refusal(folder, monkeypatch=None):
    if monkeypatch:
        monkeypatch.setattr(Shards, "read", lambda *_: pytest.fail("a payload was read before the check"))
    with pytest.raises(CheckpointError) as error:
        ModelSource.open(folder).load(torch.float32, CPU, 64)
    return str(error.value)


EXPERT = "layers.3.ffn.experts.7.w2"


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("layers.3.attn.attn_sink", None, "is missing"),
        (f"{EXPERT}.scale", None, "are missing"),
        ("layers.3.attn.wo_a.scale", None, "are missing"),
        (
            f"{EXPERT}.weight",
            torch.zeros(64, 32, dtype=torch.int8),
            "has shape [64, 32], but the config gives [64, 16]",
        ),
        (f"{EXPERT}.weight", torch.zeros(64, 32, dtype=torch.bfloat16), "has type BF16"),
        (f"{EXPERT}.scale", torch.zeros(64, 2, dtype=torch.uint8), "has shape [64, 2]"),
        ("layers.0.ffn.gate.tid2eid", torch.zeros(258, 2), "has type F32"),
        ("head.weight", torch.zeros(257, 64), "has shape [257, 64]"),
        ("layers.4.attn_norm.weight", torch.zeros(64), "has no place"),
        ("head.scale", torch.zeros(3, 1), "has no place"),
        ("layers.1.attn.wkv.bias", torch.zeros(32), "has no place"),
        ("model.norm.weight", torch.zeros(64), "second copy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_named_before_any_payload_is_read(
    tmp_path, monkeypatch, quantised, name, value, cause
):
    tensors = {
        key: tensor
        for key, tensor in (oracle.read_tensors(quantised) | {name: value}).items()
        if tensor is not None
    }
    message = refusal(oracle.write_single_file(tmp_path, tensors, oracle.read_config(quantised)), monkeypatch)
    assert str(tmp_path) in message and name in message and cause in message


@pytest.mark.parametrize(
    ("name", "cause"), [("layers.0.ffn.gate.tid2eid", "outside 0 to 7"), (f"{EXPERT}.scale", "NaN")]
)
def test_a_bad_payload_is_named(tmp_path, quantised, name, cause):
    tensors = oracle.read_tensors(quantised)
    tensors[name].view(torch.uint8)[5, 0] = 255
    message = refusal(oracle.write_single_file(tmp_path, tensors, oracle.read_config(quantised)))
    assert "model.safetensors" in message and name in message and cause in message


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "tensor layers.1."),
        (lambda data: data[:100], "truncated inside its header"),
        (lambda data: b"", "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: data[:20] + b"\xff" + data[21:], "not a valid safetensors file"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, monkeypatch, quantised, damage, cause):
    shard = shutil.copytree(quantised, tmp_path / "model") / "model-00003-of-00005.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    message = refusal(shard.parent, monkeypatch)
    assert str(shard) in message and cause in message


def test_a_missing_shard_is_named_with_or_without_the_index(tmp_path, quantised):
    shard = shutil.copytree(quantised, tmp_path / "model") / "model-00003-of-00005.safetensors"
    shard.unlink()
    assert f"{shard}, which holds layers.1." in refusal(shard.parent)
    (shard.parent / INDEX).write_text(json.dumps({"weight_map": {"embed.weight": "../other.safetensors"}}))
    assert "not a file of the folder" in refusal(shard.parent)
    (shard.parent / INDEX).unlink()
    assert f"{shard} is missing" in refusal(shard.parent)


def test_a_back_end_is_its_first_variant_that_fits_and_never_another():
    gpu = torch.device("cuda", 0)
    for backend, device, encoding, name in (
        ("auto", gpu, "mxfp4", "triton-mxfp4"),
        ("triton", gpu, "fp8", "triton-fp8"),
        ("auto", CPU, "mxfp4", "torch"),
        ("torch", gpu, "mxfp4", "torch"),
    ):
        assert choose_variant(backend, device, encoding).name == name
    with pytest.raises(
        ConfigError,
        match=r"triton-mxfp4 needs a GPU, not cpu; triton-fp8 .* fp8 experts, not mxfp4; triton-dense",
    ):
        choose_variant("triton", CPU, "mxfp4")
