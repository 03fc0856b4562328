"""How far a resident step is from the fastest that this device allows, by kind of kernel."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hisparse.bench.decode.rank import RankWeights
from hisparse.bench.decode.rig import Rig
from hisparse.bench.timing import timer
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.results.floor import Ceilings, Part
from hisparse.units import GIB, MIB

_KERNELS = {"indexer": "scores", "top-k": "top_k", "attention": "attention"}
_Call = partial[Any]


def measure_ceilings(dtype: torch.dtype, device: torch.device) -> Ceilings:
    size, side = (GIB, 8192) if device.type == "cuda" else (32 * MIB, 512)
    source, matrix = (
        torch.rand(size // 4, device=device),
        torch.randn(side, side, device=device).to(dtype),
    )
    # A kernel, since a graph would hand a plain copy to the slower copy engine.
    copy = _microseconds(partial(torch.neg, source, out=torch.empty_like(source)), device)
    return Ceilings(
        1e6 * size * max(2 / copy, 1 / _microseconds(source.sum, device)),
        2e6 * side**3 / _microseconds(lambda: matrix @ matrix, device),
    )


def against_floor(
    rig: Rig,
    rows: Tensor,
    step_microseconds: float,
    weights: RankWeights,
    config: AttentionConfig,
    ceilings: Ceilings,
) -> list[Part]:
    """The four named parts, each timed alone; then the rest, which is what they leave; then the whole step.

    The step's bytes are its cached rows and weights, with only the experts that got a token. Top-k's own are
    the scores, which an ideal step would never write.
    """
    calls, layout, batch = _record(rig, rows), rig.cache.layout, rows.shape[1]
    lengths = [rig.cache.length(request) for request in range(batch)]
    keys = len(layout.groups) * sum(length // layout.ratio for length in lengths)
    attended = sum(
        layout.window_tokens
        + (layout.top_k if layer.offloadable else length // layer.ratio if layer.ratio else 0)
        for layer in layout.layers
        for length in lengths
    )
    active = statistics.fmean(
        float((call.keywords["dispatch"].starts.diff() > 0).float().mean()) for call in calls["experts"]
    )
    share = rig.model.config.num_experts_per_tok / rig.model.config.n_routed_experts
    work = {
        "indexer": (
            keys * layout.key_format.row_bytes,
            2 * keys * config.index_n_heads * config.index_head_dim,
        ),
        "top-k": (4 * keys, keys),
        "attention": (
            attended * layout.row_format.row_bytes,
            4 * attended * config.num_attention_heads * config.head_dim,
        ),
        "experts": (
            int(weights.bytes["experts"] * active),
            int(2 * batch * weights.elements["experts"] * share),
        ),
        "the rest": (weights.bytes["the rest"], 2 * batch * weights.elements["the rest"]),
    }
    times = {name: _microseconds(partial(_run_all, calls[name]), rows.device) for name in calls}
    times |= {"the rest": step_microseconds - sum(times.values()), "whole step": step_microseconds}
    needed = [work[name] for name in work if name != "top-k"]
    work["whole step"] = (sum(size for size, _ in needed), sum(count for _, count in needed))
    return [
        Part(
            name,
            times[name],
            1e6 * max(size / ceilings.bytes_per_second, count / ceilings.operations_per_second),
            size,
            count,
        )
        for name, (size, count) in work.items()
    ]


def _record(rig: Rig, rows: Tensor) -> dict[str, list[_Call]]:
    """The calls of one step, by part."""
    calls: dict[str, list[_Call]] = defaultdict(list)

    def recorded(part: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(*arguments: Any, **options: Any) -> Tensor:
            calls[part].append(partial(function, *arguments, **options))
            return calls[part][-1]()

        return call

    kernels, layers = rig.cache.kernels, [rig.cache.layer(layer.index) for layer in rig.cache.layout.layers]
    variants = {block.moe: block.moe.variant for block in rig.model.blocks}
    recording: dict[str, Any] = {
        name: recorded(part, getattr(kernels, name)) for part, name in _KERNELS.items()
    }
    for layer in layers:
        layer.kernels = kernels._replace(**recording)
    for moe, variant in variants.items():
        moe.variant = variant._replace(grouped=recorded("experts", variant.grouped))
    rig.step_eagerly(rows)
    for layer in layers:
        layer.kernels = kernels
    for moe, variant in variants.items():
        moe.variant = variant
    return calls


def _run_all(calls: list[_Call]) -> None:
    for call in calls:
        call()


def _microseconds(work: Callable[[], object], device: torch.device) -> float:
    run = timer(work, device)
    return statistics.median(run() for _ in range(5))
