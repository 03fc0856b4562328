"""What a checkpoint should compute, by transformers and by the format's definition."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def load_reference(folder):
    """Published weights are bfloat16 or narrower, so widening after the load loses nothing."""
    config = DeepseekV4Config.from_pretrained(folder)
    if hasattr(config, "quantization_config"):  # Beside a GPU, transformers would keep them quantised.
        config.quantization_config["dequantize"] = True
    return DeepseekV4ForCausalLM.from_pretrained(folder, config=config, dtype=torch.bfloat16).float().eval()


@torch.no_grad()
def reference_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_greedy(model, prompt, reply):
    """Each token of the reply is the reference's choice after all tokens before it."""
    assert reply == reference_logits(model, prompt + reply[:-1])[len(prompt) - 1 :].argmax(1).tolist()


def dequantise(values, scales, block):
    if values.element_size() == 1 and not values.is_floating_point():
        codes = values.view(torch.uint8).long()
        values = E2M1[torch.stack([codes % 16, codes // 16], 2).flatten(1)]
    if scales.element_size() == 1:
        scales = 2.0 ** (scales.view(torch.uint8).float() - 127)
    rows, columns = (torch.arange(size) // step for size, step in zip(values.shape, block, strict=True))
    return values.float() * scales[rows[:, None], columns]


def read_tensors(folder):
    return {
        name: tensor.clone()
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def write_single_file(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def write_dequantised(source, target):
    """For short last blocks, whose size transformers infers wrongly from the shapes."""
    tensors, config = read_tensors(source), read_config(source)
    block = config.pop("quantization_config")["weight_block_size"]
    for name in [name for name in tensors if name.endswith(".scale")]:
        weight = name.removesuffix("scale") + "weight"
        own_block = block if tensors[weight].is_floating_point() else (1, 32)
        tensors[weight] = dequantise(tensors[weight], tensors.pop(name), own_block).bfloat16()
    return write_single_file(target, tensors, config)
