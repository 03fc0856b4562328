"""Runs the two sides one after the other, each in a process of its own with the whole card."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import msgspec
from msgspec import structs

from hisparse.bench.vllm import sides
from hisparse.bench.vllm.model import rank_config
from hisparse.errors import ConfigError
from hisparse.progress import Track
from hisparse.results.vllm import MOST_STEPS, RATIO, Side, VllmResult, VllmSettings
from hisparse.traces.selections import check_trace
from hisparse.traces.trace import load_trace
from hisparse.units import MIB, format_bytes


def run(settings: VllmSettings, track: Track, log: Path | None = None) -> VllmResult:
    """vLLM's output goes to `log`."""
    sides.refuse_own_flags(settings.flags)
    if settings.tries < 1:
        raise ConfigError(f"so many steps and drafts outrun a trace's {MOST_STEPS} steps: lower --steps")
    for name in settings.traces:
        check_trace(name, load_trace(name), 1, min(settings.contexts) // RATIO, MOST_STEPS)
    version = sides.vllm_version()
    settings = structs.replace(settings, host_bytes=settings.host_bytes or sides.default_host_bytes())
    flags = [*_changed_defaults(settings), *settings.flags]
    with tempfile.TemporaryDirectory() as name:
        folder, program = Path(name), ["hisparse_vllm_bench", msgspec.json.encode(settings).decode()]
        (folder / "config.json").write_text(json.dumps(rank_config()))
        (log := log or folder / "log").write_text("")
        given = ["--model", settings.model or name, *flags]
        connector = sides.connector_flags(settings.host_bytes or 0)
        stock = sides.run("stock vLLM", program, given, Side, log, track)
        offloaded = sides.run("vLLM with hisparse", program, given + connector, Side, log, track)
    return VllmResult(
        vllm_version=version,
        settings=settings,
        flags=flags,
        environment=sides.environment(),
        stock=stock,
        offloaded=offloaded,
    )


def _changed_defaults(settings: VllmSettings) -> list[str]:
    flags = sides.common_flags(settings.model)
    if drafts := settings.speculative_tokens:
        speculation = {
            "method": "mtp",
            "num_speculative_tokens": drafts,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_rates": [settings.acceptance**count for count in range(1, drafts + 1)],
        }
        flags.append(f"--speculative-config={json.dumps(speculation)}")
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
