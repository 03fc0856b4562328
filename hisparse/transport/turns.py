"""Lets one READ from each peer be in flight.

A frozen peer then cannot trap the whole ring. And a READ that fails, for which NIXL drops the peer, takes
no other with it.
"""

import threading

from hisparse.transport.deadline import Deadline


class Turns:
    """Safe to use from several threads."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._changed = threading.Condition()

    def take(self, peer: str, deadline: Deadline) -> None:
        with self._changed:
            while peer in self._taken:
                self._changed.wait(deadline.slice("another READ from the peer"))
            self._taken.add(peer)

    def give(self, peer: str) -> None:
        with self._changed:
            self._taken.remove(peer)
            self._changed.notify_all()
