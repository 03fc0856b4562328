"""A rank's copies of remembered conversations, between the engine's pool and the host's."""

from collections.abc import Callable, Sequence

from hisparse.offload.guest.orders import Orders, Stretch
from hisparse.offload.guest.rows import GuestRows
from hisparse.offload.lane import Lane
from hisparse.transport.extents import Extents
from hisparse.transport.mover import copy

# A save's ranges are short, so a call for each would take the CPU longer than they take the link.
_MOST_CALLS = 4


class Copies:
    """Some run beside a step's forward pass, but none outlasts its step.

    `meet` holds each rank's stream until all that share the host pool have come to it.
    """

    def __init__(self, rows: GuestRows, meet: Callable[[], None] = lambda: None) -> None:
        self._rows, self._meet, self._lane = rows, meet, Lane(rows.device)

    def start(self, orders: Orders) -> None:
        """Before the forward pass, and before any import begins."""
        if orders.restores or orders.background_restores or orders.pulls:  # A rank may still be saving.
            self._meet()
        if orders.restores:
            self._restore(orders.restores)
            self._meet()  # The pages may have been given away.
        if orders.background_restores or orders.early_saves:
            with self._lane.fork():
                self._restore(orders.background_restores)
                self._save(orders.early_saves)

    def finish(self, orders: Orders) -> None:
        """After the forward pass and any draft model's."""
        self._lane.join()
        if orders.background_restores:  # The next step may write to their pages.
            self._meet()
        self._save(orders.late_saves)

    def _restore(self, stretches: Sequence[Stretch]) -> None:
        if stretches:
            in_pool, on_host = self._places(stretches)
            with self._rows.meter.restoring():
                copy(on_host, in_pool)
            self._rows.meter.state_bytes_in += in_pool.nbytes

    def _save(self, stretches: Sequence[Stretch]) -> None:
        if stretches and self._rows.writes_host:
            copy(*self._places(stretches), _MOST_CALLS)

    def _places(self, stretches: Sequence[Stretch]) -> tuple[Extents, Extents]:
        in_pool, on_host = [], []
        for blocks, of_history, host_pages, skipped in stretches:
            pool = self._rows.blocks(of_history)
            in_pool.append(Extents.pages(pool, blocks))
            first, end = skipped * pool.shape[1], (skipped + len(blocks)) * pool.shape[1]
            on_host.append(self._rows.host.extents(host_pages).cut(first, end))
        return Extents.join(in_pool), Extents.join(on_host)
