"""The one message from the part that decides to the parts that move rows."""

import numpy as np
from msgspec import Struct


class Placement(Struct, frozen=True):
    """What the ledger has changed since its last one. Every rank must apply each, in order."""

    cells: np.ndarray  # Of the page tables, and their new values.
    values: np.ndarray
    resident: dict[int, int]  # By line: how many of the request's first pages are on the GPU.
    emptied_lines: np.ndarray  # Those that have a new hot buffer, and their requests' blocks.
    emptied_blocks: np.ndarray
    host_pages: np.ndarray  # To be copied to `device_pages`.
    device_pages: np.ndarray
