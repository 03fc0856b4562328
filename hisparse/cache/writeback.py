"""The NIXL spill transport: GPU bytes reach the host pool by READs, through one registered buffer."""

import torch

from hisparse.transport.extents import Extents
from hisparse.transport.mover import NixlMover, copy
from hisparse.units import MIB

BUFFER_BYTES = 8 * MIB


class WriteBack:
    def __init__(self, device: torch.device) -> None:
        self._buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)
        self._mover = NixlMover(device)
        self.moved_bytes = 0

    def write(self, source: Extents, target: Extents) -> None:
        """Returns when the bytes are there."""
        self.settle()
        for first in range(0, source.nbytes, BUFFER_BYTES):
            piece = source.cut(first, first + BUFFER_BYTES)
            packed = Extents.of(self._buffer[: piece.nbytes])
            copy(piece, packed)
            self._mover.copy(packed, target.cut(first, first + BUFFER_BYTES))
            self._mover.wait()
        self.moved_bytes += source.nbytes

    def settle(self) -> None:
        """Waits for a write that timed out. Until it lands, neither its target nor the buffer is free."""
        self._mover.wait()

    def close(self) -> None:
        self._mover.close()
