"""Finds a model's config, by preset name, file, folder or hub name, and reads it as JSON."""

import json
import os
import re
import select
import stat
from pathlib import Path
from typing import Any, BinaryIO

from hisparse.errors import ConfigError, first_line
from hisparse.units import MIB

MAX_CONFIG_BYTES = MIB
MAX_JSON_VALUES = 1 << 21
WRITER_SECONDS = 5
_PRESETS = Path(__file__).parent / "presets"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def preset_names() -> list[str]:
    """The names of the models whose dimensions ship with hisparse."""
    return sorted(path.stem for path in _PRESETS.glob("*.json"))


def is_preset(name: str) -> bool:
    """A path that exists wins over a preset or hub name of the same spelling."""
    return name.lower() in preset_names() and not os.path.exists(name)


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not name.endswith(".json") and not os.path.exists(name)


def find_config(model: str | os.PathLike[str]) -> Path:
    name = os.fspath(model)
    if is_preset(name):
        return _PRESETS / f"{name.lower()}.json"
    if is_hub_name(name):
        return _download_config(name)
    path = Path(os.path.expanduser(name))
    if not name or not os.path.exists(path):
        presets = ", ".join(preset_names())
        raise ConfigError(f"{name!r} is not a file, a folder, a hub name or a preset ({presets})")
    if not path.is_dir():
        return path
    if not os.path.isfile(path / "config.json"):
        raise ConfigError(f"{name}: the folder has no config.json")
    return path / "config.json"


def _open(path: Path) -> BinaryIO:
    """Unlike `open`, it waits only so long for a writer of a named pipe. Without one, the pipe is empty."""
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    (ready := select.poll()).register(file, select.POLLIN)
    ready.poll(1000 * WRITER_SECONDS)
    os.set_blocking(file.fileno(), True)
    return file


def read_text(path: Path, max_bytes: int) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    data = bytearray()
    try:
        with _open(path) as file:
            status = os.fstat(file.fileno())
            while max(status.st_size, len(data)) <= max_bytes and (piece := file.read(MIB)):
                data += piece
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    if max(status.st_size, len(data)) > max_bytes:
        raise ConfigError(f"{path}: larger than the limit of {max_bytes:,} bytes")
    if not data and stat.S_ISFIFO(status.st_mode):
        raise ConfigError(f"{path}: the pipe is empty, and nothing is writing to it")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}, line {line}: not valid {error.encoding} text; save it as UTF-8"
        ) from error


def check_json_size(text: str, place: object) -> None:
    """Call it before parsing: a value of two bytes can take a hundred in memory."""
    if sum(map(text.count, ",[{")) > MAX_JSON_VALUES:  # Every value but the first follows one of these.
        raise ConfigError(f"{place}: more than the limit of {MAX_JSON_VALUES:,} JSON values")


def read_json_object(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    check_json_size(text := read_text(path, max_bytes), path)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise ConfigError(f"{path}: expected a JSON object, found {type(values).__name__}")
    return values


def _download_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download  # Slow to import, and most runs never need it.

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # The hub client raises its own errors, its HTTP library's and OSError.
        reason = first_line(error)
        raise ConfigError(f"{name}: no such path, and the hub gave no config.json: {reason}") from error
