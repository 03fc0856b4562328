"""Names bytes that lie scattered over one allocation, without copying them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hisparse.errors import LayoutError
from hisparse.units import GIB

# Large memory is pinned and registered in multiples of this, and no copy may span two registrations.
BORDER_BYTES = GIB


@dataclass(frozen=True, eq=False)
class Extents:
    """A string of bytes: the ranges `starts` to `starts + sizes` of `memory`, joined in that order."""

    memory: Tensor  # A whole allocation, as flat uint8.
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, tensor: Tensor) -> "Extents":
        """The bytes of a contiguous tensor."""
        return cls.pages(tensor[None], [0])

    @classmethod
    def pages(cls, tensor: Tensor, numbers: Sequence[int] | np.ndarray) -> "Extents":
        """The bytes of `tensor[numbers]`. Each page must be contiguous; there may be gaps between pages."""
        pages = np.asarray(numbers, dtype=np.int64)
        if not tensor[:1].is_contiguous():
            raise LayoutError(f"strides {tensor.stride()} do not keep a page's bytes contiguous")
        if len(outside := pages[(pages < 0) | (pages >= len(tensor))]):
            raise LayoutError(f"page {outside[0]:,} is not one of the tensor's {len(tensor):,}")
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        starts = (int(tensor.storage_offset()) + pages * tensor.stride(0)) * tensor.element_size()
        return cls._merged(memory, starts, np.full(len(pages), tensor[:1].nbytes))

    @classmethod
    def join(cls, parts: Sequence["Extents"]) -> "Extents":
        """One or more parts of the same allocation, end to end."""
        if len({part.memory.data_ptr() for part in parts}) > 1:
            raise LayoutError("only extents of one allocation can be joined")
        starts, sizes = np.concatenate([p.starts for p in parts]), np.concatenate([p.sizes for p in parts])
        return cls._merged(parts[0].memory, starts, sizes)

    @cached_property
    def nbytes(self) -> int:
        return int(self.sizes.sum())

    def cut(self, first: int, end: int) -> "Extents":
        """Bytes `first` to `end` of the string."""
        if first <= 0 and end >= self.nbytes:
            return self
        ends = self.sizes.cumsum()
        begins = ends - self.sizes
        low, high = np.maximum(begins, first), np.minimum(ends, end)
        kept = low < high
        return Extents(self.memory, (self.starts + low - begins)[kept], (high - low)[kept])

    @classmethod
    def _merged(cls, memory: Tensor, starts: np.ndarray, sizes: np.ndarray) -> "Extents":
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
        if not len(starts):
            return cls(memory, starts, sizes)
        firsts = np.flatnonzero(np.append(True, starts[1:] != (starts + sizes)[:-1]))
        return cls(memory, starts[firsts], np.add.reduceat(sizes, firsts))


def pair(source: Extents, target: Extents, border: int = BORDER_BYTES) -> np.ndarray:
    """The copies that move one string to the other: int64 [n, 3] of source offset, target offset and size."""
    if source.nbytes != target.nbytes:
        raise LayoutError(f"{source.nbytes:,} bytes cannot be copied to a place for {target.nbytes:,}")
    sides = [(side, side.sizes.cumsum() - side.sizes) for side in (source, target)]
    cuts = [begins for _, begins in sides]
    for side, begins in sides:
        for index in np.flatnonzero(side.starts % border + side.sizes > border):
            cuts.append(begins[index] + np.arange(-side.starts[index] % border, side.sizes[index], border))
    places = np.unique(np.concatenate(cuts))
    offsets = [
        (side.starts - begins)[begins.searchsorted(places, "right") - 1] + places for side, begins in sides
    ]
    return np.stack([*offsets, np.diff(places, append=source.nbytes)], axis=1)


def chunks(parts: Sequence[Extents], chunk_bytes: int) -> Iterator[list[Extents]]:
    """Cuts the joined parts into chunks of `chunk_bytes`. The first is smaller, so that reads start soon."""
    chunk, room = [], chunk_bytes // 4
    for part in _fewest(parts):
        done, size = 0, part.nbytes
        while done < size:
            taken = min(room, size - done)
            chunk.append(part.cut(done, done + taken))
            done, room = done + taken, room - taken
            if not room:
                yield chunk
                chunk, room = [], chunk_bytes
    if chunk:
        yield chunk


def along(chunk: Sequence[Extents], packed: Extents) -> Iterator[tuple[Extents, Extents]]:
    """Each piece of a chunk, with its place when the pieces lie end to end in `packed`."""
    first = 0
    for piece in chunk:
        yield piece, packed.cut(first, first := first + piece.nbytes)


def _fewest(parts: Sequence[Extents]) -> list[Extents]:
    """Joins neighbours that share an allocation, since each piece of a chunk costs a launch."""
    groups: list[list[Extents]] = []
    for part in parts:
        if not groups or groups[-1][0].memory.data_ptr() != part.memory.data_ptr():
            groups.append([])
        groups[-1].append(part)
    return [Extents.join(group) for group in groups]
