"""Finds a model's folder, on disk or on the hub."""

import os
from pathlib import Path

from hisparse.errors import CheckpointError, first_line
from hisparse.layout.source import find_config, is_hub_name, is_preset

_HUB_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "model.safetensors.index.json",
    "model*.safetensors",
]


def find_folder(model: str | os.PathLike[str]) -> Path:
    """`model` is a folder, the config.json in one, or a hub name, which is downloaded."""
    name = os.fspath(model)
    if is_preset(name):
        raise CheckpointError(
            f"{name} is a preset of dimensions, with no weights; give a folder or a hub name"
        )
    if not is_hub_name(name):
        return find_config(name).parent
    from huggingface_hub import snapshot_download  # Slow to import, and most runs never need it.

    try:
        return Path(snapshot_download(name, allow_patterns=_HUB_FILES))
    except Exception as error:  # The hub client raises its own errors, its HTTP library's and OSError.
        raise CheckpointError(f"{name}: the download failed: {first_line(error)}") from error
