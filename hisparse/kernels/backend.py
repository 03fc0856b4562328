"""The two sets of kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hisparse.errors import ConfigError
from hisparse.kernels import (
    append,
    attention,
    compress,
    copy,
    experts,
    matmul,
    resolve,
    rope,
    route,
    scores,
    slots,
    streams,
    topk,
    verify,
)

MIN_CAPABILITY = (8, 9)  # Triton has e4m3 from Ada on.


class Kernels(NamedTuple):
    name: str
    compress_slots: Callable[..., None]
    append: Callable[..., None]
    resolve: Callable[..., resolve.Resolved]
    copy_rows: Callable[..., None]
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
    verify: Callable[..., None]


TRITON = Kernels(
    "triton",
    slots.compress_slots_triton,
    append.append_triton,
    resolve.resolve_triton,
    copy.copy_rows_triton,
    scores.scores_triton,
    topk.top_k_triton,
    attention.attention_triton,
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
    verify.verify_triton,
)
TORCH = Kernels(
    "torch",
    slots.compress_slots_torch,
    append.append_torch,
    resolve.resolve_torch,
    copy.copy_rows_torch,
    scores.scores_torch,
    topk.top_k_torch,
    attention.attention_torch,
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
    verify.verify_torch,
)


def choose_device(device: torch.device | str | None = None) -> torch.device:
    """Checks a device. None is the current GPU if the kernels run on it, and otherwise the CPU."""
    if device is None:
        usable = torch.cuda.is_available() and torch.cuda.get_device_capability() >= MIN_CAPABILITY
        device = "cuda" if usable else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ConfigError(f"device must be cpu, cuda or cuda:N, not {str(device)!r}")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"device {chosen} was asked for, but torch sees {torch.cuda.device_count()} GPUs")
    if torch.cuda.get_device_capability(chosen) < MIN_CAPABILITY:
        raise ConfigError(
            f"{torch.cuda.get_device_name(chosen)} has no FP8: compute capability 8.9 is needed"
        )
    current = torch.cuda.current_device()
    if chosen.index not in (None, current):  # Triton launches on the current GPU, wherever the tensors are.
        raise ConfigError(
            f"call torch.cuda.set_device({chosen.index}) first: the current GPU is cuda:{current}"
        )
    return torch.device("cuda", current)


def kernels_for(device: torch.device) -> Kernels:
    return TRITON if device.type == "cuda" else TORCH
