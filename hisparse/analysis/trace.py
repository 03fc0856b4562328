"""Reads and writes recorded top-k selections. docs/commands.md gives the format."""

import math
import os
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hisparse.errors import ConfigError, TraceError
from hisparse.layout.layout import Layout
from hisparse.units import GIB, format_bytes

TRACE_VERSION = 1
MAX_ARRAY_BYTES = GIB
MAX_ROWS = 1 << 24
SAMPLE = "sample"
WARMUP_STEPS = 64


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
        if (layers := self.topk.shape[1]) > (groups := len(layout.groups)):
            raise ConfigError(
                f"the trace has {layers} layers, but only {groups} layers of {layout.name} select rows"
            )
        if (tokens := int(self.rows[-1]) * layout.ratio) > layout.max_tokens:
            raise ConfigError(
                f"the trace's rows are {tokens:,} tokens; {layout.name} has {layout.max_tokens:,} positions"
            )


def load_trace(name: str | os.PathLike[str]) -> Trace:
    """Reads an .npz file. The name "sample" is the trace that ships with hisparse."""
    path = Path(name)
    if os.fspath(name) == SAMPLE and not path.is_file():
        path = Path(__file__).with_name("sample-trace.npz")
    try:
        with zipfile.ZipFile(path) as archive:
            if "version.npy" in archive.namelist():
                version = _read_array(archive, "version", ()).item()
                if version != TRACE_VERSION:
                    raise ValueError(
                        f"trace version {version} is not supported; this release reads {TRACE_VERSION}"
                    )
            topk = _read_array(archive, "topk", ("steps", "layers", "k"))
            return checked_trace(topk, _read_array(archive, "rows", ("steps",)))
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
            np.savez_compressed(whole, version=TRACE_VERSION, topk=trace.topk, rows=trace.rows)
            whole.replace(path)
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror or error}") from error


def most_steps(layers: int, k: int) -> int:
    return MAX_ARRAY_BYTES // (4 * layers * k)


def _read_array(archive: zipfile.ZipFile, key: str, axes: tuple[str, ...]) -> np.ndarray:
    """Checks an array's header before reading any of its data."""
    if f"{key}.npy" not in archive.namelist():
        raise ValueError(f"it has no array {key!r}")
    with archive.open(f"{key}.npy") as file:
        first = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        try:
            shape, _, dtype = read_header(file)
        except Exception as error:  # numpy parses the header as Python, and passes on whatever that raises.
            raise ValueError(f"the header of {key} is damaged") from error
        if dtype.kind not in "iu" or len(shape) != len(axes) or min(shape, default=1) < 1:
            raise ValueError(f"{key} must be non-empty integers [{', '.join(axes)}], not {dtype} {[*shape]}")
        if (size := math.prod(shape) * max(dtype.itemsize, 4)) > MAX_ARRAY_BYTES:
            raise ValueError(
                f"{key} takes {format_bytes(size)}; the limit is {format_bytes(MAX_ARRAY_BYTES)}"
            )
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def checked_trace(topk: np.ndarray, rows: np.ndarray) -> Trace:
    """Raises ValueError unless the arrays make a trace."""
    if len(rows) != len(topk):
        raise ValueError(f"topk has {len(topk)} steps, but rows has {len(rows)}")
    if int(rows.min()) < 0 or not 0 < int(rows.max()) <= MAX_ROWS:
        raise ValueError(f"rows must lie between 0 and {MAX_ROWS:,}, and not all be 0")
    rows = rows.astype(np.int64)
    if len(shrinks := np.flatnonzero(np.diff(rows) < 0)):
        raise ValueError(f"rows decreases at step {shrinks[0] + 1}")
    outside = (topk < -1) | (topk >= rows[:, None, None])
    if outside.any():
        step, layer, column = np.unravel_index(outside.argmax(), topk.shape)
        raise ValueError(
            f"step {step}, layer {layer} selects row {topk[step, layer, column]} of {rows[step]} rows"
        )
    ordered = np.sort(topk, axis=2)
    repeats = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)
    if repeats.any():
        step, layer, column = np.unravel_index(repeats.argmax(), repeats.shape)
        raise ValueError(f"step {step}, layer {layer} selects row {ordered[step, layer, column]} twice")
    return Trace(np.ascontiguousarray(topk, dtype=np.int32), rows)
