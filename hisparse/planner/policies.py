"""Eviction policies. Each gives a row a *worth* when it is accessed; the rows of least worth are evicted.

No worth depends on the size of the hot buffer, so a series is rated once for all sizes.
"""

from typing import NamedTuple

import numpy as np
import torch

from hisparse.kernels.rows.eviction import CREDIT_SHIFT, decayed_credit
from hisparse.planner.accesses import Series

_TICK = 2  # What the kernel's clock gains with each selection.
_STAMPS = 1 << 16  # Its stamps wrap round here.


class Worths(NamedTuple):
    by_access: list[np.ndarray]  # One for each of the access's cells.
    hit_bonus: int = 0  # Added if the row was hot already.


def decayed(series: Series) -> Worths:
    """The clock, plus a share of a credit that grows with how far the row's last stamp is ahead of it."""
    credit_by_lead = decayed_credit(torch.arange(_STAMPS), torch.tensor(0)).numpy()
    stamps, worths, clock = np.zeros(series.cells, np.int32), [], 0
    for access in series.accesses:
        credit = credit_by_lead[(stamps[access.cells] - clock) & (_STAMPS - 1)]
        stamps[access.cells] = clock + credit
        # An appended row has aged by a tick when its step selects.
        worths.append(clock + (credit >> CREDIT_SHIFT) - (0 if access.selects else _TICK))
        if access.selects and len(access.cells):
            clock += _TICK
    return Worths(worths)


def lru(series: Series) -> Worths:
    """Later is worth more. Within a step, appended rows rank lowest, then fetches, then hits."""
    return Worths(
        [np.broadcast_to(_TICK * (a.step + a.selects), a.cells.shape) for a in series.accesses], hit_bonus=1
    )


def belady(series: Series) -> Worths:
    """The sooner a row is selected again, the more it is worth."""
    never = series.steps
    next_selection, worths = np.full(series.cells, never, np.int32), []
    for access in reversed(series.accesses):
        worths.append(-next_selection[access.cells])
        if access.selects:
            next_selection[access.cells] = access.step
    return Worths(worths[::-1])
