"""Finds a model's config, by preset name, file, folder or hub name, and reads it as JSON."""

import json
import os
import re
from pathlib import Path
from typing import Any

from hisparse.errors import ConfigError, first_line

MAX_CONFIG_BYTES = 1 << 20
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


def read_text(path: Path, max_bytes: int) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    if len(data) > max_bytes:
        raise ConfigError(f"{path}: larger than the limit of {max_bytes:,} bytes")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}, line {line}: not valid {error.encoding} text; save it as UTF-8"
        ) from error


def read_json_object(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    text = read_text(path, max_bytes)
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
