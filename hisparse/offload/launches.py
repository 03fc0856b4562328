"""Spares the CPU from issuing the same launches at every step."""

from collections.abc import Callable, Hashable

import torch

_MOST_GRAPHS = 256


class RepeatedLaunches:
    """Work on fixed buffers, which is replayed as a CUDA graph from its second time on.

    Of more than 256 graphs, the oldest is dropped.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        if graph := self._graphs.get(key):
            return graph.replay()
        work()
        if self._stream is None:
            return
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs.values()), None)
        with torch.cuda.stream(self._stream):  # `torch.cuda.graph` would wait for the device.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self._graphs[key] = graph
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
