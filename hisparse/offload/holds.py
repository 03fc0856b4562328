"""Counts who holds each page of a pool, so that no step has to look through all of them."""

import numpy as np


class Holds:
    def __init__(self, pages: int) -> None:
        self.counts = np.zeros(pages, dtype=np.int32)
        self.held = 0  # Pages whose count is not 0.

    def add(self, pages: np.ndarray) -> None:
        """They must all differ."""
        self.held += self.count_unheld(pages)
        self.counts[pages] += 1

    def remove(self, pages: np.ndarray) -> np.ndarray:
        """Returns those that nobody holds now. A page may be named once for each of its holds."""
        np.subtract.at(self.counts, pages, np.int32(1))
        unheld = np.unique(pages[self.counts[pages] == 0])
        self.held -= len(unheld)
        return unheld

    def count_unheld(self, pages: np.ndarray) -> int:
        return len(pages) - int(np.count_nonzero(self.counts[pages]))
