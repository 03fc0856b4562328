"""The transformers connector. Its oracle is the stock model's forward pass, on one unpadded text."""

import gc

import pytest
import torch
import transformers
from transformers import DeepseekV4ForCausalLM, DynamicCache, StoppingCriteria
from transformers.integrations.finegrained_fp8 import FP8Linear

from hisparse import ConfigError, RequestError
from hisparse_transformers import disable, enable
from tests.oracle import load_reference, read_tensors, reference_logits
from tests.support import TINY_MODEL, random_tokens, write_model

PROMPTS = [random_tokens(length, seed) for seed, length in enumerate([301, 127, 3, 258])]
NEW = 24
GREEDY = {"max_new_tokens": NEW, "do_sample": False, "eos_token_id": None, "pad_token_id": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **TINY_MODEL)


@pytest.fixture
def model(folder):
    return load_reference(folder)


def padded(prompts, device="cpu", side="left"):
    def pad(rows, value):
        rows = [torch.tensor(row, dtype=torch.long) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, side).to(device)

    return {"input_ids": pad(prompts, 1), "attention_mask": pad([[1] * len(p) for p in prompts], 0)}


def generate(model, prompts, side="left", **options):
    """The new tokens and their logits."""
    inputs = padded(prompts, model.device, side)
    out = model.generate(**inputs, **GREEDY | options, output_logits=True, return_dict_in_generate=True)
    return out.sequences[:, inputs["input_ids"].shape[1] :].tolist(), torch.stack(out.logits, 1).cpu()


def largest_difference(reference, prompts, replies, logits):
    return max(
        (reference_logits(reference, prompt + reply[:-1])[len(prompt) - 1 :] - found).abs().max()
        for prompt, reply, found in zip(prompts, replies, logits, strict=True)
    )


@pytest.mark.long_except("left-101", "right")
@pytest.mark.parametrize(("side", "step_tokens"), [("left", 2048), ("left", 101), ("right", 300)])
def test_a_padded_batch_has_the_logits_of_the_stock_model(folder, model, device, side, step_tokens):
    offload = enable(model.to(device), step_tokens=step_tokens)
    found = generate(model, PROMPTS, side)
    assert largest_difference(load_reference(folder), PROMPTS, *found) < 1e-3
    assert offload.reads.misses > 200 and offload.reads.hits and not offload.reads.resident


def test_sharing_that_transformers_would_not_follow_is_refused_by_name(model):
    model.config.index_topk_freq = 2
    with pytest.raises(ConfigError, match="does not support index_topk_freq"):
        enable(model)
    model.config.index_topk_freq = 1
    enable(model)


def test_without_the_fetch_the_logits_differ(folder, model, broken_fetch):
    enable(model)
    assert not largest_difference(load_reference(folder), PROMPTS, *generate(model, PROMPTS)) < 1e-3


@pytest.mark.long_except("fp8")
@pytest.mark.parametrize("kv_format", [None, "fp8"])
def test_offloaded_and_resident_logits_have_the_same_bits(model, device, kv_format):
    model.to(device, torch.bfloat16)
    prompts = [random_tokens(1500), *PROMPTS]
    enable(model, offload="never", kv_format=kv_format)
    resident = generate(model, prompts)
    offload = enable(model, kv_format=kv_format, hot_rows=9)
    assert torch.equal(generate(model, prompts)[1], resident[1]) and offload.reads.misses > 200


def test_a_model_loaded_in_bfloat16_runs_as_it_is(folder):
    model = DeepseekV4ForCausalLM.from_pretrained(folder, dtype="bfloat16", device_map="auto")
    if transformers.__version__.startswith("5.17."):  # Its own experts fail on the types that it loads.
        model.bfloat16()
    enable(model)
    replies, logits = generate(model, PROMPTS[2:3])
    expected = reference_logits(load_reference(folder), PROMPTS[2] + replies[0][:-1])[2:]
    assert (logits[0] - expected).abs().median() < 0.05


def test_sampling_and_streaming_are_those_of_the_stock_model(model):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.flatten().tolist())

        def end(self):
            self.append("end")

    def sample():
        torch.manual_seed(1)
        options = GREEDY | {"do_sample": True, "top_k": 20, "num_return_sequences": 2}
        return model.generate(
            torch.tensor(PROMPTS[1:2]), streamer=(seen := Streamer()), **options
        ).tolist(), seen

    stock = sample()
    offload = enable(model)
    assert sample() == stock and stock[0][0] != stock[0][1] and offload.reads.misses


def test_the_model_is_stock_between_calls_after_a_failure_and_after_disable(model):
    class Fail(StoppingCriteria):
        def __call__(self, *arguments, **options):
            raise KeyboardInterrupt

    def state():
        return [(module, set(vars(module)) - {"generate"}) for module in model.modules()]

    stock, before = generate(model, PROMPTS[1:2]), state()
    enable(model), enable(model)
    with pytest.raises(KeyboardInterrupt):
        generate(model, PROMPTS, stopping_criteria=[Fail()])
    assert generate(model, PROMPTS[1:2])[0] == stock[0] and state() == before
    disable(model), disable(model)
    assert "generate" not in vars(model) and torch.equal(generate(model, PROMPTS[1:2])[1], stock[1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 3}, "assisted generation"),
        ({"use_cache": False}, "use_cache=False"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"past_key_values": DynamicCache()}, "past_key_values"),
        ({"inputs_embeds": torch.zeros(1, 3, 64)}, "inputs_embeds"),
    ],
)
def test_an_unsupported_mode_is_refused_by_name(model, options, cause):
    enable(model)
    with pytest.raises(ConfigError, match=cause):
        generate(model, PROMPTS[2:3], **options)


def test_bad_models_settings_and_prompts_are_refused(model):
    for options, cause in [({"hot_rows": 7}, "too few"), ({"kv_format": "int4"}, "kv_format")]:
        with pytest.raises(ConfigError, match=cause):
            enable(model, **options)
    with pytest.raises(ConfigError, match="not DeepseekV4Model"):
        enable(model.model)
    assert "generate" not in vars(model)
    enable(model)
    with pytest.raises(RequestError, match="prompt 1 is all padding"):
        generate(model, [[5, 6], []])
    model.model.layers[1].self_attn.q_b_proj = torch.nn.Sequential(model.model.layers[1].self_attn.q_b_proj)
    with pytest.raises(ConfigError, match="merge any adapters"):
        generate(model, [[5, 6]])
    model.model.layers[2].to("meta")
    with pytest.raises(ConfigError, match="layer 2 must lie whole on one device"):
        enable(model)
    with pytest.raises(ConfigError, match=r"not torch\.float16"):
        enable(model.half())


def test_fp8_attention_weights_are_read_as_they_are(tmp_path, device):
    folder = write_model(tmp_path, quantised=True)
    model, stored = load_reference(folder), read_tensors(folder)
    for index, layer in enumerate(model.model.layers):
        for theirs, published in [("q_b_proj", "wq_b"), ("o_a_proj", "wo_a"), ("kv_proj", "wkv")]:
            name = f"layers.{index}.attn.{published}"
            linear = FP8Linear(*stored[f"{name}.weight"].shape[::-1], (128, 128), scale_fmt="ue8m0")
            linear.load_state_dict(
                {"weight": stored[f"{name}.weight"], "weight_scale_inv": stored[f"{name}.scale"]}
            )
            setattr(layer.self_attn, theirs, linear)
    enable(model.to(device))
    found = generate(model, PROMPTS[1:3], max_new_tokens=4)
    assert largest_difference(load_reference(folder), PROMPTS[1:3], *found) < 1e-2


@pytest.mark.gpu
def test_layers_can_lie_on_different_devices(folder, model):
    def to(device):
        return lambda module, positional, named: (
            [tensor.to(device) for tensor in positional],
            named | {"input_ids": named["input_ids"].to(device)},
        )

    for layer in model.model.layers[2:]:
        layer.cuda().register_forward_pre_hook(to("cuda"), with_kwargs=True)
        layer.register_forward_hook(lambda module, inputs, output: output.cpu())
    enable(model)
    assert largest_difference(load_reference(folder), PROMPTS, *generate(model, PROMPTS)) < 1e-3


@pytest.mark.gpu
def test_offload_gives_the_resident_tokens_in_less_gpu_memory(tmp_path):
    """V4-Flash's rows and top-k, and a quarter of its layers."""
    shape = {"num_hidden_layers": 11, "compress_ratios": [0, 0] + [4, 128] * 4 + [4], "index_topk": 512}
    model = load_reference(write_model(tmp_path, **shape)).to("cuda", torch.bfloat16)
    prompts = [random_tokens(32768 - 1000 * seed, seed) for seed in range(4)]
    logits, peak = {}, {}
    for offload in ("never", "always"):
        handle = enable(model, offload=offload)
        generate(model, [prompt[:300] for prompt in prompts])  # So that cuBLAS's workspace is not counted.
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        logits[offload] = generate(model, prompts)[1]
        peak[offload] = torch.cuda.max_memory_allocated() - before
        print(f"offload={offload}: peak {peak[offload] >> 20} MiB, cache {handle.gpu_bytes >> 20} MiB")
    assert torch.equal(logits["always"], logits["never"]) and handle.reads.misses > 10_000
    rows = 5 * sum(map(len, prompts)) // 4 * 1024
    assert peak["never"] - peak["always"] > rows // 2
