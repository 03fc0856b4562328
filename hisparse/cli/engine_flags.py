"""The flags that `generate` and `serve` share. Each field is named after the setting that it sets."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

import typer

from hisparse.cli import options
from hisparse.engine.sequence import Sampling
from hisparse.engine.settings import DType, EngineSettings
from hisparse.models.deepseek_v4.moe_backends import BackendName
from hisparse.offload.settings import Offload, SpillTransport


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: Annotated[int, options.token_option("The most new tokens for a prompt.")] = 16
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0
    top_p: Annotated[float, typer.Option(help="Draw from the likeliest tokens that sum to this.")] = 1
    seed: Annotated[int | None, typer.Option(help="Makes draws repeatable.")] = None
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end-of-text token.")] = (
        False
    )

    def sampling(self) -> Sampling:
        return Sampling(**asdict(self))


@dataclass(frozen=True)
class EngineFlags:
    offload: Annotated[Offload, typer.Option(help="When pages leave the GPU.")] = "auto"
    spill_transport: Annotated[SpillTransport, typer.Option(help="How pages reach the host pool.")] = "local"
    hot_rows: options.HotRows = None
    policy: options.Eviction = "decayed"
    verify_rows: Annotated[
        float,
        typer.Option(
            parser=options.between(0, 1),
            metavar="FRACTION",
            help="Compare this share of the selected rows with their host copies.",
        ),
    ] = 0
    gpu_bytes: options.GpuBytes = None
    host_bytes: options.HostBytes = None
    max_requests: Annotated[int, typer.Option(min=1, help="The most prompts that run at once.")] = 64
    dtype: Annotated[
        DType | None, typer.Option(help="Of weights and activations.", show_default="by device")
    ] = None
    kv_format: options.Format = "fp8"
    key_format: options.Keys = None
    moe_backend: Annotated[BackendName, typer.Option(help="How routed experts run.")] = "auto"
    device: options.Device = None

    def settings(self, **overrides: Any) -> EngineSettings:
        return EngineSettings(**asdict(self) | overrides)
