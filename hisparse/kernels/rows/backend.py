"""The kernels that the offload uses, for a GPU and for a CPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from hisparse.kernels.rows import append, copy, resolve, slots, verify


class RowKernels(NamedTuple):
    new_slots: Callable[..., None]
    append: Callable[..., None]
    resolve: Callable[..., resolve.Resolved]
    copy_rows: Callable[..., None]
    verify: Callable[..., None]


TRITON_ROWS = RowKernels(
    slots.new_slots_triton,
    append.append_triton,
    resolve.resolve_triton,
    copy.copy_rows_triton,
    verify.verify_triton,
)
TORCH_ROWS = RowKernels(
    slots.new_slots_torch,
    append.append_torch,
    resolve.resolve_torch,
    copy.copy_rows_torch,
    verify.verify_torch,
)


def row_kernels_for(device: torch.device) -> RowKernels:
    return TRITON_ROWS if device.type == "cuda" else TORCH_ROWS
