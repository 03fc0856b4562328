"""A rank's end of prefill/decode: the engine's blocks and our host pages, through the NIXL staging."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator, Mapping
from itertools import chain, repeat

import torch
from msgspec import structs
from torch import Tensor

from hisparse.errors import HisparseError
from hisparse.offload.guest.orders import Cargo, Orders
from hisparse.offload.guest.ranks import Rank
from hisparse.offload.guest.rows import GuestRows
from hisparse.transport.exporter import Exporter
from hisparse.transport.extents import Extents
from hisparse.transport.importer import Importer, Pull
from hisparse.transport.ring import Fence
from hisparse.transport.settings import TransferSettings
from hisparse.transport.stats import TransferStats
from hisparse.transport.wire import Ticket

_log = logging.getLogger("hisparse")


class Transfers:
    """A ticket covers the blocks and all host layers. Its reader takes the blocks, and its share of those.

    So any rank of a stage can serve any reader, and they take the stage's `readers` in turn.
    An end that was not opened before opens at its first use.
    """

    def __init__(
        self,
        rows: GuestRows,
        settings: TransferSettings,
        identity: Mapping[str, str],
        rank: Rank,
        readers: int,
        log: logging.Logger = _log,
    ) -> None:
        self._rows, self._settings, self._rank, self._log = rows, settings, rank, log
        self._readers = range(rank.stage * readers, (rank.stage + 1) * readers)[
            rank.index :: rank.of.per_stage
        ]
        self._host_groups = [store.pages.view(rows.host.pages, -1) for store in rows.host.stores.values()]
        layout = structs.replace(rows.geometry.layout, name="", max_tokens=0)
        self._identity = {**identity, "layout": hashlib.sha256(repr(layout).encode()).hexdigest()[:16]}
        self._exporter: Exporter | None = None
        self._importer: Importer | None = None
        self._offers: dict[Ticket, int] = {}
        self._unmade: list[int] = []
        self._fence: Fence | None = None  # Of this step's offers.
        self._pulls: dict[str, Pull | None] = {}  # None if it could not begin.

    @property
    def ring_bytes(self) -> int:
        return len(self.stats()) * self._settings.slots * self._settings.chunk_bytes

    @torch.inference_mode(False)  # The transport's threads write to the ring.
    def exporter(self) -> Exporter:
        self._exporter = self._exporter or Exporter(self._settings, self._identity, self._rows.device)
        return self._exporter

    @torch.inference_mode(False)
    def importer(self) -> Importer:
        self._importer = self._importer or Importer(self._settings, self._identity, self._rows.device)
        return self._importer

    def start(self, orders: Orders) -> None:
        """Revokes and imports, before the step's forward pass."""
        self._fence = None
        if orders.revoked:
            for ticket in [ticket for ticket, number in self._offers.items() if number in orders.revoked]:
                self.exporter().revoke(ticket)
        with contextlib.suppress(HisparseError):  # If the end cannot be opened, the pull will say so.
            for ticket in chain.from_iterable(map(self._own, orders.waiting)):
                self.importer().keeper.keep(ticket)
        for pull in orders.pulls:
            self.pull(*pull)
        if self._importer:  # Two stalled servers may each hold what the other waits for. Expiry ends that.
            self._importer.keeper.renewing = bool(orders.members or self._pulls)

    def offer(self, offers: Mapping[int, Cargo]) -> list[tuple[int, int, Ticket]]:
        """After the forward pass. Returns an offer's number, a reader and its ticket, for each it serves."""
        made, self._fence = [], Fence(self._rows.device) if offers else None
        for number, cargo in offers.items():
            parts = self._blocks(cargo) + [
                Extents.pages(group, cargo.host_pages) for group in self._host_groups
            ]
            for reader in self._readers:
                try:
                    made.append(
                        (number, reader, self.exporter().offer(parts, cargo.label, after=self._fence))
                    )
                except HisparseError as error:
                    self._log.warning("A prompt cannot be offered to a decode server: %s", error)
                    self._unmade.append(number)
        self._offers |= {ticket: number for number, _, ticket in made}
        return made

    def written(self) -> None:
        """Has this step's offers include what it wrote after them. Their tickets must not have left yet."""
        if self._fence:
            self._fence.advance()

    def ended_offers(self) -> list[int]:
        ended, self._unmade = self._unmade, []
        return [*ended, *map(self._offers.pop, self._exporter.finished() if self._exporter else ())]

    def pull(self, request: str, tickets: list[Ticket], cargo: Cargo | None) -> None:
        """Declines the tickets that nobody reads: without a cargo, all of them."""
        own = self._own(tickets)
        try:
            if cargo:
                self._pulls[request] = None
                self._pulls[request] = self._pull(own.pop(0), cargo)
            for ticket in own:
                self.importer().decline(ticket)
        except HisparseError as error:
            self._log.warning("The import of request %r failed: %s", request, error)

    def ended_pulls(self, aborted: set[str]) -> dict[str, bool]:
        """Whether each import that has ended has succeeded."""
        for unwanted in filter(None, map(self._pulls.get, aborted)):
            unwanted.cancel()
        ended = {name: pull for name, pull in self._pulls.items() if not pull or (pull.done and pull.settled)}
        for request, pull in ended.items():
            del self._pulls[request]
            if pull and pull.error:
                self._log.warning("The import of request %r failed: %s", request, pull.error)
        return {request: bool(pull and not pull.error) for request, pull in ended.items()}

    def stats(self) -> dict[str, TransferStats]:
        """Of the ends that are open."""
        ends = {"sent": self._exporter, "received": self._importer}
        return {direction: end.stats() for direction, end in ends.items() if end}

    def close(self) -> None:
        for end in (self._exporter, self._importer):
            if end:
                end.close()
        self._exporter = self._importer = None

    def _own(self, tickets: list[Ticket]) -> list[Ticket]:
        """The one that this rank reads, and then any that it declines."""
        rank, readers = self._rank, len(tickets) // self._rank.of.stages
        return tickets[rank.stage * readers :][rank.index : readers : rank.of.per_stage]

    def _pull(self, ticket: Ticket, cargo: Cargo) -> Pull:
        targets = self._blocks(cargo)
        skip = [count * pool.shape[1] for count, pool in zip(cargo.skipped, self._pools(), strict=False)]
        for number, group in enumerate(self._host_groups):
            pages = cargo.host_pages if number % self._rank.sharers == self._rank.share else []
            targets.append(Extents.pages(group, pages))
            skip.append((cargo.skipped[0] + len(cargo.host_pages) - len(pages)) * group.shape[1])
        return self.importer().pull(ticket, targets, cargo.label, skip)

    def _pools(self) -> Iterator[Tensor]:
        """By group."""
        return chain([self._rows.blocks(of_history=True)], repeat(self._rows.pool))

    def _blocks(self, cargo: Cargo) -> list[Extents]:
        return [*map(Extents.pages, self._pools(), cargo.blocks)]
