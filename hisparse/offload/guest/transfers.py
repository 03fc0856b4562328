"""A rank's end of prefill/decode: the engine's blocks and our host pages, through the NIXL staging."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from itertools import chain, repeat

from msgspec import structs
from torch import Tensor

from hisparse.offload.guest.orders import Cargo, Orders
from hisparse.offload.guest.rows import GuestRows
from hisparse.transport.exporter import Exporter
from hisparse.transport.extents import Extents
from hisparse.transport.importer import Importer, Pull
from hisparse.transport.settings import TransferSettings
from hisparse.transport.stats import TransferStats
from hisparse.transport.wire import Ticket

_log = logging.getLogger("hisparse")


class Transfers:
    """Each rank moves its own copy of the blocks, and its share of the host pool's layers."""

    def __init__(
        self,
        rows: GuestRows,
        settings: TransferSettings,
        identity: Mapping[str, str],
        sends: bool,
        rank: int,
        ranks: int,
        log: logging.Logger = _log,
    ) -> None:
        self._log = log
        self._rows, self._rank = rows, rank
        self._host_layers = rows.host.memory.tensor.view(len(rows.host.stores), rows.host.pages, -1)[
            rank::ranks
        ]
        self.parts = 1  # The history's blocks in one block of the pool.
        self.ring_bytes = settings.slots * settings.chunk_bytes
        settings = structs.replace(settings, port=settings.port and settings.port + rank)
        layout = structs.replace(rows.geometry.layout, name="", max_tokens=0)
        identity = {
            **identity,
            "layout": hashlib.sha256(repr(layout).encode()).hexdigest()[:16],
            "rank": f"{rank} of {ranks}",
        }
        self._exporter = Exporter(settings, identity, rows.device) if sends else None
        self._importer = None if sends else Importer(settings, identity, rows.device)
        self._offers: dict[int, Ticket] = {}
        self._pulls: dict[str, Pull] = {}

    def start(self, orders: Orders) -> None:
        """Revokes and imports, before the step's forward pass."""
        for number in orders.revoked:
            if self._exporter and number in self._offers:
                self._exporter.revoke(self._offers[number])
        for pull in orders.pulls:
            self.pull(*pull)

    def offer(self, offers: Mapping[int, Cargo]) -> list[tuple[int, int, Ticket]]:
        """After the forward pass. Returns each offer's number, this rank and its ticket."""
        for number, cargo in offers.items():
            assert self._exporter
            self._offers[number] = self._exporter.offer(self._parts(cargo), cargo.label)
        return [(number, self._rank, self._offers[number]) for number in offers]

    def ended_offers(self) -> list[int]:
        tickets = set(self._exporter.finished()) if self._exporter else set()
        ended = [number for number, ticket in self._offers.items() if ticket in tickets] if tickets else []
        for number in ended:
            del self._offers[number]
        return ended

    def pull(self, request: str, tickets: list[Ticket], cargo: Cargo | None) -> None:
        """Without a cargo, tells the prefill server that it need not keep its offer."""
        assert self._importer
        if cargo is None:
            return self._importer.decline(tickets[self._rank])
        skip = [count * pool.shape[1] for count, pool in zip(cargo.skipped, self._pools(), strict=False)]
        skip += [cargo.skipped[0] * layer.shape[1] for layer in self._host_layers]
        self._pulls[request] = self._importer.pull(tickets[self._rank], self._parts(cargo), cargo.label, skip)

    def ended_pulls(self, aborted: set[str]) -> dict[str, bool]:
        """Whether each import that has ended has succeeded."""
        for request in aborted & self._pulls.keys():
            self._pulls[request].cancel()
        ended = {request: pull for request, pull in self._pulls.items() if pull.done and pull.settled}
        for request, pull in ended.items():
            del self._pulls[request]
            if pull.error:
                self._log.warning("The import of request %r failed: %s", request, pull.error)
        return {request: pull.error is None for request, pull in ended.items()}

    def stats(self) -> tuple[str, TransferStats]:
        end = self._exporter or self._importer
        assert end
        return "sent" if self._exporter else "received", end.stats()

    def close(self) -> None:
        if end := self._exporter or self._importer:
            end.close()
        self._exporter = self._importer = None

    def _pools(self) -> Iterator[Tensor]:
        """The pool as each group numbers it."""
        pool = self._rows.pool
        return chain([pool.view(len(pool) * self.parts, -1)], repeat(pool))

    def _parts(self, cargo: Cargo) -> list[Extents]:
        blocks = [*map(Extents.pages, self._pools(), cargo.blocks)]
        return blocks + [Extents.pages(layer, cargo.host_pages) for layer in self._host_layers]
