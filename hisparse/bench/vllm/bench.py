"""Runs the two sides one after the other, each in a process of its own with the whole card."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec import structs

from hisparse.bench.vllm.model import rank_config
from hisparse.errors import ConfigError, HisparseError
from hisparse.memory.headroom import available_host_bytes
from hisparse.progress import Track
from hisparse.results.vllm import MOST_STEPS, RATIO, Side, VllmResult, VllmSettings
from hisparse.traces.selections import check_trace
from hisparse.traces.trace import load_trace
from hisparse.units import GIB, MIB, format_bytes

_HOST_SHARE = 0.75  # Of the available memory, for the host pool.
_OWN_FLAGS = (
    "--kv-transfer-config",
    "--worker-cls",
    "--model",
    "--speculative-config",
    "--data-parallel-size",
)


def run(settings: VllmSettings, track: Track, log: Path | None = None) -> VllmResult:
    """vLLM's output goes to `log`."""
    for flag in settings.flags:
        if flag.replace("_", "-").partition("=")[0].partition(".")[0] in _OWN_FLAGS:
            raise ConfigError(f"the benchmark cannot pass {flag.partition('=')[0]} on to vLLM")
    for name in settings.traces:
        check_trace(name, load_trace(name), 1, min(settings.contexts) // RATIO, MOST_STEPS)
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise ConfigError("this benchmark needs vLLM: run it in vLLM's environment") from None
    settings = structs.replace(
        settings, host_bytes=settings.host_bytes or int(available_host_bytes() * _HOST_SHARE)
    )
    flags = [*_changed_defaults(settings), *settings.flags]
    with tempfile.TemporaryDirectory() as name:
        folder, sides = Path(name), []
        (folder / "config.json").write_text(json.dumps(rank_config()))
        (log := log or folder / "log").write_text("")
        for label, own in (("stock vLLM", []), ("vLLM with hisparse", _connector(settings))):
            for _ in track(range(1), f"Running {label}"):
                sides.append(
                    _run_side(label, settings, ["--model", settings.model or name, *flags, *own], folder, log)
                )
    environment = {
        key: value
        for key, value in sorted(os.environ.items())
        if key.startswith("VLLM_") and "KEY" not in key
    }
    return VllmResult(
        vllm_version=version,
        settings=settings,
        flags=flags,
        environment=environment,
        stock=sides[0],
        offloaded=sides[1],
    )


def _changed_defaults(settings: VllmSettings) -> list[str]:
    flags = ["--skip-tokenizer-init", "--kv-cache-dtype=fp8"] + ["--load-format=dummy"] * (not settings.model)
    if settings.gpu_bytes:
        card = _card_bytes()
        if settings.gpu_bytes > card:
            raise ConfigError(
                f"--gpu-gib is {format_bytes(settings.gpu_bytes)}, but the card has {format_bytes(card)}"
            )
        flags.append(f"--gpu-memory-utilization={settings.gpu_bytes / card:.4f}")
    return flags


def _card_bytes() -> int:
    """Asked without CUDA, whose context in this process would take memory from both sides."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = ["nvidia-smi", f"--id={card}", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        return int(subprocess.run(query, capture_output=True, check=True).stdout) * MIB
    except (OSError, subprocess.CalledProcessError) as error:
        raise ConfigError("--gpu-gib needs an NVIDIA GPU, and nvidia-smi shows none") from error


def _connector(settings: VllmSettings) -> list[str]:
    keys = {"host_pool_gib": (settings.host_bytes or 0) / GIB}
    config = {
        "kv_connector": "HisparseOffloadConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": keys,
    }
    return ["--kv-transfer-config", json.dumps(config)]


def _run_side(label: str, settings: VllmSettings, flags: list[str], folder: Path, log: Path) -> Side:
    result = folder / f"{label}.json"
    command = [
        sys.executable,
        "-m",
        "hisparse_vllm_bench",
        msgspec.json.encode(settings).decode(),
        str(result),
        *flags,
    ]
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    with log.open("a") as output:
        status = subprocess.run(command, stdout=output, stderr=output, env=environment).returncode
    if not result.exists():
        errors = re.findall(r"(?im)^.*error[:,] .*$", log.read_text(errors="replace"))
        cause = errors[-1] if errors else f"exit status {status}"
        raise HisparseError(f"{label} failed: {cause.strip()} (--log keeps all of vLLM's output)")
    return msgspec.json.decode(result.read_bytes(), type=Side)
