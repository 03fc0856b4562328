"""The one message from the part that decides to the parts that move rows."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct


class Fill(NamedTuple):
    """Copies into one request's resident pages. Each array is [2, pages]: the sources, and their targets."""

    from_host: np.ndarray
    from_device: np.ndarray


class Placement(Struct, frozen=True):
    """What the ledger has changed since its last one. Every rank must apply each, in order."""

    cells: np.ndarray  # Of the page tables, and their new values.
    values: np.ndarray
    resident: dict[int, int]  # By line: how many of the request's first pages are on the GPU.
    emptied_lines: np.ndarray  # Those whose banks have a new user.
    emptied_blocks: np.ndarray  # Of the requests that have a new hot buffer.
    fills: list[Fill]  # One may read the pages of an earlier one.
