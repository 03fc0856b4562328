"""Times short pieces of device work."""

import time
from collections.abc import Callable

import torch

from hisparse.offload.launches import no_collections


def timer(work: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """Runs `work` once, and returns a function that runs it again and gives the microseconds.

    On a GPU the work is captured, and what is timed is the replay of that graph.
    """
    work()

    def on_cpu() -> float:
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e6

    if device.type == "cpu":
        return on_cpu
    graph = torch.cuda.CUDAGraph()
    with no_collections(), torch.cuda.graph(graph):
        work()

    def on_gpu() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(400_000)  # Lets the CPU get ahead, so that launching is not timed.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000

    return on_gpu
