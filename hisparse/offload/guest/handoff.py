"""A scheduler's end of prefill/decode: its offers and their tickets, and the tickets that it was sent."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from hisparse.offload.guest.orders import Cargo, Orders, Report
from hisparse.offload.guest.ranks import Ranks
from hisparse.transport.settings import TransferSettings
from hisparse.transport.wire import Ticket


class _Params(msgspec.Struct):
    """What a prefill server's reply carries to the decode server, by way of a client."""

    hisparse_version: Literal[1]
    hisparse_tickets: list[Ticket]


@dataclass
class _Offer:
    release: Callable[[], None]
    tickets: list[Any]  # By reader.
    readers_done: int = 0


class Offers:
    """Each offer has a ticket for every one of `readers`, the ranks of a decode server."""

    def __init__(self, readers: Ranks) -> None:
        self._readers, self._numbers = readers.stages * readers.per_stage, itertools.count()
        self._open: dict[int, _Offer] = {}
        self._latest: dict[str, int] = {}
        self._revoked: list[int] = []

    @property
    def any_open(self) -> bool:
        return bool(self._open)

    def was_made(self, request: str) -> bool:
        return request in self._latest

    def make(self, request: str, cargo: Cargo, release: Callable[[], None], orders: Orders) -> None:
        """`release` is called once every reader is done with the cargo."""
        number = self._latest[request] = next(self._numbers)
        self._open[number], orders.offers[number] = _Offer(release, [None] * self._readers), cargo

    def add_revocations(self, orders: Orders) -> None:
        orders.revoked, self._revoked = self._revoked, []

    def finish(self, request: str, completed: bool) -> dict[str, Any] | None:
        """The parameters for a decode server. A request that was not completed has its offer revoked."""
        if (number := self._latest.pop(request, None)) not in self._open:
            return None
        if not completed:
            self._revoked.append(number)
            return None
        # The ranks' tickets may come with this same step. `hear` fills the list before the reply is sent.
        return {"hisparse_version": 1, "hisparse_tickets": self._open[number].tickets}

    def hear(self, report: Report) -> None:
        for number, reader, ticket in report.tickets:
            self._open[number].tickets[reader] = msgspec.to_builtins(ticket)
        for number in report.ended:
            self._open[number].readers_done += 1
            if self._open[number].readers_done == self._readers:
                self._open.pop(number).release()


class Tickets:
    """A ticket is used once. After a failure or a preemption the request is computed where it is."""

    def __init__(self, ranks: Ranks, settings: TransferSettings) -> None:
        self._ranks, self._settings = ranks, settings
        self._tickets: dict[str, list[Ticket]] = {}
        self._new: list[list[Ticket]] = []
        self._pulls: list[tuple[str, list[Ticket], Cargo | None]] = []

    def __contains__(self, request: str) -> bool:
        return request in self._tickets

    def accept(self, request: str, params: object) -> None:
        """Raises a ValueError that says why the parameters cannot be used."""
        tickets = msgspec.convert(params, _Params).hisparse_tickets
        stages, per_stage = self._ranks
        if len(tickets) % stages or len(tickets) < stages * per_stage:
            raise ValueError(
                f"{len(tickets)} tickets do not serve {stages} x {per_stage} ranks: give both servers the "
                f"same pipeline stages, and the prefill server a decode_ranks of {per_stage}"
            )
        if refused := [ticket.host for ticket in tickets if not self._settings.allows(ticket.host)]:
            raise ValueError(f"{refused[0]!r} is not among the allowed peers")
        self._tickets[request] = tickets
        self._new.append(tickets)

    def use(self, request: str, cargo: Cargo | None) -> None:
        """Without a cargo, the prefill server is only told that it need not keep its offer."""
        if tickets := self._tickets.pop(request, None):
            self._pulls.append((request, tickets, cargo))

    def add_pulls(self, orders: Orders) -> None:
        orders.waiting, self._new = self._new, []
        orders.pulls, self._pulls = self._pulls, []
