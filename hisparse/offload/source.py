"""What the ledger needs of an engine: its GPU memory."""

from abc import ABC, abstractmethod

import numpy as np


class PageSource(ABC):
    """Hands out pages, and a block for each page of a history. It writes their numbers into `Tables`.

    A block has at least the slot table of its page. A source may move what it has handed out.
    """

    page_bytes: int
    # A source may need a *spill area* while any page is spilled, and have pages there otherwise.
    spill_area_bytes = 0

    @property
    @abstractmethod
    def capacity_bytes(self) -> int:
        """What the ledger's requests hold, and what is free."""

    @property
    @abstractmethod
    def free_bytes(self) -> int:
        """A source may keep a reserve for requests' least needs. This is negative once they draw on it."""

    @property
    def held_bytes(self) -> int:
        return self.capacity_bytes - self.free_bytes

    @abstractmethod
    def block_bytes(self, pages: int) -> int:
        """What the blocks of a request of that many pages take."""

    @abstractmethod
    def take_pages(self, cells: np.ndarray) -> None: ...

    @abstractmethod
    def give_back_pages(self, cells: np.ndarray) -> None: ...

    def leave_pages(self, cells: np.ndarray, names: np.ndarray) -> None:
        """Gives back pages, of which the first have the rows of the named host pages."""
        self.give_back_pages(cells)

    def reclaim_pages(self, cells: np.ndarray, names: np.ndarray) -> np.ndarray:
        """Takes pages, the first for the named host pages. Returns which of them still have their rows."""
        self.take_pages(cells)
        return np.zeros(len(cells), dtype=bool)

    def count_kept(self, names: np.ndarray) -> int:
        """How many of the first named host pages `reclaim_pages` would find."""
        return 0

    @abstractmethod
    def take_blocks(self, cells: np.ndarray) -> None:
        """The cells are the next ones of a request."""

    @abstractmethod
    def give_back_blocks(self, cells: np.ndarray) -> None:
        """The cells are all those of a request."""

    @property
    def spilling(self) -> bool:
        """Whether hot buffers can be used."""
        return True

    @property
    def bytes_to_begin_spilling(self) -> int:
        return 0

    def begin_spilling(self) -> None:  # noqa: B027
        """Clears the spill area of pages."""

    def end_spilling(self) -> None:  # noqa: B027
        """Lets the spill area hold pages again."""
