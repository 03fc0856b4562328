"""Expert routing in one pass: scores, the choice of experts, and their weights.

Scores are kept as logarithms, so the weights still sum to the scale when every score underflows.
"""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hisparse.kernels.rows.chain import await_previous, chaining
from hisparse.units import next_power_of_two

Scoring = Literal["sqrtsoftplus", "sigmoid", "softmax"]
_LIMIT = 1e30  # Infinite logits are clamped to this, and NaN counts as its negative.
_LIMIT_CONSTANT = tl.constexpr(_LIMIT)


class Router(NamedTuple):
    """Experts come from `table` [vocabulary, choices] if there is one, else from the best score + `bias`."""

    scoring: Scoring
    choices: int
    scale: float
    bias: Tensor | None
    table: Tensor | None


@triton.jit
def _log_scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "softmax":
        shifted = logits - tl.max(logits)
        result = shifted - tl.log(tl.sum(tl.exp(shifted)))
    else:
        # log(1 + small) by the series of 2 atanh(z), which keeps its precision as `small` vanishes.
        small = tl.exp(-tl.abs(logits))
        z = small / (2 + small)
        series = tl.zeros_like(z)
        for power in tl.static_range(15, 0, -2):
            series = series * z * z + 2 / power
        if SCORING == "sigmoid":
            result = tl.minimum(logits, 0.0) - z * series
        else:
            softplus = tl.maximum(tl.maximum(logits, 0.0) + z * series, 1e-30)
            result = 0.5 * tl.where(logits < -20, logits, tl.log(softplus))
    return result


@triton.jit
def _route_kernel(
    all_logits: tl.tensor,
    token_ids: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    out_experts: tl.tensor,
    out_weights: tl.tensor,
    scale: float,
    SCORING: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    expert, choice = tl.arange(0, EXPERT_BLOCK), tl.arange(0, CHOICE_BLOCK)
    logits = tl.load(all_logits + token * EXPERTS + expert, expert < EXPERTS, 0.0)
    logits = tl.where(logits > -_LIMIT_CONSTANT, tl.minimum(logits, _LIMIT_CONSTANT), -_LIMIT_CONSTANT)
    logs = _log_scores(tl.where(expert < EXPERTS, logits, -2 * _LIMIT_CONSTANT), SCORING)
    if table is not None:
        chosen = tl.load(
            table + tl.load(token_ids + token).to(tl.int64) * CHOICES + choice, choice < CHOICES, 0
        )
    else:
        ranked = tl.exp(logs) + tl.load(bias + expert, expert < EXPERTS, float("-inf"))
        chosen = tl.zeros((CHOICE_BLOCK,), tl.int32)
        for place in range(CHOICES):
            best = tl.minimum(tl.argmax(ranked, 0, tie_break_left=True), EXPERTS - 1)
            chosen = tl.where(choice == place, best, chosen)
            ranked = tl.where(expert == best, float("-inf"), ranked)
    picked = tl.sum(tl.where(chosen[:, None] == expert[None, :], logs[None, :], 0.0), 1)
    picked = tl.where(choice < CHOICES, picked, float("-inf"))
    weights = tl.exp(picked - tl.max(picked))
    tl.store(out_experts + token * CHOICES + choice, chosen, choice < CHOICES)
    tl.store(out_weights + token * CHOICES + choice, weights / tl.sum(weights) * scale, choice < CHOICES)


def route_triton(logits: Tensor, token_ids: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """From float32 `logits` [tokens, experts] to int32 experts and float32 weights, [tokens, choices].

    Ties go to the lowest expert. The weights are the unbiased scores, normalised and scaled.
    """
    tokens, count = logits.shape
    weights = logits.new_empty((tokens, router.choices))
    experts = torch.empty_like(weights, dtype=torch.int32)
    _route_kernel[(tokens,)](
        logits.contiguous(),
        token_ids,
        router.bias,
        router.table,
        experts,
        weights,
        router.scale,
        SCORING=router.scoring,
        EXPERTS=count,
        CHOICES=router.choices,
        EXPERT_BLOCK=next_power_of_two(count),
        CHOICE_BLOCK=next_power_of_two(router.choices),
        num_warps=1 if count <= 512 else 4,
        **chaining(logits),
    )
    return experts, weights


def route_torch(logits: Tensor, token_ids: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    logits = logits.nan_to_num(-_LIMIT).clamp(-_LIMIT, _LIMIT)
    if router.scoring == "softmax":
        logs = logits.log_softmax(1)
    elif router.scoring == "sigmoid":
        logs = F.logsigmoid(logits)
    else:
        logs = 0.5 * torch.where(logits < -20, logits, F.softplus(logits).log())
    if router.table is not None:
        experts = router.table[token_ids].long()
    else:
        assert router.bias is not None
        experts = (logs.exp() + router.bias).argsort(dim=1, descending=True, stable=True)[:, : router.choices]
    return experts.int(), logs.gather(1, experts).softmax(1) * router.scale
