"""Turns logits into tokens."""

import torch
from torch import Tensor

from hisparse.engine.sequence import Sequence

NO_TOKEN = -1


def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """One token for each line of `logits`, or NO_TOKEN where the best logit is NaN or infinite.

    Each draw is one number from the sequence's own generator, so it does not depend on the batch.
    """
    best, tokens = logits.max(1)
    if drawn := {index: s for index, s in enumerate(sequences) if s.sampling.temperature}:
        choices = [(s.sampling.temperature, s.sampling.top_p, s.draw) for s in drawn.values()]
        columns = torch.tensor(choices, dtype=torch.float64, device=logits.device)
        temperature, top_p, uniform = columns.split(1, dim=1)
        ordered, order = logits[list(drawn)].sort(descending=True, stable=True)
        cumulative = ((ordered - ordered[:, :1]) / temperature).softmax(1).cumsum(1)
        # The nucleus ends with the token that brings the sum to top_p.
        last = (cumulative < top_p).sum(1, keepdim=True).clamp_max(logits.shape[1] - 1)
        place = (cumulative <= uniform * cumulative.gather(1, last)).sum(1, keepdim=True).minimum(last)
        tokens[list(drawn)] = order.gather(1, place)[:, 0]
    return torch.where(best.isfinite(), tokens, NO_TOKEN).tolist()
