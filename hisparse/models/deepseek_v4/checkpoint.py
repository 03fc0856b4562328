"""Reads a V4 checkpoint. All names, types, shapes and scales are checked before any payload is read."""

import math
from pathlib import Path
from typing import Literal

import torch
from msgspec import Struct
from torch import Tensor

from hisparse.checkpoint.shards import Entry, Shards
from hisparse.errors import CheckpointError
from hisparse.kernels.body.matrices import MXFP4_BLOCK, MXFP4_LARGEST_SCALE, Encoding, Matrices
from hisparse.kernels.rows.codec import ue8m0_to_float
from hisparse.layout.config import ModelConfig, Size
from hisparse.models.deepseek_v4.config import BodyConfig
from hisparse.models.deepseek_v4.manifest import Wanted, manifest
from hisparse.models.deepseek_v4.names import by_published_name, is_for_images, is_needed
from hisparse.models.deepseek_v4.weights import Weights
from hisparse.units import ceil_div

_FLOATS = ("BF16", "F16", "F32")
_EXPONENTS = ("F8_E8M0", "U8")
_ENCODINGS: dict[str, Encoding] = {"F8_E4M3": "fp8", "I8": "mxfp4", "U8": "mxfp4"}


class _Quantisation(Struct, frozen=True):
    quant_method: Literal["fp8"] = "fp8"
    weight_block_size: tuple[Size, Literal[16, 32, 64, 128, 256, 512]] = (128, 128)


class _Declared(Struct, frozen=True):
    expert_dtype: Literal["fp4", "fp8", "bf16", "bfloat16"] = "fp4"  # Other 4-bit formats have other scales.
    quantization_config: _Quantisation = _Quantisation()
    vision_n_layers: int = 0


class Checkpoint(Weights):
    def __init__(self, config: ModelConfig, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        body, declared = BodyConfig.of(config), config.parse(_Declared)
        self._fp8_block = declared.quantization_config.weight_block_size
        hash_layers = set(filter(body.routes_by_hash, range(body.num_hidden_layers)))

        def is_for_text(key: str) -> bool:
            return is_needed(key) and not is_for_images(key, hash_layers)

        self._shards = Shards(folder, is_for_text if declared.vision_n_layers > 0 else is_needed)
        self._entries = by_published_name(self._shards.entries.values(), body.n_routed_experts)
        wanted = manifest(config)
        self._unchecked = set(self._entries) - ({"head.weight"} if body.tie_word_embeddings else set())
        self.device_bytes = sum(map(self._check, wanted))
        if self._unchecked:
            raise self._entries[min(self._unchecked)].error(
                "has no place in the model that the config describes"
            )
        experts = (item.names[0] for item in wanted if ".experts." in item.names[0])
        self.expert_encodings = {self._encoding(name) for name in experts}

    def tensor(self, name: str, *shape: int) -> Tensor:
        if not (tensor := self._read(name)).isfinite().all():
            raise self._entries[name].error("holds NaN or infinity")
        return tensor.to(self.device, torch.float32, copy=True)

    def table(self, name: str, rows: int, columns: int, limit: int) -> Tensor:
        table = self._read(name)
        if not 0 <= table.min() <= table.max() < limit:
            raise self._entries[name].error(f"names an expert outside 0 to {limit - 1}")
        return table.to(self.device, torch.int32, copy=True)

    def matrices(self, names: list[str], rows: int, columns: int) -> Matrices:
        encoding = self._encoding(names[0])
        stored = (self._read(f"{name}.weight") for name in names)
        scales = None
        if encoding != "dense":
            scales = torch.stack([self._scales(f"{name}.scale", encoding) for name in names]).to(self.device)
            if encoding == "mxfp4":
                return Matrices.mxfp4((matrix.view(torch.uint8) for matrix in stored), scales)
        dtype = self.dtype if scales is None else torch.float8_e4m3fn
        values = torch.empty((len(names), rows, columns), dtype=dtype, device=self.device)
        for target, matrix in zip(values, stored, strict=True):
            target.copy_(matrix if scales is None else matrix.view(dtype))
        return Matrices(values) if scales is None else Matrices(values, scales, self._fp8_block)

    def _scales(self, name: str, encoding: Encoding) -> Tensor:
        scales = self._read(name)
        if self._entries[name].dtype in _FLOATS:
            return scales.float()
        scales = scales.view(torch.uint8)
        if scales.max() == 255:
            raise self._entries[name].error("holds NaN")
        if encoding == "mxfp4" and scales.max() > MXFP4_LARGEST_SCALE:
            raise self._entries[name].error(f"holds a scale above 2^{MXFP4_LARGEST_SCALE - 127}")
        return scales if encoding == "mxfp4" else ue8m0_to_float(scales)

    def _read(self, name: str) -> Tensor:
        return self._shards.read(self._entries[name])

    def _encoding(self, name: str) -> Encoding:
        return _ENCODINGS.get(self._find(f"{name}.weight").dtype, "dense")

    def _block(self, encoding: Encoding) -> tuple[int, int]:
        """The declared block, never one inferred from shapes: the last block may be short."""
        return (1, MXFP4_BLOCK) if encoding == "mxfp4" else self._fp8_block

    def _check(self, wanted: Wanted) -> int:
        """Checks the headers of what is wanted, and returns the bytes that it will take."""
        if wanted.kind in ("tensor", "table"):
            self._expect(
                wanted.names[0], _FLOATS if wanted.kind == "tensor" else ("I32", "I64"), wanted.shape
            )
            return 4 * math.prod(wanted.shape)
        (rows, columns), encoding = wanted.shape, self._encoding(wanted.names[0])
        dtypes = tuple(dtype for dtype, kind in _ENCODINGS.items() if kind == encoding) or _FLOATS
        block = self._block(encoding)
        scale_shape = (ceil_div(rows, block[0]), ceil_div(columns, block[1]))
        for name in wanted.names:
            weight = self._expect(
                f"{name}.weight", dtypes, (rows, columns // 2 if encoding == "mxfp4" else columns)
            )
            if encoding == "dense":
                continue
            if encoding == "mxfp4" and columns % MXFP4_BLOCK:
                raise weight.error(f"is MXFP4, but its {columns} inputs are not a multiple of {MXFP4_BLOCK}")
            if f"{name}.scale" not in self._entries:
                raise weight.error(f"is quantised, but its scales, {name}.scale, are missing")
            self._expect(
                f"{name}.scale", _EXPONENTS if encoding == "mxfp4" else _EXPONENTS + _FLOATS, scale_shape
            )
        if encoding == "dense" or wanted.kind == "dense":
            return len(wanted.names) * rows * columns * self.dtype.itemsize
        return len(wanted.names) * (
            math.prod(weight.shape) + math.prod(scale_shape) * (4 if encoding == "fp8" else 1)
        )

    def _expect(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> Entry:
        entry = self._find(name)
        if entry.dtype not in dtypes:
            raise entry.error(f"has type {entry.dtype}, not {' or '.join(dtypes)}")
        if entry.shape != shape:
            raise entry.error(f"has shape {[*entry.shape]}, but the config gives {[*shape]}")
        self._unchecked.discard(name)
        return entry

    def _find(self, name: str) -> Entry:
        if name not in self._entries:
            raise CheckpointError(f"{self._shards.listing}: tensor {name} is missing")
        return self._entries[name]
