"""Replays decode steps as CUDA graphs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hisparse.cache.step import Step, StepShape
from hisparse.offload.launches import no_collections


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input: Tensor
    output: Tensor


class GraphRunner:
    """Runs `forward(x, step)` on one cache, through one graph for each shape of decode step.

    The first step of a shape runs eagerly, which compiles its kernels, and is then captured. Other
    batches, and all on the CPU, always run eagerly. A result is valid until the next call.
    """

    def __init__(self, forward: Callable[[Tensor, Step], Tensor], enabled: bool = True) -> None:
        self._forward, self._enabled = forward, enabled
        self._graphs: dict[StepShape, _Captured] = {}
        self.replays = 0

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        if not (self._enabled and step.is_decode and x.is_cuda):
            return self._forward(x, step)
        if captured := self._graphs.get(step.shape):
            captured.input.copy_(x)
            captured.graph.replay()
            self.replays += 1
            return captured.output
        result = self._forward(x, step)
        graph, fixed_input = torch.cuda.CUDAGraph(), x.clone()
        # Graphs never run at the same time, so they share their workspace.
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        # Transfer threads go on using their own streams meanwhile.
        with no_collections(), torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            output = self._forward(fixed_input, step)
        self._graphs[step.shape] = _Captured(graph, fixed_input, output)  # Only once the capture is whole.
        return result
