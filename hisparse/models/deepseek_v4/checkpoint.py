"""Reads a V4 checkpoint. All names, types, shapes and scales are checked before any payload is read."""

import math
from collections.abc import Iterable
from pathlib import Path

import torch
from msgspec import Struct
from torch import Tensor

from hisparse.checkpoint.shards import Entry, Shards
from hisparse.errors import CheckpointError
from hisparse.kernels.body.matrices import MXFP4_BLOCK, MXFP4_LARGEST_SCALE, NVFP4_BLOCK, Encoding, Matrices
from hisparse.kernels.rows.codec import ue8m0_to_float
from hisparse.layout.builder import build_layout
from hisparse.layout.config import ModelConfig
from hisparse.models.deepseek_v4.config import BodyConfig
from hisparse.models.deepseek_v4.manifest import Wanted, manifest
from hisparse.models.deepseek_v4.names import by_published_name, is_for_images, is_needed
from hisparse.models.deepseek_v4.quantisation import (
    FLOATS,
    WEIGHT_TYPES,
    declared_fp8_block,
    encoding_of,
    refuse_foreign_names,
)
from hisparse.models.deepseek_v4.weights import Weights
from hisparse.units import ceil_div

_EXPONENTS = ("F8_E8M0", "U8")
# The name of a matrix's scales, and the types that they may have.
_SCALES: dict[Encoding, tuple[str, tuple[str, ...]]] = {
    "fp8": ("scale", _EXPONENTS + FLOATS),
    "mxfp4": ("scale", _EXPONENTS),
    "nvfp4": ("weight_scale", ("F8_E4M3",)),
}


class _Vision(Struct, frozen=True):
    vision_n_layers: int = 0


class Checkpoint(Weights):
    def __init__(self, config: ModelConfig, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        body, self._fp8_block = BodyConfig.of(config), declared_fp8_block(config)
        hash_layers = set(filter(body.routes_by_hash, range(body.num_hidden_layers)))

        def is_for_text(key: str) -> bool:
            return is_needed(key) and not is_for_images(key, hash_layers)

        self._shards = Shards(folder, is_for_text if config.parse(_Vision).vision_n_layers > 0 else is_needed)
        self._entries = by_published_name(self._shards.entries.values(), body.n_routed_experts)
        refuse_foreign_names(self._entries)
        wanted, layers = manifest(config), build_layout(config).layers
        self._unchecked = set(self._entries) - ({"head.weight"} if body.tie_word_embeddings else set())
        # Sharing can be turned on after training, which leaves some indexers unused.
        idle = tuple(f"layers.{x.index}.attn.indexer." for x in layers if x.offloadable and not x.selects)
        self._unchecked -= {name for name in self._unchecked if name.startswith(idle)}
        self.device_bytes = sum(map(self._check, wanted))
        if self._unchecked:
            raise self._entries[min(self._unchecked)].error(
                "has no place in the model that the config describes"
            )
        experts = (item for item in wanted if ".experts." in item.names[0])
        self.expert_encodings = {self._encoding(item.names[0], item.shape) for item in experts}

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
        encoding = self._encoding(names[0], (rows, columns))
        stored = (self._read(f"{name}.weight") for name in names)
        if encoding == "dense":
            return Matrices(self._stack(stored, self.dtype, len(names), rows, columns))
        scales = torch.stack([self._scales(name, encoding) for name in names]).to(self.device)
        codes = (matrix.view(torch.uint8) for matrix in stored)
        if encoding == "mxfp4":
            return Matrices.mxfp4(codes, scales)
        if encoding == "fp8":
            values = self._stack(codes, torch.uint8, len(names), rows, columns)
            return Matrices(values.view(torch.float8_e4m3fn), scales, self._fp8_block)
        factors = torch.cat([self.tensor(f"{name}.weight_scale_2").flatten() for name in names])
        values = self._stack(codes, torch.uint8, len(names), rows, columns // 2)
        return Matrices.nvfp4(values, scales.view(torch.float8_e4m3fn), factors)

    def _stack(self, matrices: Iterable[Tensor], dtype: torch.dtype, *shape: int) -> Tensor:
        stack = torch.empty(shape, dtype=dtype, device=self.device)
        for target, matrix in zip(stack, matrices, strict=True):
            target.copy_(matrix)
        return stack

    def _scales(self, matrix: str, encoding: Encoding) -> Tensor:
        entry = self._entries[f"{matrix}.{_SCALES[encoding][0]}"]
        scales = self._shards.read(entry)
        if entry.dtype in FLOATS:
            return scales.float()
        scales = scales.view(torch.uint8)
        if (scales | 128 if encoding == "nvfp4" else scales).max() == 255:
            raise entry.error("holds NaN")
        if encoding == "mxfp4" and scales.max() > MXFP4_LARGEST_SCALE:
            raise entry.error(f"holds a scale above 2^{MXFP4_LARGEST_SCALE - 127}")
        return ue8m0_to_float(scales) if encoding == "fp8" else scales

    def _read(self, name: str) -> Tensor:
        return self._shards.read(self._entries[name])

    def _encoding(self, name: str, shape: tuple[int, ...]) -> Encoding:
        self._find(f"{name}.weight")
        return encoding_of(self._entries, name, shape)

    def _check(self, wanted: Wanted) -> int:
        """Checks the headers of what is wanted, and returns the bytes that it will take."""
        if wanted.kind in ("tensor", "table"):
            self._expect(wanted.names[0], FLOATS if wanted.kind == "tensor" else ("I32", "I64"), wanted.shape)
            # A mixer's projection becomes three bfloat16 terms.
            return (6 if wanted.names[0].endswith("_fn") else 4) * math.prod(wanted.shape)
        encoding = self._encoding(wanted.names[0], wanted.shape)
        stored = sum(self._check_matrix(name, encoding, *wanted.shape) for name in wanted.names)
        if encoding == "dense" or wanted.kind == "dense":
            return len(wanted.names) * math.prod(wanted.shape) * self.dtype.itemsize
        return stored

    def _check_matrix(self, name: str, encoding: Encoding, rows: int, columns: int) -> int:
        """Returns the bytes that it takes if it stays quantised."""
        packed = encoding in ("mxfp4", "nvfp4")
        shape = (rows, columns // 2 if packed else columns)
        weight = self._expect(f"{name}.weight", WEIGHT_TYPES[encoding], shape)
        if encoding == "dense":
            return 0
        # The declared block, never one inferred from shapes: the last block may be short.
        block = {"mxfp4": (1, MXFP4_BLOCK), "nvfp4": (1, NVFP4_BLOCK), "fp8": self._fp8_block}[encoding]
        if packed and columns % block[1]:
            raise weight.error(
                f"is {encoding.upper()}, but its {columns} inputs are not a multiple of {block[1]}"
            )
        suffix, dtypes = _SCALES[encoding]
        if f"{name}.{suffix}" not in self._entries:
            raise weight.error(f"is quantised, but its scales, {name}.{suffix}, are missing")
        scales = self._expect(
            f"{name}.{suffix}", dtypes, (ceil_div(rows, block[0]), ceil_div(columns, block[1]))
        )
        if encoding == "nvfp4":
            self._expect(factor := f"{name}.weight_scale_2", FLOATS, (1,) if self._find(factor).shape else ())
        self._unchecked.discard(f"{name}.input_scale")  # Activations are not quantised.
        return math.prod(shape) + math.prod(scales.shape) * (1 if packed else 4) + 4 * (encoding == "nvfp4")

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
