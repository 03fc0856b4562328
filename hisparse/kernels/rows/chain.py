"""Lets a short kernel be launched while the one before it still runs, which Hopper and later GPUs can do."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor


def chaining(tensor: Tensor) -> dict[str, bool]:
    """Launch options for a kernel on this tensor's device, which must begin with `await_previous`."""
    able = _can_chain(tensor.device)
    return {"CHAINED": able, "launch_pdl": able}


@cache
def _can_chain(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def await_previous(CHAINED: tl.constexpr) -> None:
    """Before this, a kernel may write nothing, and read only what was complete before the last launch."""
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def load_early(pointers: tl.tensor, mask: tl.tensor = True, other: tl.constexpr = 0) -> tl.tensor:
    """A load that may come before `await_previous`, when this multiprocessor's own cache could be stale."""
    return tl.load(pointers, mask, other, cache_modifier=".cg")
