"""The decode-batch predicate: the one place that picks a batch's read path."""

from collections.abc import Iterable


def is_decode_batch(token_counts: Iterable[int], max_queries: int = 1) -> bool:
    """Whether no request of a batch brings more than `max_queries` tokens.

    Such a batch reads through the hot buffers and can replay as a CUDA graph. In any other, the
    prompts read through staging.
    """
    return max(token_counts, default=0) <= max_queries
