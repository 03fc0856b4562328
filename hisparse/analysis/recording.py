"""Records the rows that a request selects while an engine generates."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hisparse.analysis.trace import Trace, most_steps
from hisparse.cache.manager import KVManager
from hisparse.engine.sequence import Completion
from hisparse.errors import TraceError
from hisparse.kernels.batch import Tokens


class Recorder:
    """Follows the first request of an engine that has yet to step. Call `collect` after every step.

    It wraps each layer's top-k and passes the result on untouched. It works in fixed buffers on the device,
    so the engine runs the same batches and CUDA graphs as without it.
    """

    def __init__(self, cache: KVManager, request: Completion) -> None:
        layout, device = cache.layout, cache.device
        if not layout.groups:
            raise TraceError(f"no layer of {layout.name} selects rows, so there is nothing to record")
        self._request, self._ratio = request, layout.ratio
        self._most_steps = most_steps(len(layout.groups), layout.top_k)
        self._steps: list[np.ndarray] = []
        self._line: Tensor | None = None
        self._position = torch.tensor(request.prompt_tokens - 1, device=device)
        # A call that holds the wanted token writes a group's second line, and any other call its first.
        self._rows = torch.empty((len(layout.groups), 2, layout.top_k), dtype=torch.int32, device=device)
        for group, rows in zip(layout.groups, self._rows, strict=True):
            layer = cache.layer(group)
            layer.kernels = layer.kernels._replace(top_k=partial(self._top_k, layer.kernels.top_k, rows))

    def collect(self) -> None:
        if len(self._steps) < min(len(self._request.token_ids), self._most_steps):
            self._steps.append(self._rows[:, 1].cpu().numpy().copy())
            self._position += 1

    def trace(self) -> Trace:
        """A step for each new token, up to the limit on a trace's size."""
        rows = (self._request.prompt_tokens + np.arange(len(self._steps))) // self._ratio
        if not rows.any():
            raise TraceError(f"the request selected no row: its first exists after {self._ratio} tokens")
        return Trace(np.stack(self._steps), rows)

    def _top_k(
        self,
        top_k: Callable[..., Tensor],
        out: Tensor,
        scores: Tensor,
        tokens: Tokens,
        ratio: int,
        k: int,
        table: Tensor | None = None,
    ) -> Tensor:
        if self._line is None:  # The first request leads the first batch.
            self._line = tokens.line[0].clone()
        wanted = (tokens.line == self._line) & (tokens.position == self._position)
        found, token = wanted.long().max(0, keepdim=True)
        own_scores = scores.index_select(0, token)
        rows = top_k(own_scores, Tokens(*(field.index_select(0, token) for field in tokens)), ratio, k)
        rank = own_scores.gather(1, rows.clamp_min(0).long()).masked_fill(rows < 0, -torch.inf)
        out.index_copy_(0, found, rows.gather(1, rank.argsort(descending=True, stable=True)))
        return top_k(scores, tokens, ratio, k, table)
