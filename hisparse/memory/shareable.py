"""GPU memory that another process can open by CUDA IPC.

Torch's cannot be under expandable segments, cudaMallocAsync or vLLM's allocator. UCX then reads it through
sockets, hundreds of times slower, and says nothing.
"""

import ctypes
import weakref

import torch
from torch import Tensor

_IS_LEGACY_CUDA_IPC_CAPABLE = 10  # A CUpointer_attribute.


def allocate_shareable(size: int, device: torch.device) -> Tensor:
    """uint8 zeros: torch's if they can be shared, or else the driver's. Raises torch.OutOfMemoryError."""
    if device.type != "cuda":
        return torch.zeros(size, dtype=torch.uint8, device=device)
    driver = ctypes.CDLL("libcuda.so.1")
    with torch.cuda.device(device):
        # Filling it also gives this thread the context that the driver's calls need.
        memory = torch.zeros(size, dtype=torch.uint8, device=device)
        capable, address, device = ctypes.c_int(), ctypes.c_uint64(memory.data_ptr()), memory.device
        driver.cuPointerGetAttribute(ctypes.byref(capable), _IS_LEGACY_CUDA_IPC_CAPABLE, address)
        if capable.value:
            return memory
        del memory
        return torch.as_tensor(_Allocation(driver, size, device), device=device).zero_()


class _Allocation:
    """Memory straight from the driver. A tensor that is made from this keeps it alive."""

    def __init__(self, driver: ctypes.CDLL, size: int, device: torch.device) -> None:
        address = ctypes.c_uint64()
        arguments = ctypes.byref(address), ctypes.c_size_t(size)
        if driver.cuMemAlloc_v2(*arguments):
            torch.cuda.empty_cache()
            if status := driver.cuMemAlloc_v2(*arguments):
                raise torch.OutOfMemoryError(f"cuMemAlloc failed with error {status}")
        weakref.finalize(self, _free, driver, address, device).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }


def _free(driver: ctypes.CDLL, address: ctypes.c_uint64, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # Kernels may still be using the memory.
        driver.cuMemFree_v2(address)
