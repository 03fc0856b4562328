"""The ways to run routed experts, and the choice among them."""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from hisparse.errors import ConfigError
from hisparse.kernels.body.matmul import grouped_torch, grouped_triton
from hisparse.kernels.body.matrices import Encoding

BackendName = Literal["auto", "triton", "torch"]


class Variant(NamedTuple):
    backend: str
    name: str
    grouped: Callable[..., Tensor]
    encoding: Encoding | None  # None takes any.
    needs_gpu: bool
    capturable: bool  # In a CUDA graph.

    def refusal(self, device: torch.device, encoding: Encoding) -> str | None:
        reasons = []
        if self.needs_gpu and device.type != "cuda":
            reasons.append(f"needs a GPU, not {device}")
        if self.encoding not in (None, encoding):
            reasons.append(f"needs {self.encoding} experts, not {encoding}")
        return " and ".join(reasons) or None


# In order of priority.
VARIANTS = (
    *(
        Variant("triton", f"triton-{kind}", grouped_triton, kind, True, True)
        for kind in ("mxfp4", "fp8", "dense", "nvfp4")
    ),
    Variant("torch", "torch", grouped_torch, None, False, False),
)


def choose_variant(backend: BackendName, device: torch.device, encoding: Encoding) -> Variant:
    """The first variant of `backend` that fits. Only "auto" looks beyond one back end."""
    if backend not in get_args(BackendName):
        raise ConfigError(f"moe_backend must be one of {', '.join(get_args(BackendName))}, not {backend!r}")
    reasons = []
    for variant in VARIANTS:
        if backend in ("auto", variant.backend):
            if (reason := variant.refusal(device, encoding)) is None:
                return variant
            reasons.append(f"{variant.name} {reason}")
    raise ConfigError(f"no variant of the MoE back end {backend!r} fits: {'; '.join(reasons)}")
