"""A device and its memory: which one, how much is free, allocations, and uploads that never wait."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hisparse.errors import CapacityError, ConfigError
from hisparse.memory.headroom import available_host_bytes
from hisparse.units import format_bytes

MIN_CAPABILITY = (8, 9)  # Triton has e4m3 from Ada on.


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


def thread_binder(device: torch.device) -> Callable[[], None]:
    """What a new thread must call before it uses `device`. It starts on GPU 0, and would claim it."""
    if device.type != "cuda":
        return lambda: None
    return partial(
        torch.cuda.set_device, torch.cuda.current_device() if device.index is None else device.index
    )


def available_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return available_host_bytes()
    return (
        torch.cuda.mem_get_info(device)[0]
        + torch.cuda.memory_reserved(device)
        - torch.cuda.memory_allocated(device)
    )


def require_memory(size: int, device: torch.device, what: str, pool: str) -> None:
    if size > (available := available_bytes(device)):
        where = "host" if device.type == "cpu" else "GPU"
        message = (
            f"{what} needs {format_bytes(size)}, but {format_bytes(available)} of {where} memory is available"
        )
        raise CapacityError(message, pool, permanent=True)


def allocate_device(size: int, device: torch.device) -> Tensor:
    require_memory(size, device, "the gpu pool", "gpu")
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise CapacityError(
            f"the gpu pool of {format_bytes(size)} could not be allocated", "gpu", True
        ) from error


def allocate_words(count: int, device: torch.device) -> Tensor:
    """int32 for one step.

    On the CPU they are numpy's: glibc 2.36 cannot put one of torch's aligned allocations in the hole that
    another of its size has left, so every long step would add to the process's memory.
    """
    if device.type == "cpu":
        return torch.from_numpy(np.empty(count, dtype=np.int32))
    return torch.empty(count, dtype=torch.int32, device=device)


def upload(array: np.ndarray, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Copies an array to the device. Torch keeps the pinned source alive until the copy has run."""
    source = torch.from_numpy(array)
    if device.type == "cuda":
        source = source.pin_memory()
    if out is None:
        return source.to(device, non_blocking=True, copy=True)
    return out.copy_(source, non_blocking=True)
