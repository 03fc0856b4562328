"""Tells the formats of weights apart, and names those that are sound but that we cannot read."""

from collections.abc import Mapping

from msgspec import Struct

from hisparse.checkpoint.shards import Entry
from hisparse.errors import CheckpointError
from hisparse.kernels.body.matrices import NVFP4_BLOCK, Encoding
from hisparse.layout.config import ModelConfig, Size

FLOATS = ("BF16", "F16", "F32")
WEIGHT_TYPES: dict[Encoding, tuple[str, ...]] = {
    "dense": FLOATS,
    "fp8": ("F8_E4M3",),
    "mxfp4": ("I8", "U8"),
    "nvfp4": ("U8", "I8"),
}
_SUPPORTED = "hisparse reads plain weights, block FP8, MXFP4 and ModelOpt's NVFP4"
# Formats, by the end of a name that only they give to a tensor.
_FOREIGN_NAMES = {
    "qweight": "GPTQ or AWQ",
    "weight_packed": "compressed-tensors",
    "weight_zero_point": "integers with zero points",
    "pre_quant_scale": "ModelOpt's AWQ",
    "scales": "MLX",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "trellis": "EXL3",
    "k_scale": "a calibrated cache",
}


class _Quantisation(Struct, frozen=True):
    quant_method: str = "fp8"
    quant_algo: str | None = None
    moe_quant_algo: str | None = None
    group_size: int | None = None
    weight_block_size: tuple[Size, Size] | None = None


class _Declared(Struct, frozen=True):
    expert_dtype: str = "fp4"
    quantization_config: _Quantisation = _Quantisation()


def declared_fp8_block(config: ModelConfig) -> tuple[int, int]:
    """Raises for a config that declares a format which we lack."""
    declared = config.parse(_Declared)
    inner, block = declared.quantization_config, declared.quantization_config.weight_block_size or (128, 128)
    is_nvfp4 = "NVFP4" in f"{inner.quant_algo} {inner.moe_quant_algo}".upper()
    for key, value, known in (
        ("quant_method", inner.quant_method, ("fp8", "deepseek_v4_fp8", "modelopt", "modelopt_fp4")),
        ("quant_algo", inner.quant_algo, ("nvfp4", "w4a16_nvfp4", "mixed_precision")),
        ("moe_quant_algo", inner.moe_quant_algo, ("nvfp4", "w4a16_nvfp4")),
        ("expert_dtype", declared.expert_dtype, ("fp4", "mxfp4", "nvfp4", "fp8", "bf16", "bfloat16")),
        ("group_size", inner.group_size if is_nvfp4 else None, (str(NVFP4_BLOCK),)),
    ):
        if value and str(value).lower() not in known:
            raise config.error(f"{key} {value!r} is not supported; {_SUPPORTED}")
    if block[1] not in (16, 32, 64, 128, 256, 512):
        raise config.error(f"weight_block_size {[*block]} is not supported; a block has 16 to 512 columns")
    return block


def refuse_foreign_names(entries: Mapping[str, Entry]) -> None:
    for name, entry in entries.items():
        if kind := _FOREIGN_NAMES.get(name.rpartition(".")[2]):
            raise _unsupported(entry, kind)


def encoding_of(entries: Mapping[str, Entry], name: str, shape: tuple[int, ...]) -> Encoding:
    """Of the matrix `name`, whose weight must be among the entries. Damage is left for the caller to find."""
    weight, scale = entries[f"{name}.weight"], entries.get(f"{name}.scale")
    block_scale = entries.get(f"{name}.weight_scale")
    encoding = next((kind for kind, dtypes in WEIGHT_TYPES.items() if weight.dtype in dtypes), None)
    if encoding is None:
        raise _unsupported(weight, f"{weight.dtype} weights")
    if encoding == "fp8" and block_scale:
        raise _unsupported(weight, "FP8 with a weight_scale for the tensor or its rows")
    if encoding != "mxfp4":
        return encoding
    if weight.shape == shape:
        raise _unsupported(weight, "8-bit integers")
    if f"{name}.weight_scale_2" in entries or (block_scale and block_scale.dtype == "F8_E4M3"):
        return "nvfp4"
    if block_scale:
        raise _unsupported(weight, f"4 bits with a weight_scale in {block_scale.dtype}")
    if scale and scale.dtype in ("F8_E4M3", *FLOATS):
        raise _unsupported(weight, f"4 bits with a scale in {scale.dtype}")
    return "mxfp4"


def _unsupported(entry: Entry, kind: str) -> CheckpointError:
    return entry.error(f"is in a format that is not supported, {kind}; {_SUPPORTED}")
