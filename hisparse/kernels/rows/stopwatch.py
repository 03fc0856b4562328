"""Times a stretch of a stream on the device itself, so that a graph's replays are timed too."""

import time

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _press_kernel(watch: tl.tensor, STOP: tl.constexpr) -> None:
    now = tl.extra.cuda.globaltimer()
    if STOP:
        tl.store(watch + 1, tl.load(watch + 1) + tl.maximum(now - tl.load(watch), 0))
    else:
        tl.store(watch, now)


def press_triton(watch: Tensor, stop: bool) -> None:
    """`watch` is int64: the nanosecond at which it was started, and the sum of all its stretches."""
    _press_kernel[(1,)](watch, stop, num_warps=1)


def press_torch(watch: Tensor, stop: bool) -> None:
    now, cells = time.perf_counter_ns(), watch.numpy()
    if stop:
        cells[1] += now - cells[0]
    else:
        cells[0] = now
