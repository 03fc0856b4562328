"""What a further request adds to a decode step at 128K, in stock CUDA vLLM and in our own engine.

It runs the last layers of one V4-Flash rank with random weights, few enough for stock to hold the larger
batch. The experts are FP8 in vLLM and MXFP4 in ours, whose rows are all spilled. Stock's steps are timed on
the GPU alone, since with all layers its work on the CPU would be hidden.
"""

import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from torch.profiler import ProfilerActivity, profile

from hisparse.bench.decode.bench import DecodeBench
from hisparse.bench.decode.rig import SPARE_TOKENS, Rig
from hisparse.bench.vllm import sides
from hisparse.bench.vllm.model import last_layers, rank_config
from hisparse.offload.settings import CacheSettings
from hisparse.progress import silent
from hisparse.results.decode import DecodeSettings
from hisparse.results.timing import Timing
from hisparse.results.vllm import VllmSettings

CONTEXT, SMALL, LARGE = 131072, 128, 256
PROFILED_STEPS, LISTED_KERNELS = 8, 16


def in_stock(model: str, flags: list[str], log: Path) -> dict[int, Timing]:
    settings = VllmSettings(contexts=(CONTEXT,), batches=(SMALL, LARGE))
    program = ["hisparse_vllm_bench.queued", msgspec.json.encode(settings).decode()]
    given = ["--model", model, *sides.common_flags(None), f"--max-num-seqs={LARGE}", *flags]
    return sides.run("stock vLLM", program, given, dict[int, Timing], log, silent)


def by_kernel(bench: DecodeBench, rig: Rig, batch: int) -> Counter[str]:
    """Microseconds of a step. Kernels overlap, and one that is launched early counts its wait."""
    steps = [*bench.selections(rig, batch, "traces")]
    *earlier, compiled, captured = steps[:-PROFILED_STEPS]
    rig.begin(batch, earlier)
    rig.step(compiled), rig.step(captured)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for rows in steps[-PROFILED_STEPS:]:
            rig.step(rows)
    return Counter({one.key: one.device_time_total / PROFILED_STEPS for one in profiler.key_averages()})


def in_ours(model: str) -> tuple[dict[int, Timing], dict[str, float]]:
    """The steps, and the kernels in which a further request adds most."""
    bench = DecodeBench(DecodeSettings(model=model, contexts=(CONTEXT,), traces=VllmSettings().traces))
    cache = CacheSettings(max_requests=LARGE, max_tokens=CONTEXT + SPARE_TOKENS, offload="always")
    with bench.rig(cache) as rig:
        steps = {batch: bench.measure(rig, batch).step for batch in (SMALL, LARGE)}
        added = by_kernel(bench, rig, LARGE) - by_kernel(bench, rig, SMALL)
    return steps, {name: own / (LARGE - SMALL) for name, own in added.most_common(LISTED_KERNELS)}


def main(
    flags: Annotated[list[str] | None, typer.Argument(help="After --: flags of vllm serve.")] = None,
    layers: Annotated[int, typer.Option(min=2)] = 14,
    log: Annotated[Path | None, typer.Option(help="Keep vLLM's output in this file.")] = None,
) -> None:
    sides.refuse_own_flags(flags or [], "--max-num-seqs")
    sides.vllm_version()
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(last_layers(rank_config(), layers)))
        steps = {"stock": in_stock(model, flags or [], log or Path(model, "log"))}
        typer.echo(f"stock vLLM: {steps['stock']}", err=True)
        steps["ours"], kernels = in_ours(model)
    added = {name: (own[LARGE].median - own[SMALL].median) / (LARGE - SMALL) for name, own in steps.items()}
    figures = {"step_microseconds": steps, "added_microseconds": added, "ours_by_kernel": kernels}
    print(msgspec.json.encode(figures | {"ratio": added["ours"] / added["stock"]}).decode())


if __name__ == "__main__":
    typer.run(main)
