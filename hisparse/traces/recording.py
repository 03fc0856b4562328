"""Records the rows that a request selects while an engine generates."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from hisparse.cache.manager import KVManager
from hisparse.engine.sequence import Completion
from hisparse.errors import TraceError
from hisparse.kernels.rows.batch import Tokens
from hisparse.traces.trace import Trace, most_steps


class Recorder:
    """Follows the first request of an engine that has yet to step. Call `collect` after every step.

    It wraps each layer's top-k, and passes the result on untouched. The wanted token's scores are copied to
    the CPU and ranked there, which waits for the device: the engine's CUDA graphs must be off.
    """

    def __init__(self, cache: KVManager, request: Completion) -> None:
        layout = cache.layout
        if not layout.groups:
            raise TraceError(f"no layer of {layout.name} selects rows, so there is nothing to record")
        self._request, self._ratio = request, layout.ratio
        self._most_steps = most_steps(len(layout.groups), layout.top_k)
        self._steps: list[np.ndarray] = []
        self._line: int | None = None
        self._rows = np.empty((len(layout.groups), layout.top_k), np.int32)
        for group, rows in zip(layout.groups, self._rows, strict=True):
            layer = cache.layer(group)
            layer.kernels = layer.kernels._replace(top_k=partial(self._top_k, layer.kernels.top_k, rows))

    def collect(self) -> None:
        if len(self._steps) < min(len(self._request.token_ids), self._most_steps):
            self._steps.append(self._rows.copy())

    def trace(self) -> Trace:
        """A step for each new token, up to the limit on a trace's size."""
        rows = (self._request.prompt_tokens + np.arange(len(self._steps))) // self._ratio
        if not rows.any():
            raise TraceError(f"the request selected no row: its first exists after {self._ratio} tokens")
        return Trace(np.stack(self._steps), rows)

    def _top_k(
        self,
        top_k: Callable[..., Tensor],
        out: np.ndarray,
        scores: Tensor,
        tokens: Tokens,
        ratio: int,
        k: int,
        table: Tensor | None = None,
    ) -> Tensor:
        # These copies run on the stream that made the scores, so they come after them.
        lines, positions = tokens.line.tolist(), tokens.position.tolist()
        if self._line is None:  # The first request leads the first batch.
            self._line = lines[0]
        position, held = (
            self._request.prompt_tokens - 1 + len(self._steps),
            list(zip(lines, positions, strict=True)),
        )
        if (self._line, position) in held:
            visible = scores[held.index((self._line, position)), : (position + 1) // ratio].cpu().numpy()
            best = np.argsort(-visible, kind="stable")[:k]  # As in top-k, ties go to the lowest row.
            out[: len(best)], out[len(best) :] = best, -1
        return top_k(scores, tokens, ratio, k, table)
