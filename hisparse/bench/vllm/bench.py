"""Runs the sides one after the other, each in a process of its own with the whole card."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import msgspec
from msgspec import structs

from hisparse.bench.vllm import sides
from hisparse.bench.vllm.model import is_of_v32_family, layers_that_fit, preset_of, rank_config
from hisparse.errors import ConfigError, HisparseError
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
    is_v32 = is_of_v32_family(settings.model)
    for name in settings.traces:
        check_trace(name, load_trace(name), 1, min(settings.contexts) // (1 if is_v32 else RATIO), MOST_STEPS)
    settings = _with_layers(settings, is_v32)
    version = sides.vllm_version()
    settings = structs.replace(settings, host_bytes=settings.host_bytes or sides.default_host_bytes())
    flags, host_bytes = [*_changed_defaults(settings), *settings.flags], settings.host_bytes or 0
    with tempfile.TemporaryDirectory() as name:
        folder, program = Path(name), ["hisparse_vllm_bench", msgspec.json.encode(settings).decode()]
        if preset := preset_of(settings.model):
            cut = {"num_hidden_layers": settings.layers} if settings.layers else {}
            (folder / "config.json").write_text(json.dumps(rank_config(preset) | cut))
        (log := log or folder / "log").write_text("")
        given = ["--model", name if preset else str(settings.model), *flags]
        ours = sides.connector_flags(host_bytes)
        result = VllmResult(
            vllm_version=version,
            settings=settings,
            flags=flags,
            environment=sides.environment(),
            stock=sides.run("stock vLLM", program, given, Side, log, track),
            offloaded=sides.run("vLLM with hisparse", program, given + ours, Side, log, track),
        )
        if not is_v32:
            return result
        try:
            theirs = given + sides.connector_flags(host_bytes, "HiSparseConnector")
            return structs.replace(
                result, builtin=sides.run("vLLM's HiSparse", program, theirs, Side, log, track)
            )
        except HisparseError as error:
            return structs.replace(result, builtin_failure=str(error))


def _with_layers(settings: VllmSettings, is_v32: bool) -> VllmSettings:
    if not ((preset := preset_of(settings.model)) and is_v32):
        if settings.layers:
            raise ConfigError("--layers needs --workload, --seed, or a preset of V3.2 or GLM as --model")
        return settings
    if (settings.layers or 0) > (most := rank_config(preset)["num_hidden_layers"]):
        raise ConfigError(f"--layers is {settings.layers}, but {preset} has {most}")
    layers = settings.layers or layers_that_fit(preset, settings.gpu_bytes or _card_bytes())
    return structs.replace(settings, layers=layers)


def _changed_defaults(settings: VllmSettings) -> list[str]:
    flags = sides.common_flags(None if preset_of(settings.model) else settings.model)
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
        raise ConfigError(
            "--gpu-gib, or fitting --layers, needs an NVIDIA GPU, and nvidia-smi shows none"
        ) from error
