"""Gives a rank's misses to the requests that had them, without waiting for a step that still runs."""

from collections import Counter, deque
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from hisparse.kernels.rows.resolve import COUNTERS
from hisparse.offload.guest.orders import Member


class Misses:
    def __init__(self, counters: Tensor) -> None:
        self._counters = counters[..., COUNTERS.index("misses")]
        self._seen = self._counters.sum(0).cpu()
        self._steps: deque[tuple[Mapping[str, Member], Tensor, torch.cuda.Event | None]] = deque()

    def after_step(self, members: Mapping[str, Member]) -> None:
        by_line = self._counters.sum(0).to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if self._counters.is_cuda else None
        self._steps.append((members, by_line, arrived))

    def take(self, finished: Collection[str]) -> Counter[str]:
        """Those that have arrived since the last call, and the last of the `finished` requests."""
        found: Counter[str] = Counter()
        while self._steps:
            members, by_line, arrived = self._steps[0]
            if arrived and not arrived.query():
                if not any(name in later for later, *_ in self._steps for name in finished):
                    break
                arrived.synchronize()
            self._steps.popleft()
            new, self._seen = (by_line - self._seen).tolist(), by_line
            found.update({name: new[member.line] for name, member in members.items() if new[member.line]})
        return found
