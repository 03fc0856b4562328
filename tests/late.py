"""Has copies in the background run as late as they may, on any device."""

import contextlib

from hisparse.cache import snapshots
from hisparse.transport.mover import copy


class LateLane:
    def __init__(self):
        self._forked, self.held = False, []

    @contextlib.contextmanager
    def fork(self):
        self._forked = True
        yield
        self._forked = False

    def copy(self, *ends):
        self.held.append(ends) if self._forked else copy(*ends)

    def join(self):
        while self.held:
            copy(*self.held.pop(0))


def resume_in_background(cache, monkeypatch, late=True):
    """Whatever the size. Returns the copies that wait. Without `late`, a GPU has its real stream."""
    monkeypatch.setattr(snapshots, "BACKGROUND_BYTES", 0)
    lane = LateLane()
    if late:
        monkeypatch.setattr(snapshots, "copy", lane.copy)
        monkeypatch.setattr(cache.pools.background, "_lane", lane)
    return lane.held
