"""The kernels that the offload uses, for a GPU and for a CPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from hisparse.kernels.rows import append, copy, describe, forget, resolve, slots, sources, verify


class RowKernels(NamedTuple):
    describe: Callable[..., None]
    new_slots: Callable[..., None]
    append: Callable[..., None]
    resolve: Callable[..., resolve.Resolved]
    find_sources: Callable[..., tuple[torch.Tensor, sources.Sources]]
    copy_rows: Callable[..., None]
    verify: Callable[..., None]
    forget: Callable[..., None]


TRITON_ROWS = RowKernels(
    describe.describe_triton,
    slots.new_slots_triton,
    append.append_triton,
    resolve.resolve_triton,
    sources.find_sources_triton,
    copy.copy_rows_triton,
    verify.verify_triton,
    forget.forget_triton,
)
TORCH_ROWS = RowKernels(
    describe.describe_torch,
    slots.new_slots_torch,
    append.append_torch,
    resolve.resolve_torch,
    sources.find_sources_torch,
    copy.copy_rows_torch,
    verify.verify_torch,
    forget.forget_torch,
)


def row_kernels_for(device: torch.device) -> RowKernels:
    return TRITON_ROWS if device.type == "cuda" else TORCH_ROWS
