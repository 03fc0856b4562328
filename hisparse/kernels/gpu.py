"""What launchers need to know of a GPU in order to choose their tiles."""

from typing import NamedTuple

import torch
from torch import Tensor


class Gpu(NamedTuple):
    generation: int  # The major compute capability.
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        return self.generation == 9

    @property
    def has_tensor_memory(self) -> bool:
        """Then the sums of large products lie there, in at most 512 columns."""
        return self.generation in (10, 11)


def describe(tensor: Tensor) -> Gpu:
    """The tensor's GPU. Any is right for the interpreter, and a small one is quick."""
    if not tensor.is_cuda:
        return Gpu(9, 16)
    properties = torch.cuda.get_device_properties(tensor.device)
    return Gpu(properties.major, properties.multi_processor_count)
