"""A checked view of paged rows, and how a kernel finds a row's bytes in it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hisparse.errors import LayoutError
from hisparse.layout.formats import VECTOR_BYTES, RowFormat, plain
from hisparse.units import ceil_div, next_power_of_two, round_up

MAX_SLOTS = 1 << 31


class StoreArgument(NamedTuple):
    """A store as one kernel argument. All but the first three fields are compile-time constants."""

    base: Any
    page_stride: Any
    layer_stride: Any
    page_rows: Any
    format: Any
    block: Any  # The row's elements, rounded up to a power of two that a matrix product accepts.


@dataclass(frozen=True, eq=False)
class RowStore:
    """Rows of one or more layers. `pages` is uint8 [pages, layers, bytes], with any aligned strides."""

    pages: Tensor
    format: RowFormat
    page_rows: int

    def __post_init__(self) -> None:
        pages, needed = self.pages, self.page_rows * self.format.row_bytes
        needed = (
            round_up(needed, VECTOR_BYTES) if self.page_rows == 1 else needed
        )  # Copies read whole vectors.
        if pages.dtype != torch.uint8 or pages.dim() != 3:
            raise LayoutError(
                f"pages must be uint8 [pages, layers, bytes], not {pages.dtype} {[*pages.shape]}"
            )
        if pages.shape[2] < needed or pages.stride(2) != 1:
            raise LayoutError(f"a page of {self.page_rows} rows needs {needed} contiguous bytes")
        if pages.storage_offset() % VECTOR_BYTES or pages.stride(1) % VECTOR_BYTES:
            raise LayoutError(f"pages must start on {VECTOR_BYTES}-byte boundaries")
        multiple = self.format.stride_multiple(self.page_rows)
        if pages.stride(0) % multiple:
            raise LayoutError(f"the page stride, {pages.stride(0)} bytes, is not a multiple of {multiple}")
        end = needed
        for stride, size in sorted(zip(pages.stride()[:2], pages.shape[:2], strict=True)):
            if size > 1 and stride < end:
                raise LayoutError(f"strides {pages.stride()} make pages of {needed} bytes overlap")
            end += stride * (size - 1)
        if self.rows > MAX_SLOTS:
            raise LayoutError(f"{self.rows:,} rows are more than int32 slots can address")

    @classmethod
    def empty(
        cls, format: RowFormat, rows: int, page_rows: int, device: torch.device | str, layers: int = 1
    ) -> "RowStore":
        shape = (ceil_div(rows, page_rows), layers, format.page_bytes(page_rows))
        return cls(torch.empty(shape, dtype=torch.uint8, device=device), format, page_rows)

    @classmethod
    def raw(cls, units: Tensor) -> "RowStore":
        """Views uint8 [units, bytes] as rows, so that `copy_rows` can move bytes of any kind."""
        return cls(units[:, None], plain(units.shape[1] // 4, 4), page_rows=1)

    @classmethod
    def wrap(cls, tensor: Tensor, format: RowFormat) -> "RowStore":
        """Views an engine's cache of shape [pages, rows per page, ..., row] without copying it."""
        row_bytes = math.prod(tensor.shape[2:]) * tensor.element_size()
        if tensor.dim() < 3 or row_bytes != format.row_bytes:
            raise LayoutError(
                f"shape {[*tensor.shape]} is not [pages, rows, ...] of {format.row_bytes}-byte rows"
            )
        if not tensor[:1].is_contiguous():
            raise LayoutError(f"strides {tensor.stride()} do not keep a page's bytes contiguous")
        pages = tensor.flatten(1).view(torch.uint8)
        strides = (tensor.stride(0) * tensor.element_size(), 0, 1)
        return cls(pages.as_strided((len(pages), 1, pages.shape[1]), strides), format, tensor.shape[1])

    @property
    def rows(self) -> int:
        return self.pages.shape[0] * self.page_rows

    @property
    def layers(self) -> int:
        return self.pages.shape[1]

    def layer(self, index: int) -> "RowStore":
        return self.cut(slice(index, index + 1))

    def cut(self, layers: slice) -> "RowStore":
        return RowStore(self.pages[:, layers], self.format, self.page_rows)

    def comparable(self) -> "RowStore":
        """The same rows, in a format whose values can be read. An opaque one's body becomes float32."""
        if not self.format.is_opaque:
            return self
        words = plain(self.format.body_bytes // 4, 4)._replace(tail_bytes=self.format.tail_bytes)
        return RowStore(self.pages, words, self.page_rows)

    def flashmla_view(self) -> Tensor:
        """The first layer as FlashMLA takes it: uint8 [pages, rows per page, 1, row bytes]."""
        pages, size = self.pages, self.format.row_bytes
        return pages.as_strided((pages.shape[0], self.page_rows, 1, size), (pages.stride(0), size, size, 1))

    def read(self, slots: Tensor) -> Tensor:
        """Packed rows (body, then tail) as uint8 [*slots.shape, layers, row bytes]. -1 reads slot 0."""
        places = self._places(slots.flatten().clamp_min(0))
        parts = [part.index_select(0, place) for part, place in zip(self._parts, places, strict=True)]
        words = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        return words.view(torch.uint8).view(*slots.shape, self.layers, self.format.row_bytes)

    def write(self, slots: Tensor, packed: Tensor) -> None:
        """The inverse of `read`. No slot may be -1."""
        words = packed.to(self.pages.device).view(torch.int32)
        values = words.split_with_sizes([part.shape[2] for part in self._parts], -1)
        for part, place, own in zip(self._parts, self._places(slots), values, strict=True):
            part.index_put_((place,), own)

    @cached_property
    def argument(self) -> StoreArgument:
        return StoreArgument(
            self.pages,
            self.pages.stride(0),
            self.pages.stride(1),
            tl.constexpr(self.page_rows),
            RowFormat(*map(tl.constexpr, self.format)),
            tl.constexpr(max(next_power_of_two(self.format.elements), 16)),
        )

    def _places(self, slots: Tensor) -> list[Tensor]:
        """The rows' indices in each of `_parts`."""
        slots = slots.to(self.pages.device, torch.int64)
        page = slots // self.page_rows
        first, row = page * (self.pages.stride(0) // 4), slots.sub(page, alpha=self.page_rows)
        return [first.add(row, alpha=part.shape[2]) for part in self._parts]

    @cached_property
    def _parts(self) -> list[Tensor]:
        """Bodies and tails as int32 [places, layers, words], with a place at every word.

        Selecting along one axis copies whole rows, which is several times faster than indexing along two.
        """
        parts, start, (page_stride, layer_stride, _) = [], 0, self.pages.stride()
        for size in filter(None, (self.format.body_bytes, self.format.tail_bytes)):
            words = self.pages[:, :, start : start + self.page_rows * size].view(torch.int32)
            last = (len(words) - 1) * page_stride + (self.page_rows - 1) * size
            places = last // 4 + 1 if len(words) else 0
            parts.append(words.as_strided((places, self.layers, size // 4), (1, layer_stride // 4, 1)))
            start += self.page_rows * size
        return parts


@triton.jit
def locate(store: StoreArgument, slots: tl.tensor, layer: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the bodies and the tails of rows."""
    slots = tl.maximum(slots, 0)
    page = (slots // store.page_rows).to(tl.int64)
    row = slots % store.page_rows
    start = store.base + page * store.page_stride + tl.cast(layer, tl.int64) * store.layer_stride
    tails = start + store.page_rows * store.format.body_bytes
    return start + row * store.format.body_bytes, tails + row * store.format.tail_bytes


@triton.jit
def scale_pointers(store: StoreArgument, body: tl.tensor, tail: tl.tensor) -> tl.tensor:
    """Pointers to the first scale of rows, typed for the format."""
    first = tail if store.format.tail_bytes > 0 else body + (store.format.fp8_elements + 3) // 4 * 4
    if store.format.scale_bytes == 4:
        first = first.to(tl.pointer_type(tl.float32))
    return first


@triton.jit
def plain_pointers(store: StoreArgument, body: tl.tensor) -> tl.tensor:
    """Typed pointers such that element i of a row, if it is a plain one, lies at pointer + i."""
    kind: tl.constexpr = tl.bfloat16 if store.format.plain_bytes == 2 else tl.float32
    return (body + store.format.plain_offset).to(tl.pointer_type(kind)) - store.format.fp8_elements
