"""Work that runs beside the current stream's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# A smaller resume holds its step up for under 3 ms at 50 GB/s. In the background it would lose whole steps.
BACKGROUND_BYTES = 128 << 20


class Lane:
    """A second CUDA stream, which a graph captures as a branch. Without a GPU, its work runs in line."""

    def __init__(self, device: torch.device | None = None, urgent: bool = False) -> None:
        on_gpu = device is not None and device.type == "cuda"
        self._stream = torch.cuda.Stream(device, priority=-urgent) if on_gpu else None
        self._inputs: list[tuple[Tensor, ...]] = []

    @property
    def in_line(self) -> bool:
        return self._stream is None

    @property
    def busy(self) -> bool:
        """Whether `join` has anything to wait for."""
        return bool(self._inputs)

    @contextmanager
    def fork(self, *inputs: Tensor) -> Iterator[None]:
        """Runs the block after all that has been launched so far. Its results are valid after `join`.

        `inputs` are kept until then, so that the allocator does not hand out their memory again.
        """
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
            self._inputs.append(inputs)
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        """Makes the current stream wait for the lane. The CPU does not wait."""
        if self._stream is not None and self._inputs:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._inputs.clear()
