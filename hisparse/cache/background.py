"""Copies of blocks and state, between a request and a snapshot, that run beside the current stream."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from hisparse.offload.lane import Lane
from hisparse.offload.request import Request, Snapshot


class Background:
    """Whatever would use or free an end of such a copy waits for it first. Only the stream waits."""

    def __init__(self, device: torch.device) -> None:
        self._lane = Lane(device)
        self.ends: set[Request | Snapshot] = set()

    @contextmanager
    def fork(self, request: Request, snapshot: Snapshot) -> Iterator[None]:
        self.ends |= {request, snapshot}
        with self._lane.fork():
            yield

    def wait_for(self, ends: Iterable[Request | Snapshot]) -> None:
        if self.ends and not self.ends.isdisjoint(ends):
            self.join()

    def join(self) -> None:
        self._lane.join()
        self.ends.clear()
