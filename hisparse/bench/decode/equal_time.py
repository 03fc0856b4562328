"""What offload gives if a token may take no longer than it does without."""

from collections.abc import Sequence

from hisparse.results.decode import DecodePoint, EqualTime


def at_equal_time(resident: DecodePoint, offloaded: Sequence[DecodePoint]) -> EqualTime | None:
    """`offloaded` is in order of batch. Its batches lie far apart, so steps between two are interpolated."""
    limit = resident.step.median
    within = [place for place, point in enumerate(offloaded) if point.step.median <= limit]
    if not within:
        return None
    last, *slower = offloaded[within[-1] :]
    batch, step = last.batch, last.step.median
    if slower:
        per_request = (slower[0].step.median - step) / (slower[0].batch - batch)
        more = int((limit - step) / per_request)
        batch, step = batch + more, step + more * per_request
    rate = 1e6 * batch / step
    return EqualTime(batch=batch, tokens_per_second=rate, speedup=rate / resident.tokens_per_second)
