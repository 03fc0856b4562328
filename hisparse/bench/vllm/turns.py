"""Replays a workload on stock vLLM, on stock with its own offload, and with the connector."""

import json
import tempfile
from pathlib import Path

import msgspec
from msgspec import structs

from hisparse.bench.vllm import rounds, sides
from hisparse.bench.vllm.model import MODELS, last_layers, rank_config
from hisparse.bench.vllm.traffic import generate
from hisparse.errors import ConfigError, HisparseError
from hisparse.progress import Track
from hisparse.results.turns import TurnResult, TurnSettings, TurnSide
from hisparse.results.vllm import MOST_STEPS, RATIO
from hisparse.traces.selections import check_trace
from hisparse.traces.trace import load_trace
from hisparse.traces.workload import BLOCK_TOKENS, load_workload
from hisparse.units import GIB, round_up

LAYERS = 4  # The fewer, the more the CPU sets the pace.
_TOGETHER_UP_TO = 0.25  # The scale at which all sides fit an H100 at once.
_THEIRS = "vLLM with its own offload"  # It fails without a GPU, or room in /dev/shm.
POOL_GIB = 24.56  # What the default model's weights leave of an H100.


def run(settings: TurnSettings, track: Track, log: Path | None = None) -> TurnResult:
    """vLLM's output goes to `log`."""
    sides.refuse_own_flags(settings.flags, "--kv-offloading-size", "--kv-cache-memory-bytes")
    arrivals = load_workload(Path(settings.workload)) if settings.workload else generate(settings.seed or 0)
    for name in settings.traces:
        check_trace(name, trace := load_trace(name), 1, trace.rows[-1], MOST_STEPS)
    settings, config, scale = _scaled(settings)
    version, host_bytes = sides.vllm_version(), int((settings.host_bytes or 0) * scale)
    longest = max(one.input_length + one.output_length for one in arrivals)
    flags = [*sides.common_flags(settings.model), f"--max-model-len={round_up(longest + 1, BLOCK_TOKENS)}"]
    if settings.pool_bytes:
        flags.append(f"--kv-cache-memory-bytes={int(settings.pool_bytes * scale)}")
    if together := scale <= _TOGETHER_UP_TO:  # vLLM would refuse to start on a card that is in use.
        flags.append("--gpu-memory-utilization=0.05")
    flags += settings.flags
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        (job := folder / "job").write_bytes(msgspec.json.encode((settings, arrivals, scale)))
        (output := log or folder / "log").write_text("")
        own = {
            "stock vLLM": [],
            _THEIRS: [f"--kv-offloading-size={host_bytes / GIB}"],
            "vLLM with hisparse": sides.connector_flags(host_bytes, remember=True),
        }
        if not settings.stock_offload:
            del own[_THEIRS]
        groups = [[*own]] if together else [[label] for label in own]
        found: dict[str, TurnSide | HisparseError] = {}
        for number in track(range(len(groups)), "Replaying"):
            given = {
                label: ["--model", settings.model or name, *flags, *own[label]] for label in groups[number]
            }
            found |= rounds.run(["hisparse_vllm_bench.turns", str(job)], given, TurnSide, output, _THEIRS)
    theirs = found.pop(_THEIRS, None)
    stock, ours = found.values()
    assert isinstance(stock, TurnSide) and isinstance(ours, TurnSide)
    return TurnResult(
        vllm_version=version,
        settings=settings,
        scale=scale,
        turns=len(arrivals),
        flags=flags,
        environment=sides.environment(),
        stock=stock,
        stock_offload=theirs if isinstance(theirs, TurnSide) else None,
        stock_offload_failure=str(theirs) if isinstance(theirs, HisparseError) else None,
        offloaded=ours,
    )


def _scaled(settings: TurnSettings) -> tuple[TurnSettings, dict[str, object], float]:
    """The settings with their defaults, the model's config, and its share of the whole one's cache."""
    settings = structs.replace(settings, host_bytes=settings.host_bytes or sides.default_host_bytes())
    if settings.model in MODELS:
        raise ConfigError("a replay takes a folder or hub name of V4 as --model, or none for V4-Flash")
    if settings.model:
        if settings.layers:
            raise ConfigError("--layers cuts only the default model: drop it, or --model")
        return settings, {}, 1.0
    whole, layers = rank_config(), settings.layers or LAYERS
    kept = last_layers(whole, layers)
    return (
        structs.replace(settings, layers=layers, pool_bytes=settings.pool_bytes or int(POOL_GIB * GIB)),
        kept,
        kept["compress_ratios"].count(RATIO) / whole["compress_ratios"].count(RATIO),
    )
