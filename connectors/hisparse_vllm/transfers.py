"""A worker's end of prefill/decode: vLLM's blocks and our host pages, through the core's NIXL staging."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import NamedTuple

from msgspec import structs
from torch import Tensor

from hisparse.offload.guest import GuestRows
from hisparse.transport.exporter import Exporter
from hisparse.transport.extents import Extents
from hisparse.transport.importer import Importer, Pull
from hisparse.transport.settings import TransferSettings
from hisparse.transport.stats import TransferStats
from hisparse.transport.wire import Ticket

_log = logging.getLogger("vllm.hisparse")


class Cargo(NamedTuple):
    """A prompt's state. `label` is a digest of the prompt."""

    label: bytes
    blocks: list[list[int]]  # By group. The first is the history.
    host_pages: list[int]
    skipped: list[int]  # By group: earlier blocks that the decoder already holds.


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
    ) -> None:
        self._rows, self._rank = rows, rank
        self._host_layers = rows.host.memory.tensor.view(len(rows.host.stores), rows.host.pages, -1)[
            rank::ranks
        ]
        self.parts = 1  # Of history in a block. vLLM settles this after it has made the model.
        self.ring_bytes = settings.slots * settings.chunk_bytes
        settings = structs.replace(settings, port=settings.port and settings.port + rank)
        identity = {**identity, "rank": f"{rank} of {ranks}"}
        self._exporter = Exporter(settings, identity, rows.device) if sends else None
        self._importer = None if sends else Importer(settings, identity, rows.device)
        self._offers: dict[int, Ticket] = {}
        self._pulls: dict[str, Pull] = {}

    def offer(self, number: int, cargo: Cargo) -> Ticket:
        assert self._exporter
        self._offers[number] = self._exporter.offer(self._parts(cargo), cargo.label)
        return self._offers[number]

    def revoke(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if self._exporter and number in self._offers:
                self._exporter.revoke(self._offers[number])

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
                _log.warning("The import of request %r failed: %s", request, pull.error)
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
