"""The three kinds of bit-packed word in which the resolve kernels keep and pass what they know.

- A *cell* of `slot_of`, int32: | stamp: 16 | hot slot: 16 |.
- A *miss note*, int32: | rank in its list | fetches: 1 | credit: 9 |. It stands in for a missed entry's slot
  between the two kernels, as -2 - note, which is neither a slot nor the -1 of an empty entry.
- A *tally*, int64: | valid: 32 | spilled: 16 | fetched: 16 |, so that one reduction counts all three.
"""

import triton
import triton.language as tl

from hisparse.layout.layout import HOT_SLOT_BITS

HALF_BITS = HOT_SLOT_BITS
HALF_MASK = (1 << HALF_BITS) - 1
_HALF_BITS, _HALF_MASK, _WORD_BITS = tl.constexpr(HALF_BITS), tl.constexpr(HALF_MASK), tl.constexpr(32)
_CREDIT_BITS = 9
_CREDIT_MASK, _FETCHES = tl.constexpr((1 << _CREDIT_BITS) - 1), tl.constexpr(1 << _CREDIT_BITS)
_RANK_SHIFT, _RANK_UNIT = tl.constexpr(_CREDIT_BITS + 1), tl.constexpr(1 << (_CREDIT_BITS + 1))
_NOTE_OFFSET = tl.constexpr(2)


@triton.jit
def pack_cell(stamp: tl.tensor, hot_slot: tl.tensor) -> tl.tensor:
    return stamp << _HALF_BITS | hot_slot


@triton.jit
def cell_slot(cell: tl.tensor) -> tl.tensor:
    return cell & _HALF_MASK


@triton.jit
def cell_stamp(cell: tl.tensor) -> tl.tensor:
    return cell >> _HALF_BITS


@triton.jit
def wrap_clock(clock: tl.tensor) -> tl.tensor:
    """A clock has as many bits as a stamp."""
    return clock & _HALF_MASK


@triton.jit
def pack_miss(fetches: tl.tensor, rank: tl.tensor, credit: tl.tensor) -> tl.tensor:
    """What stands in for the slot. An entry that shares another's fetch has no rank or credit."""
    return -(tl.where(fetches, rank * _RANK_UNIT + _FETCHES + credit, 0) + _NOTE_OFFSET)


@triton.jit
def miss_note(slot: tl.tensor) -> tl.tensor:
    """The note that stands in for a slot. It is negative if there is none."""
    return -slot - _NOTE_OFFSET


@triton.jit
def unpack_miss(note: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Whether the entry missed, whether it fetches, and if so its rank and credit."""
    missed, rank, credit = note >= 0, note >> _RANK_SHIFT, note & _CREDIT_MASK
    return missed, missed & (note & _FETCHES > 0), rank, credit


@triton.jit
def tally(valid: tl.tensor, spilled: tl.tensor, fetched: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """How many entries each mask holds."""
    sums = tl.sum(
        valid.to(tl.int64) << _WORD_BITS | spilled.to(tl.int64) << _HALF_BITS | fetched.to(tl.int64)
    )
    return sums >> _WORD_BITS, sums >> _HALF_BITS & _HALF_MASK, sums & _HALF_MASK
