"""Row formats: how the elements of one cached row become bytes."""

from typing import NamedTuple

from hisparse.units import ceil_div, next_power_of_two, round_up

VECTOR_BYTES = 16  # Row bodies and pages start on this boundary, so that kernels move whole vectors.
FLASHMLA_ALIGNMENT = 576
_FP4_KEY_ALIGNMENT = 512  # As vLLM pads such pages.
FP4_KEY_ELEMENTS, FP4_BLOCK = 128, 32  # Of V4's FP4 key, and of those that share a scale.
AMAX_FLOOR = 1e-4  # DeepSeek's floor on a tile's largest magnitude; it keeps scales normal numbers.


class RowFormat(NamedTuple):
    """A row is `fp8_elements` e4m3 values with one power-of-two scale per tile, then plain elements.

    Its bytes are a body and a tail. A page of P rows holds the P bodies, then the P tails. A format
    with a tail keeps its scales there; one without keeps them in the body, after the e4m3 values.

    It is a tuple of integers so that a Triton kernel can take it as a compile-time argument.
    """

    elements: int
    fp8_elements: int
    tile_elements: int
    scale_bytes: int  # 1 for a ue8m0 exponent, 4 for a float32
    plain_bytes: int  # 2 for bfloat16, 4 for float32
    plain_offset: int
    body_bytes: int
    tail_bytes: int
    page_alignment: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.fp8_elements, self.tile_elements)

    @property
    def is_rotated_fp4(self) -> bool:
        """Whether it is V4's FP4 key, which alone has scales without e4m3 values."""
        return self.scale_bytes > 0 and not self.fp8_elements

    @property
    def is_opaque(self) -> bool:
        """Whether only its sizes are described, so that kernels can move its rows but not read values."""
        return not (self.plain_bytes or self.scale_bytes)

    @property
    def row_bytes(self) -> int:
        return self.body_bytes + self.tail_bytes

    def page_bytes(self, rows: int) -> int:
        """The least stride between pages of `rows` rows."""
        return round_up(rows * self.row_bytes, self.stride_multiple(rows))

    def stride_multiple(self, rows: int) -> int:
        """One-row pages are the host's packed rows, which no attention kernel reads."""
        return self.page_alignment if rows > 1 else VECTOR_BYTES


def _fp8_format(elements: int, rope: int, tile: int, scale_bytes: int, split: bool) -> RowFormat:
    fp8 = elements - rope
    tile = min(tile, next_power_of_two(elements))
    scales = ceil_div(fp8, tile) * scale_bytes
    plain_offset = round_up(fp8 if split else round_up(fp8, 4) + scales, VECTOR_BYTES)
    return RowFormat(
        elements=elements,
        fp8_elements=fp8,
        tile_elements=tile,
        scale_bytes=scale_bytes,
        plain_bytes=2,
        plain_offset=plain_offset,
        body_bytes=round_up(plain_offset + 2 * rope, VECTOR_BYTES),
        tail_bytes=round_up(scales, 4) if split else 0,
        page_alignment=VECTOR_BYTES,
    )


def v4_fp8(elements: int = 512, rope_elements: int = 64) -> RowFormat:
    """FlashMLA's V4 row. At the real sizes: 448 e4m3 and 64 bf16, then a tail of 7 exponents; 584 bytes."""
    row = _fp8_format(elements, rope_elements, tile=64, scale_bytes=1, split=True)
    return row._replace(page_alignment=FLASHMLA_ALIGNMENT)


def v32_fp8(elements: int = 576, rope_elements: int = 64) -> RowFormat:
    """FlashMLA's V3.2 row. At the real sizes: 512 e4m3, 4 float32 scales and 64 bf16; 656 bytes."""
    return _fp8_format(elements, rope_elements, tile=128, scale_bytes=4, split=False)


def key_fp8(elements: int = 128) -> RowFormat:
    """An indexer key. At the real size: 128 e4m3, then a tail of one float32 scale; 132 bytes."""
    return _fp8_format(elements, 0, tile=next_power_of_two(elements), scale_bytes=4, split=True)


def key_rotated_fp4() -> RowFormat:
    """V4's indexer key as it was trained: 128 e2m1 of its Hadamard transform, then 4 exponents; 68 bytes."""
    key = _opaque(FP4_KEY_ELEMENTS, FP4_KEY_ELEMENTS // 2, FP4_KEY_ELEMENTS // FP4_BLOCK)
    return key._replace(tile_elements=FP4_BLOCK, scale_bytes=1)


def v41_fp4(elements: int = 512) -> RowFormat:
    """V4.1's history row. At the real size: 512 e2m1, then an e4m3 scale for each 16; 288 bytes."""
    return _opaque(elements, ceil_div(elements, 2) + ceil_div(elements, 16))


def v41_fp8(elements: int = 512) -> RowFormat:
    """The window row beside `v41_fp4`: 512 e4m3, then an exponent for each 32; 528 bytes."""
    return _opaque(elements, elements + ceil_div(elements, 32))


def key_fp4(elements: int = 128) -> RowFormat:
    """V4.1's indexer key: 128 e2m1, then a tail of an exponent for each 32; 68 bytes."""
    key = _opaque(elements, ceil_div(elements, 2), round_up(ceil_div(elements, 32), 4))
    return key._replace(page_alignment=_FP4_KEY_ALIGNMENT)


def _opaque(elements: int, body_bytes: int, tail_bytes: int = 0) -> RowFormat:
    return plain(elements, 0)._replace(body_bytes=round_up(body_bytes, VECTOR_BYTES), tail_bytes=tail_bytes)


def plain(elements: int, element_bytes: int) -> RowFormat:
    """A row of bfloat16 (2 bytes) or float32 (4 bytes)."""
    return RowFormat(
        elements=elements,
        fp8_elements=0,
        tile_elements=1,
        scale_bytes=0,
        plain_bytes=element_bytes,
        plain_offset=0,
        body_bytes=round_up(elements * element_bytes, VECTOR_BYTES),
        tail_bytes=0,
        page_alignment=VECTOR_BYTES,
    )
