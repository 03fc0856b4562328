"""All the kernels of our own engine, for a GPU and for a CPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hisparse.kernels.attention import compress, rope, scores, sparse, topk
from hisparse.kernels.body import experts, matmul, route, streams
from hisparse.kernels.rows import resolve, sources
from hisparse.kernels.rows.backend import TORCH_ROWS, TRITON_ROWS, RowKernels


class Kernels(NamedTuple):
    name: str
    describe: Callable[..., None]
    new_slots: Callable[..., None]
    append: Callable[..., None]
    resolve: Callable[..., resolve.Resolved]
    find_sources: Callable[..., tuple[Tensor, sources.Sources]]
    copy_rows: Callable[..., None]
    verify: Callable[..., None]
    forget: Callable[..., None]
    scores: Callable[..., Tensor]
    top_k: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    rope: Callable[..., Tensor]
    compress: Callable[..., Tensor]
    linear: Callable[..., Tensor]
    route: Callable[..., tuple[Tensor, Tensor]]
    read_streams: Callable[..., tuple[Tensor, Tensor | None]]
    write_streams: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    unrotate: Callable[..., None]
    dispatch: Callable[..., experts.Dispatch]
    swiglu: Callable[..., Tensor]
    combine: Callable[..., Tensor]

    @property
    def rows(self) -> RowKernels:
        """Those that the offload sees."""
        return RowKernels(*(getattr(self, name) for name in RowKernels._fields))


TRITON = Kernels(
    "triton",
    *TRITON_ROWS,
    scores.scores_triton,
    topk.top_k_triton,
    sparse.attention_triton,
    rope.rope_triton,
    compress.compress_triton,
    matmul.linear_triton,
    route.route_triton,
    streams.read_streams_triton,
    streams.write_streams_triton,
    rope.rms_norm_triton,
    rope.unrotate_triton,
    experts.dispatch_triton,
    experts.swiglu_triton,
    experts.combine_triton,
)
TORCH = Kernels(
    "torch",
    *TORCH_ROWS,
    scores.scores_torch,
    topk.top_k_torch,
    sparse.attention_torch,
    rope.rope_torch,
    compress.compress_torch,
    matmul.linear_torch,
    route.route_torch,
    streams.read_streams_torch,
    streams.write_streams_torch,
    rope.rms_norm_torch,
    rope.unrotate_torch,
    experts.dispatch_torch,
    experts.swiglu_torch,
    experts.combine_torch,
)


def kernels_for(device: torch.device) -> Kernels:
    return TRITON if device.type == "cuda" else TORCH
