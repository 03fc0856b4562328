"""Reads and writes recorded top-k selections. docs/commands.md gives the format."""

import io
import math
import os
import stat
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hisparse.errors import ConfigError, TraceError
from hisparse.layout.layout import Layout
from hisparse.memory.headroom import available_host_bytes
from hisparse.units import GIB, MIB, format_bytes

TRACE_VERSION = 1
MAX_ARRAY_BYTES = GIB
MAX_ROWS = MAX_STEPS = 1 << 24
MAX_STEP_SELECTIONS = 1 << 23  # The most layers times the largest top-k.
SAMPLE = "sample"  # A small cut of "code".
SHIPPED = ("code", "legal", "manual")  # The traces behind the published figures.
WARMUP_STEPS = 64
_HEADER_BYTES = 1 << 14  # More than numpy accepts.
_CHECKED_AT_ONCE = 1 << 20


class Trace(NamedTuple):
    topk: np.ndarray  # int32 [steps, layers, k], best first, -1 for none
    rows: np.ndarray  # int64 [steps]: the rows that exist at each step
    ranked: bool = True  # False if the columns are in no order, so that the first few are not the best.

    def warmup(self, steps: int | None = None) -> int:
        """The steps left out of a miss rate. By default 64, or none if the trace is no longer than that."""
        length = len(self.rows)
        if steps is not None and not 0 <= steps < length:
            raise ConfigError(f"{steps} warm-up steps leave nothing of a trace of {length} steps")
        return WARMUP_STEPS * (length > WARMUP_STEPS) if steps is None else steps

    def check_fits(self, layout: Layout) -> None:
        if (layers := self.topk.shape[1]) > (groups := len(layout.selections)):
            raise ConfigError(
                f"the trace has {layers} layers, but only {groups} layers of {layout.name} select rows"
            )
        if (tokens := int(self.rows[-1]) * layout.ratio) > layout.max_tokens:
            raise ConfigError(
                f"the trace's rows are {tokens:,} tokens; {layout.name} has {layout.max_tokens:,} positions"
            )


class _Archive(io.FileIO):
    """Zipfile reads a directory whole, however long it claims to be. Arrays are read in small pieces."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > 4 * MIB:
            raise ValueError(f"the archive's directory takes {format_bytes(size)}; the limit is 4 MiB")
        return super().read(size)


def load_trace(name: str | os.PathLike[str]) -> Trace:
    """Reads an .npz file. `SAMPLE` and `SHIPPED` name built-in traces, unless a file has that name."""
    path = Path(name)
    if os.fspath(name) in (SAMPLE, *SHIPPED) and not path.is_file():
        path = Path(__file__).with_name(f"{path}-trace.npz")
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("a trace must be a file, not a directory, a pipe or a device")
        with _Archive(path) as file, zipfile.ZipFile(file) as archive:
            if (version := _read_scalar(archive, "version", TRACE_VERSION)) != TRACE_VERSION:
                raise ValueError(
                    f"trace version {version} is not supported; this release reads {TRACE_VERSION}"
                )
            shape = _checked_shape(archive, "topk", ("steps", "layers", "k"))
            _check_shapes(shape, *_checked_shape(archive, "rows", ("steps",)))
            trace = checked_trace(_read_array(archive, "topk"), _read_array(archive, "rows"))
            return trace._replace(ranked=bool(_read_scalar(archive, "ranked", 1)))
    except OSError as error:
        raise TraceError(f"{name}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise TraceError(f"{name}: not a readable .npz file: {error}") from error
    except ValueError as error:
        raise TraceError(f"{name}: {error}") from error


def check_destination(path: Path) -> None:
    """Call before recording, so that no run is wasted."""
    if path.suffix.lower() != ".npz" or os.path.isdir(path) or not os.path.isdir(path.parent):
        raise TraceError(f"{path}: a trace needs an .npz file in a folder that exists")
    if not os.access(path.parent, os.W_OK):
        raise TraceError(f"{path}: the folder cannot be written to")


def save_trace(trace: Trace, path: Path) -> None:
    """A file that is already there is replaced only by a whole trace."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            whole = Path(folder, "trace.npz")
            np.savez_compressed(
                whole, version=TRACE_VERSION, topk=trace.topk, rows=trace.rows, ranked=int(trace.ranked)
            )
            whole.replace(path)
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror or error}") from error


def most_steps(layers: int, k: int) -> int:
    return min(MAX_ARRAY_BYTES // (4 * layers * k), MAX_STEPS)


def _checked_shape(archive: zipfile.ZipFile, key: str, axes: tuple[str, ...]) -> tuple[int, ...]:
    """Checks an array's header, and reads none of its data."""
    if f"{key}.npy" not in archive.namelist():
        raise ValueError(f"it has no array {key!r}")
    member = archive.getinfo(f"{key}.npy")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Others expand without bound.
        raise ValueError(f"{key} must be uncompressed or deflated, as numpy saves it")
    with archive.open(member) as file:
        head = io.BytesIO(file.read(_HEADER_BYTES))
    first = np.lib.format.read_magic(head) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    try:
        shape, _, dtype = read_header(head)
    except Exception as error:  # numpy parses the header as Python, and passes on whatever that raises.
        raise ValueError(f"the header of {key} is damaged") from error
    if dtype.kind not in "iu" or len(shape) != len(axes) or min(shape, default=1) < 1:
        raise ValueError(f"{key} must be non-empty integers [{', '.join(axes)}], not {dtype} {[*shape]}")
    if (size := math.prod(shape) * max(dtype.itemsize, 4)) > MAX_ARRAY_BYTES:
        raise ValueError(f"{key} takes {size:,} bytes; the limit is {format_bytes(MAX_ARRAY_BYTES)}")
    if (held := member.file_size - head.tell()) < math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{key} has shape {[*shape]}, but holds only {held:,} bytes")
    if size > (available := available_host_bytes()):
        raise ValueError(f"{key} takes {format_bytes(size)}, but {format_bytes(available)} is available")
    return shape


def _read_scalar(archive: zipfile.ZipFile, key: str, default: int) -> int:
    if f"{key}.npy" not in archive.namelist():
        return default
    _checked_shape(archive, key, ())
    return _read_array(archive, key).item()


def _read_array(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _check_shapes(topk_shape: tuple[int, ...], rows: int) -> None:
    steps, layers, k = topk_shape
    if rows != steps:
        raise ValueError(f"topk has {steps} steps, but rows has {rows}")
    if steps > MAX_STEPS:
        raise ValueError(f"it has {steps:,} steps; the limit is {MAX_STEPS:,}")
    if layers * k > MAX_STEP_SELECTIONS:
        raise ValueError(f"a step selects {layers * k:,} rows; the limit is {MAX_STEP_SELECTIONS:,}")


def checked_trace(topk: np.ndarray, rows: np.ndarray) -> Trace:
    """Raises ValueError unless the arrays make a trace."""
    _check_shapes(topk.shape, len(rows))
    if int(rows.min()) < 0 or not 0 < int(rows.max()) <= MAX_ROWS:
        raise ValueError(f"rows must lie between 0 and {MAX_ROWS:,}, and not all be 0")
    rows = rows.astype(np.int64)
    if (shrinks := rows[1:] < rows[:-1]).any():
        raise ValueError(f"rows decreases at step {shrinks.argmax() + 1}")
    steps = max(_CHECKED_AT_ONCE // topk[0].size, 1)
    for first in range(0, len(rows), steps):
        _check_selections(topk[first : first + steps], rows[first : first + steps], first)
    return Trace(np.ascontiguousarray(topk, dtype=np.int32), rows)


def _check_selections(topk: np.ndarray, rows: np.ndarray, first_step: int) -> None:
    ordered = np.sort(topk, axis=2)
    outside = (ordered < -1) | (ordered >= rows[:, None, None])
    repeats = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)
    for wrong in (outside, repeats):
        if wrong.any():
            step, layer, column = np.unravel_index(wrong.argmax(), wrong.shape)
            how = f"of {rows[step]} rows" if wrong is outside else "twice"
            raise ValueError(
                f"step {first_step + step}, layer {layer} selects row {ordered[step, layer, column]} {how}"
            )
