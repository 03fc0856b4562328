"""Page movers: two ways to copy bytes within a worker."""

import contextlib
from typing import Protocol

import torch

from hisparse.kernels.bytes.extents import ALIGNMENT, copy_extents_torch, copy_extents_triton
from hisparse.transport.agent import Agent, Read
from hisparse.transport.deadline import Deadline
from hisparse.transport.extents import Extents, pair

# A copy engine takes nothing from decode, but each range costs a call. Beyond this many, a kernel does them.
_MOST_ENGINE_COPIES = 96
_NIXL_SECONDS = 60


def copy(source: Extents, target: Extents, most_calls: int = _MOST_ENGINE_COPIES) -> None:
    """Copies on the current stream; between host memories, at once."""
    table, ends = pair(source, target), (source.memory, target.memory)
    gpu = next((end.device for end in ends if end.is_cuda), None)
    if (
        gpu is not None
        and len(table) > most_calls
        and not (table % ALIGNMENT).any()
        and all((end.is_cuda or end.is_pinned()) and end.data_ptr() % ALIGNMENT == 0 for end in ends)
    ):
        copy_extents_triton(*ends, torch.from_numpy(table).pin_memory().to(gpu, non_blocking=True))
    else:
        copy_extents_torch(*ends, torch.from_numpy(table))


def warm_copy(host: torch.Tensor, device: torch.Tensor) -> None:
    """Compiles the kernel that `copy` may launch between these allocations. It moves no byte."""
    if device.is_cuda:
        copy_extents_triton(host, device, device.new_zeros((1, 3), dtype=torch.int64))


class Mover(Protocol):
    """Copies run beside the current stream. Use a mover from one thread at a time."""

    def copy(self, source: Extents, target: Extents) -> None:
        """Starts a copy that follows the current stream's work so far. Both sides are busy until `wait`."""

    def wait(self) -> None:
        """Returns when every copy has landed."""

    def close(self) -> None: ...


class LocalMover(Mover):
    """A copy stream. On the CPU, copies are done at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def on_stream(self) -> contextlib.AbstractContextManager[object]:
        """Makes this mover's stream the current one, so that its copies wait for no other."""
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def copy(self, source: Extents, target: Extents) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with self.on_stream():
            if not (source.memory.is_cuda or target.memory.is_cuda):
                self.wait()  # The CPU will copy, at once.
            copy(source, target)

    def wait(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def close(self) -> None:
        self.wait()


class NixlMover(Mover):
    """READs from an agent to itself. Each allocation is registered on first use, and kept until `close`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._agent = Agent(loopback=True)
        self._reads: list[Read] = []

    def copy(self, source: Extents, target: Extents) -> None:
        if len(copies := pair(source, target)):
            if self._device.type == "cuda":  # UCX knows nothing of our streams.
                torch.cuda.current_stream(self._device).synchronize()
            regions = self._agent.register(source.memory), self._agent.register(target.memory)
            self._reads.append(self._agent.read(*regions, copies))

    def wait(self) -> None:
        """After a timeout the READ may still land, so the next call waits for it again."""
        deadline = Deadline(_NIXL_SECONDS)
        while self._reads:
            try:
                self._reads[-1].wait(deadline)
            finally:
                if self._reads[-1].over:
                    self._reads.pop()

    def close(self) -> None:
        self.wait()
        self._agent.close()
