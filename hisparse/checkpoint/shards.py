"""The tensors of a folder of safetensors files. Opening it reads the headers only."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from hisparse.errors import CheckpointError
from hisparse.layout.source import check_json_size, read_json_object
from hisparse.units import MIB

INDEX = "model.safetensors.index.json"
MAX_INDEX_BYTES = 64 * MIB  # And of a shard's header.
MAX_TENSORS = 1 << 20
_OTHER_FILES = ("gguf", "bin", "pt", "pth", "onnx", "npz")


class Entry(NamedTuple):
    """A stored tensor, or the `part` of one that holds several."""

    file: Path
    key: str
    dtype: str  # As safetensors spells it: BF16, F8_E4M3, ...
    shape: tuple[int, ...]
    part: tuple[int | slice, ...] = ()

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: tensor {self.key} {message}")


class Shards:
    def __init__(self, folder: Path, is_needed: Callable[[str], bool]) -> None:
        self.entries: dict[str, Entry] = {}
        self._files: dict[Path, Any] = {}
        index = _read_index(folder) if os.path.lexists(folder / INDEX) else {}
        index = {key: path for key, path in index.items() if is_needed(key)}
        self.listing = folder / INDEX if index else folder
        for path in sorted(set(index.values())) or _find_shards(folder):
            if not os.path.isfile(path):
                holds = next((f", which holds {key}," for key, file in index.items() if file == path), "")
                raise CheckpointError(f"the shard {path}{holds} is missing")
            self._open(path, is_needed)
            if len(self.entries) > MAX_TENSORS:
                raise CheckpointError(f"{folder}: more than the limit of {MAX_TENSORS:,} tensors")
        for key, path in index.items():
            if key not in self.entries:
                raise CheckpointError(f"{path}: tensor {key} is missing, though {INDEX} lists it there")

    def read(self, entry: Entry) -> Tensor:
        file = self._files[entry.file]
        return file.get_slice(entry.key)[entry.part] if entry.part else file.get_tensor(entry.key)

    def _open(self, path: Path, is_needed: Callable[[str], bool]) -> None:
        try:
            text = _read_header(path)
            file = self._files[path] = safe_open(path, "pt")
        except OSError as error:
            raise CheckpointError(f"{path}: {error.strerror or error}") from error
        except (MemoryError, RuntimeError) as error:
            raise CheckpointError(f"{path}: it cannot be mapped into memory: {error}") from error
        except SafetensorError as error:
            cause = _truncation(text, path.stat().st_size) or f"not a valid safetensors file: {error}"
            raise CheckpointError(f"{path}: {cause}") from error
        for key in filter(is_needed, file.keys()):
            header = file.get_slice(key)
            entry = Entry(path, key, header.get_dtype(), tuple(header.get_shape()))
            if self.entries.setdefault(key, entry) is not entry:
                raise entry.error(f"is also in {self.entries[key].file.name}")


def _read_index(folder: Path) -> dict[str, Path]:
    files = read_json_object(folder / INDEX, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise CheckpointError(f"{folder / INDEX}: it has no weight_map")
    for key, name in files.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\\0]{1,200}", name):
            raise CheckpointError(
                f"{folder / INDEX}: tensor {key} is in {name!r}, which is not a file of the folder"
            )
    paths = {name: folder / name for name in set(files.values())}
    return {key: paths[name] for key, name in files.items()}


def _find_shards(folder: Path) -> Iterable[Path]:
    """Without an index, the files' own numbering shows whether one is missing."""
    paths = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    if not paths:
        other = next((kind for kind in _OTHER_FILES if any(folder.glob(f"*.{kind}"))), None)
        unsupported = f", and weights in .{other} files are not supported" if other else ""
        raise CheckpointError(f"{folder}: the folder has no .safetensors file{unsupported}")
    if (split := re.fullmatch(r"model\d+-mp(\d+)\.safetensors", paths[0].name)) and split[1] != "1":
        raise CheckpointError(
            f"{folder}: weights split for {split[1]} tensor-parallel ranks are not supported"
        )
    if numbered := re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5,6})\.safetensors)", paths[0].name):
        first = min(int(numbered[2]), 1)
        return (folder / f"{numbered[1]}{n:05}{numbered[3]}" for n in range(first, first + int(numbered[4])))
    return paths


def _read_header(path: Path) -> bytes:
    """Refuses a header that the library would take gigabytes to parse, or would not explain."""
    with path.open("rb") as file:
        start, size = file.read(8), path.stat().st_size
        if start == b"version ":
            raise CheckpointError(f"{path}: it is a Git LFS pointer, not the weights")
        if (length := int.from_bytes(start, "little")) > MAX_INDEX_BYTES:
            limit = f"{length:,} bytes; the limit is {MAX_INDEX_BYTES:,}"
            raise CheckpointError(f"{path}: not a valid safetensors file: it claims a header of {limit}")
        if size < 8 + length:
            raise CheckpointError(f"{path}: truncated inside its header")
        header = file.read(length)
    check_json_size(header.decode("latin-1"), path)
    return header


def _truncation(header: bytes, size: int) -> str | None:
    """The library says only that a header does not match its file. This finds the usual reason."""
    try:
        ends = sorted(
            (8 + len(header) + value["data_offsets"][1], key)
            for key, value in json.loads(header).items()
            if key != "__metadata__"
        )
        return next(
            (f"truncated at {size:,} bytes; tensor {key} ends at {end:,}" for end, key in ends if end > size),
            None,
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
