"""A rank's place in an engine that spans several GPUs."""

from dataclasses import dataclass
from typing import NamedTuple


class Ranks(NamedTuple):
    """The ranks under one scheduler. Those of a pipeline stage all hold the same rows."""

    stages: int = 1
    per_stage: int = 1


@dataclass(frozen=True)
class Rank:
    of: Ranks
    stage: int = 0
    index: int = 0  # Within its stage.
    sharers: int = 1  # How many neighbours in a stage lie on one node, and so share a host pool.

    @property
    def share(self) -> int:
        """Its place among them. The first writes the pool."""
        return self.index % self.sharers
