"""How long work reports its progress."""

from collections.abc import Callable, Iterable

Track = Callable[[range, str], Iterable[int]]  # Yields the range's numbers, and shows them under a label.


def silent(steps: range, label: str) -> Iterable[int]:
    return steps
