"""Spares the CPU from issuing the same launches at every step."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

_MOST_GRAPHS = 256


@contextmanager
def no_collections() -> Iterator[None]:
    """Every capture needs it. A finalizer that calls CUDA, as a dead graph's does, would spoil it."""
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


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
        with suppress(torch.OutOfMemoryError):  # During a capture, torch cannot release what it has cached.
            self._graphs[key] = self._capture(work)
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs.values()), None)
        with no_collections(), torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # `torch.cuda.graph` would wait.
            try:
                work()
            finally:
                graph.capture_end()
        return graph
