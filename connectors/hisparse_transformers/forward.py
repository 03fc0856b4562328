"""The model's forward pass during `generate`: padding is dropped, and long prompts are cut into steps."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import MoeModelOutputWithPast

from hisparse.errors import RequestError
from hisparse_transformers.stage import Stage


class PackedForward:
    """Takes the place of `DeepseekV4Model.forward`. It returns only each request's last hidden state."""

    def __init__(self, stock: Callable[..., Any], stages: list[Stage], step_tokens: int) -> None:
        self._stock, self._stages, self._step_tokens = stock, stages, step_tokens

    def __call__(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **unused: Any
    ) -> MoeModelOutputWithPast:
        requests, width = input_ids.shape
        packed, counts = input_ids.flatten(), [width] * requests
        if attention_mask is not None:
            real = attention_mask[:, -width:].bool().to(input_ids.device)
            packed, counts = input_ids[real], real.sum(1).tolist()
        if not all(counts):
            raise RequestError(f"prompt {counts.index(0)} is all padding")
        last: dict[int, Tensor] = {}
        for tokens, step in _steps(counts, self._step_tokens):
            for stage in self._stages:
                stage.begin_step(step)
            ids = packed[None, tokens]
            # The stand-ins need no mask and no positions. Given a dictionary, the model builds no mask.
            hidden = self._stock(
                input_ids=ids,
                attention_mask={"sliding_attention": None},
                position_ids=torch.zeros_like(ids[:, :1]),
                use_cache=False,
            ).last_hidden_state[0]
            last |= zip(step, hidden[[end - 1 for end in accumulate(step.values())]], strict=True)
        states: Any = torch.stack([last[request] for request in range(requests)])[:, None]
        return MoeModelOutputWithPast(last_hidden_state=states)


def _steps(counts: list[int], limit: int) -> Iterator[tuple[slice, dict[int, int]]]:
    """Cuts the packed tokens every `limit`, and says how many each request has in each cut."""
    ends = list(accumulate(counts))
    limit = max(limit, len(counts))  # A decode batch stays whole.
    for first in range(0, ends[-1], limit):
        taken = (min(end, first + limit) - max(end - n, first) for end, n in zip(ends, counts, strict=True))
        yield slice(first, first + limit), {request: n for request, n in enumerate(taken) if n > 0}
