"""Runs a side of a benchmark in a process of its own, with the whole card."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from hisparse.errors import ConfigError, HisparseError
from hisparse.memory.headroom import available_host_bytes
from hisparse.progress import Track
from hisparse.units import GIB

_Result = TypeVar("_Result")
_HOST_SHARE = 0.75  # Of the available memory, for the host pool.
_OWN_FLAGS = (
    "--kv-transfer-config",
    "--worker-cls",
    "--model",
    "--speculative-config",
    "--data-parallel-size",
)


def refuse_own_flags(flags: Sequence[str], *others: str) -> None:
    for flag in flags:
        if flag.replace("_", "-").partition("=")[0].partition(".")[0] in _OWN_FLAGS + others:
            raise ConfigError(f"the benchmark cannot pass {flag.partition('=')[0]} on to vLLM")


def vllm_version() -> str:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise ConfigError("this benchmark needs vLLM: run it in vLLM's environment") from None


def default_host_bytes() -> int:
    return int(available_host_bytes() * _HOST_SHARE)


def environment() -> dict[str, str]:
    return {
        key: value
        for key, value in sorted(os.environ.items())
        if key.startswith("VLLM_") and "KEY" not in key
    }


def common_flags(model: str | None) -> list[str]:
    return ["--skip-tokenizer-init", "--kv-cache-dtype=fp8"] + ["--load-format=dummy"] * (not model)


def connector_flags(host_bytes: int, name: str = "HisparseOffloadConnector", /, **keys: bool) -> list[str]:
    config = {
        "kv_connector": name,
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"host_pool_gib": host_bytes / GIB, **keys},
    }
    return ["--kv-transfer-config", json.dumps(config)]


def run(
    label: str, program: list[str], flags: list[str], kind: type[_Result], log: Path, track: Track
) -> _Result:
    """`program` is a module and its first argument. It then gets a file for its result, and vLLM's flags."""
    with tempfile.TemporaryDirectory() as folder, log.open("a") as output:
        result, start = Path(folder) / "result", log.stat().st_size
        for _ in track(range(1), f"Running {label}"):
            given = command(program, result, flags)
            status = subprocess.run(given, stdout=output, stderr=output, env=quiet_environment()).returncode
        found = outcome(label, status, result, kind, log.read_bytes()[start:])
    if isinstance(found, HisparseError):
        raise found
    return found


def command(program: list[str], result: Path, flags: list[str]) -> list[str]:
    return [sys.executable, "-m", *program, str(result), *flags]


def quiet_environment() -> dict[str, str]:
    return os.environ | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


def outcome(
    label: str, status: int, result: Path, kind: type[_Result], said: bytes
) -> _Result | HisparseError:
    if result.exists():
        return msgspec.json.decode(result.read_bytes(), type=kind)
    errors = re.findall(
        r"(?im)^.*error[:,] .*$|^(?:\[rank\d+\]: )?Exception: .*$", said.decode(errors="replace")
    )
    cause = errors[-1] if errors else f"exit status {status}"
    return HisparseError(f"{label} failed: {cause.strip()} (--log keeps all of vLLM's output)")
