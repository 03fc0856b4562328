"""Reads recorded top-k selections. docs/commands.md gives the format."""

import math
import os
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hisparse.errors import TraceError
from hisparse.units import GIB, format_bytes

TRACE_VERSION = 1
MAX_ARRAY_BYTES = GIB
MAX_ROWS = 1 << 24
SAMPLE = "sample"


class Trace(NamedTuple):
    topk: np.ndarray  # int32 [steps, layers, k], best first, -1 for none
    rows: np.ndarray  # int64 [steps]: the rows that exist at each step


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
            return _checked(topk, _read_array(archive, "rows", ("steps",)))
    except OSError as error:
        raise TraceError(f"{name}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise TraceError(f"{name}: not a readable .npz file: {error}") from error
    except ValueError as error:
        raise TraceError(f"{name}: {error}") from error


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


def _checked(topk: np.ndarray, rows: np.ndarray) -> Trace:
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
