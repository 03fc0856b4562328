"""Writes a checkpoint of random weights in the published format, for trying things without a download."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from hisparse.checkpoint.chat import TEMPLATE
from hisparse.checkpoint.shards import INDEX
from hisparse.checkpoint.tokenizer import BYTE_CHAT_TEMPLATE, TOKENIZER, byte_tokenizer
from hisparse.errors import CheckpointError
from hisparse.kernels.body.matrices import MXFP4_BLOCK
from hisparse.layout.config import ModelConfig
from hisparse.models.deepseek_v4.config import BodyConfig
from hisparse.models.deepseek_v4.manifest import Wanted, manifest
from hisparse.models.deepseek_v4.weights import RandomWeights
from hisparse.progress import Track, silent
from hisparse.units import ceil_div, format_bytes

# The real row sizes, in a model that a CPU runs quickly.
SMALL_MODEL: dict[str, Any] = {
    "model_type": "deepseek_v4",
    "vocab_size": 258,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "num_attention_heads": 4,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 128,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "num_hash_layers": 1,
    "max_position_embeddings": 1 << 20,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}
_FP8_BLOCK = 128
_QUANTISED = {
    "expert_dtype": "fp4",
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [_FP8_BLOCK, _FP8_BLOCK],
    },
}
_E2M1_RMS = 2.93  # Of uniformly random codes.


class Written(Struct, frozen=True):
    folder: str
    shards: int
    tensors: int
    bytes: int
    version: int = 1


def write_random_checkpoint(
    folder: Path, config: ModelConfig, quantised: bool = False, seed: int = 0, track: Track = silent
) -> Written:
    """Writes one shard for each layer and one for the rest, and a config.

    A byte tokenizer and its chat template are added if they fit.
    `folder` must be new or empty, and stays so if writing fails.
    """
    body, shards = BodyConfig.of(config), _by_shard(manifest(config))
    if quantised and (body.hidden_size % MXFP4_BLOCK or body.moe_intermediate_size % MXFP4_BLOCK):
        raise config.error(f"MXFP4 needs hidden_size and moe_intermediate_size in multiples of {MXFP4_BLOCK}")
    values = {
        key: value for key, value in config.values.items() if key not in (*_QUANTISED, "hisparse_preset")
    }
    values |= {"architectures": ["DeepseekV4ForCausalLM"], "torch_dtype": "bfloat16"} | (
        _QUANTISED if quantised else {}
    )
    random, size = RandomWeights(torch.bfloat16, torch.device("cpu"), seed), 0
    index: dict[str, str] = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise CheckpointError(f"{folder}: the folder is not empty")
        least = sum(len(item.names) * math.prod(item.shape) for shard in shards for item in shard) * (
            0.5 if quantised else 2
        )
        if least > (free := shutil.disk_usage(folder).free):
            raise CheckpointError(
                f"{folder}: {format_bytes(least)} or more is needed, and {format_bytes(free)} is free"
            )
        with tempfile.TemporaryDirectory(dir=folder) as name:
            work = Path(name)
            (work / "config.json").write_text(json.dumps(values, indent=2) + "\n")
            for number in track(range(len(shards)), "Writing shards"):
                tensors = dict(pair for item in shards[number] for pair in _draw(item, random, quantised))
                file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
                save_file(tensors, work / file, {"format": "pt"})
                shutil.copymode(work / "config.json", work / file)
                index |= dict.fromkeys(tensors, file)
                size += sum(tensor.nbytes for tensor in tensors.values())
            (work / INDEX).write_text(
                json.dumps({"metadata": {"total_size": size}, "weight_map": index}, indent=2)
            )
            if (tokenizer := byte_tokenizer()).get_vocab_size() <= body.vocab_size:
                (work / TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")
                (work / TEMPLATE).write_text(BYTE_CHAT_TEMPLATE, encoding="utf-8")
            for path in list(work.iterdir()):
                os.rename(path, folder / path.name)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{folder}: {getattr(error, 'strerror', None) or error}") from error
    return Written(str(folder).encode(errors="backslashreplace").decode(), len(shards), len(index), size)


def _by_shard(wanted: list[Wanted]) -> list[list[Wanted]]:
    shards: dict[str, list[Wanted]] = {}
    for item in wanted:
        parts = item.names[0].split(".")
        shards.setdefault(parts[1] if parts[0] == "layers" else "", []).append(item)
    return list(shards.values())


def _draw(wanted: Wanted, random: RandomWeights, quantised: bool) -> Iterator[tuple[str, Tensor]]:
    """Tensors in the types that the published checkpoint has them in."""
    for name in wanted.names:
        if wanted.kind == "tensor":
            tensor = random.tensor(name, *wanted.shape)
            yield name, tensor.bfloat16() if name.endswith("norm.weight") else tensor
            continue
        rows, columns = wanted.shape
        if wanted.kind == "table":
            yield name, random.table(name, rows, columns, wanted.limit).long()
        elif wanted.kind == "dense" or not quantised:
            yield f"{name}.weight", random.dense(name, rows, columns)
        else:
            generator = random.generator(name)
            if ".experts." in name:
                codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8, generator=generator)
                rms, grid = _E2M1_RMS, (rows, columns // MXFP4_BLOCK)
            else:
                rms, grid = 64, (ceil_div(rows, _FP8_BLOCK), ceil_div(columns, _FP8_BLOCK))
                codes = (
                    (torch.randn(wanted.shape, generator=generator) * rms)
                    .clamp(-448, 448)
                    .to(torch.float8_e4m3fn)
                )
            # Two neighbouring scales, so that a wrong block shows.
            exponent = 127 + math.floor(math.log2(columns**-0.5 / rms))
            scales = torch.randint(exponent, exponent + 2, grid, dtype=torch.uint8, generator=generator)
            yield f"{name}.weight", codes
            yield f"{name}.scale", scales.view(torch.float8_e8m0fnu)
