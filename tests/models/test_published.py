"""Checkpoints as other tools publish them: shared selections, NVFP4, and formats that we lack."""

import json

import pytest
import torch

from hisparse import CheckpointError, ConfigError, Engine, EngineSettings, Sampling
from hisparse.engine.source import ModelSource
from hisparse.models.deepseek_v4.checkpoint import Checkpoint
from tests import oracle
from tests.models.nvfp4 import dequantise_nvfp4, random_nvfp4
from tests.models.test_model import CPU, EXPERT, assert_matches, logits_of, refusal
from tests.support import TINY_MODEL, random_tokens, write_model

MODELOPT = {
    "quant_algo": "MIXED_PRECISION",
    "moe_quant_algo": "NVFP4",
    "group_size": 16,
    "kv_cache_quant_algo": None,
}


def changed(source, target, **values):
    return oracle.write_single_file(target, oracle.read_tensors(source), oracle.read_config(source) | values)


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    """A checkpoint in which layer 2 reads what layer 0 selects, and transformers made to do the same."""
    folder = write_model(tmp_path_factory.mktemp("all"), **TINY_MODEL | {"compress_ratios": [4, 128, 4, 4]})
    reference, chosen, tokens = oracle.load_reference(folder), [], random_tokens(100)
    alone = oracle.reference_logits(reference, tokens)
    first, second = (reference.model.layers[index].self_attn.compressor.indexer for index in (0, 2))
    first.register_forward_hook(lambda module, inputs, rows: chosen.append(rows))
    second.register_forward_hook(lambda module, inputs, rows: chosen.pop())
    assert (oracle.reference_logits(reference, tokens) - alone).abs().max() > 0.1
    return changed(folder, tmp_path_factory.mktemp("shared"), index_topk_freq=2), reference


def test_layers_share_selections_with_or_without_their_unused_indexers(tmp_path, device, sharing):
    folder, reference = sharing
    assert_matches(folder, reference, device)
    tensors = {k: v for k, v in oracle.read_tensors(folder).items() if "layers.2.attn.indexer" not in k}
    pruned, tokens = (
        oracle.write_single_file(tmp_path, tensors, oracle.read_config(folder)),
        random_tokens(60),
    )
    assert torch.equal(logits_of(pruned, tokens), logits_of(folder, tokens))


@pytest.mark.parametrize("offload", ["never", "auto", "always"])
def test_the_engine_shares_selections_in_mixed_batches(device, sharing, offload):
    folder, reference = sharing
    settings = EngineSettings(
        dtype="float32",
        kv_format="float32",
        offload=offload,
        max_context=600,
        max_batch_tokens=100,
        verify_rows=1 if offload == "always" else 0,
        device=device.type,
    )
    prompts = [random_tokens(70, seed=1), random_tokens(280, seed=2)]
    with Engine(folder, settings) as engine:
        results = engine.generate(prompts, Sampling(max_tokens=10, ignore_eos=True))
        assert (engine.cache.stats().total_reads.misses > 0) == (offload == "always")
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.token_ids) == 10
        oracle.assert_greedy(reference, prompt, result.token_ids)


@pytest.fixture(scope="module")
def modelopt(tmp_path_factory):
    """The tensors and config of an export: FP8 but for the routed experts."""
    folder = write_model(tmp_path_factory.mktemp("model"), True, **TINY_MODEL)
    tensors, config = oracle.read_tensors(folder), oracle.read_config(folder)
    config["quantization_config"] |= MODELOPT
    torch.manual_seed(0)
    for name in [name.removesuffix(".scale") for name in tensors if ".experts." in name and "scale" in name]:
        rows, blocks = tensors.pop(f"{name}.scale").shape
        for suffix, part in zip(("", "_scale", "_scale_2"), random_nvfp4(1, rows, 32 * blocks), strict=True):
            tensors[f"{name}.weight{suffix}"] = part[0]
        tensors[f"{name}.input_scale"] = torch.tensor(0.01)
    return tensors, config


def test_nvfp4_experts_compute_what_their_exact_weights_do(tmp_path, device, modelopt):
    tensors, config = modelopt
    folder = oracle.write_single_file(tmp_path / "a", tensors, config)
    exact = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    experts = {
        name: dequantise_nvfp4(tensor, tensors[f"{name}_scale"], tensors[f"{name}_scale_2"]).float()
        for name, tensor in tensors.items()
        if name not in exact and name.endswith(".weight")
    }
    plain = oracle.write_single_file(tmp_path / "b", exact | experts, config)
    reference = oracle.load_reference(oracle.write_dequantised(plain, tmp_path / "c"))
    for index, layer in enumerate(reference.model.layers):  # Loading rounded them to bfloat16.
        w1, w2, w3 = (
            torch.stack([experts[f"layers.{index}.ffn.experts.{e}.w{n}.weight"] for e in range(8)])
            for n in (1, 2, 3)
        )
        layer.mlp.experts.gate_up_proj.data, layer.mlp.experts.down_proj.data = torch.cat([w1, w3], 1), w2
    assert_matches(folder, reference, device)
    checkpoint = Checkpoint(ModelSource.open(folder).config, folder, torch.float32, CPU)
    assert checkpoint.expert_encodings == {"nvfp4"}
    assert checkpoint.matrix(EXPERT, 64, 32).nbytes == 64 * 32 // 2 + 64 * 32 // 16 + 4


def with_expert(folder, modelopt, **parts):
    """The first and last expert of a layer get these tensors, and lose those that are None."""
    tensors, config = modelopt
    names = (EXPERT, EXPERT.replace(".7.", ".0."))
    tensors = tensors | {f"{name}.{key}": part for name in names for key, part in parts.items()}
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    return oracle.write_single_file(folder, kept, config)


def zeros(columns, dtype):
    return torch.zeros(64, columns).to(dtype)


BARE = dict.fromkeys(("weight_scale", "weight_scale_2", "input_scale"))


@pytest.mark.parametrize(
    ("parts", "kind"),
    [
        ({"weight": None, "qweight": zeros(4, torch.int32)}, "GPTQ or AWQ"),
        ({"weight": None, "weight_packed": zeros(16, torch.uint8)}, "compressed-tensors"),
        ({"weight": zeros(4, torch.uint32), "scales": zeros(1, torch.float16)}, "MLX"),
        ({"weight.absmax": zeros(1, torch.float32)}, "bitsandbytes"),
        ({"weight": zeros(32, torch.int8), "weight_scale": zeros(1, torch.float32)}, "8-bit integers"),
        ({"weight": zeros(32, torch.float8_e5m2), "scale": torch.ones(1, 1)}, "F8_E5M2"),
        (
            {"weight": zeros(32, torch.float8_e4m3fn), "weight_scale": torch.tensor(1.0)},
            "FP8 with a weight_scale",
        ),
        ({"weight_scale": zeros(1, torch.uint8)}, "weight_scale in U8"),
        ({"scale": zeros(1, torch.bfloat16)}, "scale in BF16"),
        ({"pre_quant_scale": torch.ones(32)}, "ModelOpt's AWQ"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_we_lack_is_named_as_unsupported(tmp_path, monkeypatch, modelopt, parts, kind):
    message = refusal(with_expert(tmp_path, modelopt, **BARE | parts), monkeypatch)
    assert "not supported" in message and kind in message and "layers.3.ffn.experts.0.w2" in message


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"weight_scale": None}, "weight_scale, are missing"),
        ({"weight_scale_2": None}, "weight_scale_2 is missing"),
        ({"weight_scale_2": torch.ones(2)}, "has shape [2]"),
        ({"weight_scale_2": torch.tensor(torch.inf)}, "NaN or infinity"),
        ({"weight_scale": (zeros(2, torch.uint8) + 127).view(torch.float8_e4m3fn)}, "holds NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_nvfp4_is_still_called_damaged(tmp_path, modelopt, parts, cause):
    message = refusal(with_expert(tmp_path, modelopt, **parts))
    assert cause in message and "not supported" not in message


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("quant_method", "compressed-tensors"),
        ("quant_algo", "W4A8_AWQ"),
        ("moe_quant_algo", "MXFP8"),
        ("group_size", 32),
        ("weight_block_size", [128, 96]),
    ],
)
def test_a_declared_format_that_we_lack_is_refused_by_name(tmp_path, modelopt, key, value):
    config = modelopt[1] | {"quantization_config": modelopt[1]["quantization_config"] | {key: value}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError) as error:
        ModelSource.open(tmp_path).load(torch.float32, CPU, 64)
    assert f"{key} {value!r} is not supported" in str(error.value)


@pytest.mark.parametrize(
    ("file", "kind"),
    [("model-Q4_K_M.gguf", ".gguf files"), ("model0-mp4.safetensors", "4 tensor-parallel ranks")],
)
def test_other_kinds_of_files_are_named_as_unsupported(tmp_path, modelopt, file, kind):
    (tmp_path / "config.json").write_text(json.dumps(modelopt[1]))
    (tmp_path / file).touch()
    with pytest.raises(CheckpointError, match=f"{kind} are not supported"):
        ModelSource.open(tmp_path).load(torch.float32, CPU, 64)
