"""Turns logits into tokens."""

import torch
from torch import Tensor

from hisparse.engine.sequence import Sequence


def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """One token for each line of `logits`.

    Each draw is one number from the sequence's own generator, so it does not depend on the batch.
    """
    tokens = logits.argmax(1)
    if drawn := [index for index, sequence in enumerate(sequences) if sequence.sampling.temperature]:
        choices = [
            (s.sampling.temperature, s.sampling.top_p, s.random.random())
            for s in map(sequences.__getitem__, drawn)
        ]
        temperature, top_p, uniform = torch.tensor(choices, dtype=torch.float64, device=logits.device).T[
            ..., None
        ]
        ordered, order = logits[drawn].sort(descending=True, stable=True)
        cumulative = ((ordered - ordered[:, :1]) / temperature).softmax(1).cumsum(1)
        # The nucleus ends with the token that brings the sum to top_p.
        last = (cumulative < top_p).sum(1, keepdim=True).clamp_max(logits.shape[1] - 1)
        place = (cumulative <= uniform * cumulative.gather(1, last)).sum(1, keepdim=True).minimum(last)
        tokens[drawn] = order.gather(1, place)[:, 0]
    return tokens.tolist()
