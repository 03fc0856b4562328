"""Turns logits into tokens. Biases, penalties and filters apply in transformers' order."""

import dataclasses
import math

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from hisparse.engine.sequence import NO_TOKEN, Pick, Sequence

_Changes = dict[int, tuple[np.ndarray, np.ndarray]]  # By line: tokens and numbers. A repeat counts once.


def sample(logits: Tensor, sequences: list[Sequence]) -> list[Pick]:
    """One token for each line of `logits`, or NO_TOKEN where the best logit is NaN or infinite.

    Each draw is one number from the sequence's own generator, so it does not depend on the batch.
    """
    scores = _adjusted(logits, {line: s for line, s in enumerate(sequences) if s.adjusts_logits})
    best, tokens = scores.max(1)
    if drawn := {line: s for line, s in enumerate(sequences) if s.sampling.temperature}:
        tokens[list(drawn)] = _draw(scores[list(drawn)], list(drawn.values()))
    picks = [Pick(token) for token in torch.where(best.isfinite(), tokens, NO_TOKEN).tolist()]
    if asked := {line: n for line, s in enumerate(sequences) if (n := s.sampling.logprobs) is not None}:
        logprobs = logits[list(asked)].float().log_softmax(1)
        own = logprobs.gather(1, tokens[list(asked), None])[:, 0].tolist()
        values, ids = (part.tolist() for part in logprobs.topk(min(max(asked.values()), logits.shape[1])))
        for place, (line, count) in enumerate(asked.items()):
            likeliest, token = dict(zip(ids[place][:count], values[place], strict=False)), picks[line].token
            picks[line] = Pick(token, likeliest | {token: own[place]})
    return picks


def sample_both_ways(logits: Tensor, sequence: Sequence) -> Pick:
    """An export's token from its line of logits, without and with `min_tokens`."""
    twins = [
        dataclasses.replace(sequence, sampling=structs.replace(sequence.sampling, min_tokens=n))
        for n in (0, 1)
    ]
    for twin in twins:
        twin.draw = sequence.draw
    free, unending = sample(logits.repeat(2, 1), twins)
    if free.token == unending.token or NO_TOKEN in (free.token, unending.token):
        return free
    return Pick(free.token, free.logprobs and free.logprobs | (unending.logprobs or {}), unending.token)


def _draw(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    size = scores.shape[1]
    choices = [
        (
            s.sampling.temperature,
            min(s.sampling.top_k or size, size),
            s.sampling.top_p,
            s.sampling.min_p,
            s.draw,
        )
        for s in sequences
    ]
    columns = torch.tensor(choices, dtype=torch.float64, device=scores.device)
    temperature, top_k, top_p, min_p, uniform = columns.split(1, dim=1)
    ordered, order = scores.sort(descending=True, stable=True)
    tempered = (ordered - ordered[:, :1]) / temperature
    tempered.masked_fill_(ordered < ordered.gather(1, top_k.long() - 1), -math.inf)
    cumulative = tempered.softmax(1).cumsum(1)
    # The nucleus ends with the token that brings the sum to top_p.
    last = (cumulative < top_p).sum(1, keepdim=True)
    likely = ((tempered >= min_p.log()) & tempered.isfinite()).sum(1, keepdim=True)
    last = last.minimum(likely - 1).clamp_min(0)
    place = (cumulative <= uniform * cumulative.gather(1, last)).sum(1, keepdim=True).minimum(last)
    return order.gather(1, place)[:, 0]


def _adjusted(logits: Tensor, sequences: dict[int, Sequence]) -> Tensor:
    if not sequences:
        return logits
    biases, repeats, penalties, bans = (_Changes() for _ in range(4))
    for line, sequence in sequences.items():
        sampling = sequence.sampling
        if bias := sampling.logit_bias:
            biases[line] = np.fromiter(bias, np.int64), np.fromiter(bias.values(), float)
        written = np.fromiter(sequence.counts, np.int64)
        if sampling.repetition_penalty != 1:
            seen = np.concatenate([sequence.prompt_ids, written])
            repeats[line] = seen, np.full(len(seen), sampling.repetition_penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.fromiter(sequence.counts.values(), float)
            penalties[line] = written, sampling.frequency_penalty * counts + sampling.presence_penalty
        if banned := sequence.banned():
            bans[line] = np.fromiter(banned, np.int64), np.full(len(banned), math.inf)
    scores = logits.to(torch.float32, copy=True)
    for changes, apply in ((biases, torch.add), (repeats, _damp), (penalties, torch.sub), (bans, torch.sub)):
        if changes:
            tokens, numbers = zip(*changes.values(), strict=True)
            lines = np.repeat(list(changes), list(map(len, tokens)))
            at = tuple(torch.from_numpy(np.stack([lines, np.concatenate(tokens)])).to(scores.device))
            scores[at] = apply(scores[at], torch.from_numpy(np.concatenate(numbers)).to(scores))
    return scores


def _damp(scores: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(scores < 0, scores * penalty, scores / penalty)
