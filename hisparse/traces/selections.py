"""Selections for benchmarks: recorded ones stretched over a context, and ones that miss at a chosen rate.

Each source yields int32 [layers, requests, k] for a step, with each request's rows in ascending order.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hisparse.errors import TraceError
from hisparse.traces.trace import Trace


class Shape(NamedTuple):
    layers: int
    requests: int
    k: int
    rows: int  # Every request has at least so many.
    device: torch.device


def check_trace(name: str, trace: Trace, k: int, rows: int, steps: int) -> None:
    if trace.topk.shape[2] < k or len(trace.topk) < steps or (trace.topk[..., :k] < 0).any():
        raise TraceError(f"{name}: the benchmark needs {steps} steps that each select {k} rows")
    if trace.rows[-1] > rows:
        raise TraceError(f"{name}: its {trace.rows[-1]:,} rows do not fit a context of {rows:,} rows")


def from_traces(traces: Sequence[Trace], shape: Shape, steps: int) -> Iterator[Tensor]:
    """Rows are stretched over the context. Neighbours follow different layers, from different steps."""
    length = min(len(trace.topk) for trace in traces)
    stretched = [t.topk[:length, :, : shape.k].astype(np.int64) * shape.rows // t.rows[-1] for t in traces]
    recorded = torch.from_numpy(np.concatenate(stretched, 1)).to(shape.device, torch.int32).sort().values
    layer, request = (torch.arange(size, device=shape.device) for size in shape[:2])
    stream = (layer[:, None] + request) % recorded.shape[1]
    start = request * 37 % (length - steps + 1)
    for step in range(steps):
        yield recorded[start + step, stream]


def at_rate(misses: int, shape: Shape, seed: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Each step's rows, and those of them that are new.

    A step drops its oldest `misses` rows for ones not seen in a long time, so every policy misses alike.
    """
    generator = torch.Generator(shape.device).manual_seed(seed)
    noise = (
        torch.rand((shape.requests, shape.rows), generator=generator, device=shape.device)
        for _ in range(shape.layers)
    )
    order = torch.stack([layer.argsort().int() for layer in noise])
    for step in itertools.count(1):
        window = (torch.arange(shape.k, device=shape.device) + step * misses) % shape.rows
        yield order[..., window].sort().values, order[..., window[-misses:]].sort().values
