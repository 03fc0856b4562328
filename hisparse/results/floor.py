"""The fastest that a device allows, and how far each part of a step is from that."""

from msgspec import Struct


class Ceilings(Struct, frozen=True):
    bytes_per_second: float  # The better of a large copy, with both directions counted, and a read.
    operations_per_second: float  # Of a large product in the model's type.


class Part(Struct, frozen=True):
    """Its floor is the larger of its bytes over the bandwidth and its operations over the rate."""

    name: str
    microseconds: float
    floor_microseconds: float
    bytes: int
    operations: int
