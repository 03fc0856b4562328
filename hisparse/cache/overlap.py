"""How a decode batch is cut so that its fetch hides behind other work.

One micro-batch's misses cross the link while the next one's keys are scored. In a large batch, the last
one's cross it while the others attend. The cuts follow from the batch's size alone, never from where rows
lie, so attention gets the same calls, and gives the same bits, whether or not anything is fetched.
"""

from hisparse.units import ceil_div, round_up

MOST_MICRO_BATCHES = 3
_LEAST_REQUESTS = 32  # Below this, a further launch costs more than it hides.
_LARGE_BATCH = 132  # More than one wave of attention on Hopper, so a second launch costs nothing.
_LATE_REQUESTS = 64
_ALIGNMENT = 4  # Whole vectors of each field of a step, so that all micro-batches share their kernels.


def micro_batches(requests: int) -> list[list[slice]]:
    """The micro-batches, grouped into the parts that attention reads."""
    early = round_up(requests - _LATE_REQUESTS, _ALIGNMENT) if requests > _LARGE_BATCH else requests
    size = round_up(ceil_div(early, min(ceil_div(early, _LEAST_REQUESTS), 2)), _ALIGNMENT)
    first = [slice(start, min(start + size, early)) for start in range(0, early, size)]
    return [first, [slice(early, requests)]] if early < requests else [first]
