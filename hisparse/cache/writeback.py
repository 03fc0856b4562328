"""The NIXL spill transport: GPU bytes reach the host pool by READs, through one registered buffer."""

import torch
from torch import Tensor

from hisparse.transport.extents import Extents
from hisparse.transport.mover import NixlMover
from hisparse.units import MIB

BUFFER_BYTES = 8 * MIB


class WriteBack:
    def __init__(self, device: torch.device) -> None:
        self._buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)
        self._mover = NixlMover(device)
        self.moved_bytes = 0

    def write(self, data: Tensor, target: Extents) -> None:
        """Copies flat uint8 to the start of `target`, and waits until it is there."""
        for first in range(0, len(data), BUFFER_BYTES):
            piece = data[first : first + BUFFER_BYTES]
            source = Extents.of(self._buffer[: len(piece)].copy_(piece))
            self._mover.copy(source, target.cut(first, first + len(piece)))
            self._mover.wait()
        self.moved_bytes += len(data)

    def close(self) -> None:
        self._mover.close()
