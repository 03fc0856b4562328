"""The order in which hot rows are evicted, in torch and inside kernels.

Every slot has an age that grows by 2 a step, and the oldest goes first; equally old slots go lowest
first. A selection sets a row's age to `SELECTED_AGE` less a quarter of a *credit*, which is all that
policies differ in:

- LRU: 4 for a hit and 0 for a fetch, so that a step's hits outlive its fetches.
- Decayed count: 96 times the logarithm of how often the row has been selected, each time weighing about 2%
  less with every step. Clock plus credit is kept with the row as a 16-bit *stamp*, which outlives eviction.
  So a count is remembered for long, but doubling it is worth only 8 steps of recency.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

SELECTED_AGE, STEP_AGE = 100, 2
FREE_AGE = 1023  # A free slot is older than any row.
CREDIT_SHIFT = 2  # From a credit to an age.
_MOST_CREDIT = 384  # Selection at every step settles below this, so a stamp further ahead has wrapped round.
_FREE, _MOST = tl.constexpr(FREE_AGE), tl.constexpr(_MOST_CREDIT)


def decayed_credit(stamp: Tensor, clock: Tensor) -> Tensor:
    """The credit after one more selection: log(1 + count), from log(count), by a parabola in integers."""
    left = (stamp - clock + 0x8000 & 0xFFFF) - 0x8000
    credit = left.clamp_min(0) + (_MOST_CREDIT - left.abs()).clamp_min(0).square() // (6 * _MOST_CREDIT)
    return credit.masked_fill_(left > _MOST_CREDIT, 0)


@triton.jit
def load_credit(stamp: tl.tensor, clock: tl.tensor) -> tl.tensor:
    """`decayed_credit` in a kernel."""
    left = (stamp - clock + 0x8000 & 0xFFFF) - 0x8000
    near = tl.maximum(-tl.abs(left) + _MOST, 0)
    return tl.where(left > _MOST, 0, tl.maximum(left, 0) + near * near // (6 * _MOST))


@triton.jit
def _threshold(age: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The age of the `wanted`-th oldest slot, and how many slots of just that age must go.

    Ages have 10 bits, so two 32-bin histograms find it. A negative age takes no part.
    """
    bins = tl.arange(0, 32)
    coarse = tl.histogram(age >> 5, 32, mask=age >= 0)
    high = tl.max(tl.where(tl.cumsum(coarse, 0, reverse=True) >= wanted, bins, 0))
    wanted -= tl.sum(tl.where(bins > high, coarse, 0))
    fine = tl.histogram(age & 31, 32, mask=age >> 5 == high)
    low = tl.max(tl.where(tl.cumsum(fine, 0, reverse=True) >= wanted, bins, 0))
    return high * 32 + low, wanted - tl.sum(tl.where(bins > low, fine, 0))


@triton.jit
def list_victims(
    slot: tl.tensor,
    stored: tl.tensor,
    position: tl.tensor,
    victims: tl.tensor,
    wanted: tl.tensor,
    first_new_row: tl.tensor,
    TICK: tl.constexpr,
) -> tl.tensor:
    """Lists `wanted` slots in `victims`, and returns the new ages. A hit has `stored` its own, inverted."""
    older = tl.minimum(stored + TICK, _FREE - 1)
    # A row of this step goes last: the later layers of its group have yet to write it.
    age = tl.where(position < 0, _FREE, tl.where(position >= first_new_row, 0, older))
    age = tl.where(stored < 0, -1, age)
    threshold, ties = _threshold(age, wanted)
    # One scan serves both counts, which are below 2^16.
    ranks = tl.cumsum((age > threshold).to(tl.int32) * 65536 + (age == threshold).to(tl.int32), 0)
    evicted = (age > threshold) | ((age == threshold) & ((ranks & 0xFFFF) <= ties))
    tl.store(victims + (ranks >> 16) + tl.minimum(ranks & 0xFFFF, ties) - 1, slot, evicted)
    return tl.where(stored < 0, ~stored, older)


def choose_victims(
    ages: Tensor, positions: Tensor, wanted: Tensor, first_new_row: Tensor, tick: int
) -> tuple[Tensor, Tensor]:
    """`list_victims` over the last axis: a mask of the victims, and the new ages."""
    older = (ages + tick).clamp_max_(FREE_AGE - 1)
    age = older.masked_fill(positions >= first_new_row, 0).masked_fill_(positions < 0, FREE_AGE)
    hit = ages < 0
    oldest = age.masked_fill_(hit, -1).argsort(descending=True, stable=True)
    goes = torch.arange(ages.shape[-1], device=ages.device) < wanted
    return torch.empty_like(goes).scatter_(-1, oldest, goes), torch.where(hit, ~ages, older)
