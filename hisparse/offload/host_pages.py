"""Who owns the pages of the host pool."""

import numpy as np

from hisparse.offload.holds import Holds


class HostPages:
    """Which pages of a host pool are in use. Pages are reference-counted.

    A page gets a new name each time it is allocated, by which its rows are known. A name holds no reference.
    """

    def __init__(self, pages: int) -> None:
        self.pages, self._holds = pages, Holds(pages)
        self.references = self._holds.counts
        self._free = bytearray(b"\1") * pages
        self._is_free = np.frombuffer(self._free, dtype=bool)
        self._names = np.arange(pages)  # A name modulo `pages` is its page.
        self._blamed = np.empty(0, dtype=np.int64)  # Names under which a page may have had a wrong row.
        self._allocations = 0

    @property
    def free_pages(self) -> int:
        return self.pages - self._holds.held

    def allocate(self, count: int, rotated: bool = True) -> np.ndarray:
        """The first free run that is long enough, or else the lowest free pages."""
        if not count:
            return np.empty(0, dtype=np.int64)
        first = self._free.find(b"\1" * count)
        # A slice would keep the numbers of all free pages alive for as long as its owner.
        pages = (
            np.arange(first, first + count) if first >= 0 else np.flatnonzero(self._is_free)[:count].copy()
        )
        self._holds.add(pages)
        self._is_free[pages] = False
        self._names[pages] += self.pages
        if not rotated:
            return pages
        # Requests that decode in step would otherwise write a power of two apart. Such addresses
        # collide on their way into host memory, and the writes take a hundred times longer.
        self._allocations += 1
        return np.roll(pages, self._allocations)

    def share(self, pages: np.ndarray) -> np.ndarray:
        assert not self._is_free[pages].any(), "only a page that is held can be shared"
        self._holds.add(pages)
        return pages

    def free(self, pages: np.ndarray) -> np.ndarray:
        """Returns those that had no other holder."""
        self._is_free[freed := self._holds.remove(pages)] = True
        return freed

    def names(self, pages: np.ndarray) -> np.ndarray:
        return self._names[pages]

    def lineage(self, pages: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """The names of the pages, and the `earlier` ones that are blamed or still can be."""
        matter = (self._names[earlier % self.pages] == earlier) | np.isin(earlier, self._blamed)
        return np.union1d(self._names[pages], earlier[matter])

    def blame(self, pages: np.ndarray) -> None:
        self._blamed = np.union1d(self._blamed, self._names[pages])

    def suspects(self, pages: np.ndarray, earlier: np.ndarray) -> bool:
        """Whether any of the pages, or of the `earlier` names, is blamed."""
        return bool(np.isin(np.concatenate([self._names[pages], earlier]), self._blamed).any())
