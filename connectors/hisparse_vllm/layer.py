"""What the worker knows of an offloaded attention layer, whatever its model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hisparse.offload.guest.orders import Member
from hisparse.offload.guest.rows import GuestRows, Lengths
from hisparse.offload.guest.transfers import Transfers
from hisparse.traces.guest import GuestRecorder


class Shared(NamedTuple):
    """Among the offloaded layers of a rank."""

    rows: GuestRows
    transfers: Transfers
    recorder: GuestRecorder | None


class OffloadedLayer:
    """It shares the block table of an indexer's keys, so vLLM gives it no bytes of its own."""

    shared: Shared
    index: int
    indexer: Any

    def step_of(self, metadata: dict[str, Any], members: Sequence[Member]) -> tuple[int, Lengths]:
        """How many of the step's requests read as decodes, and the lengths of all."""
        raise NotImplementedError


def altered(original: object, **attributes: object) -> Any:
    """A shallow copy of an object without slots. `copy.copy` would slow every step that has a prompt."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **attributes)
    return twin


def mix_in(instance: Any, mixin: type) -> None:
    instance.__class__ = type(f"Offloaded{type(instance).__name__}", (mixin, type(instance)), {})
