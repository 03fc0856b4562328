"""The prefill side of a hand-over: a finished prompt becomes a snapshot under lease, and leaves the GPU."""

import logging
from collections.abc import Callable

from hisparse.cache import shipping
from hisparse.cache.manager import KVManager
from hisparse.engine.identity import request_label
from hisparse.engine.reuse import PrefixReuse
from hisparse.engine.sequence import Pick, Sequence
from hisparse.offload.request import Snapshot
from hisparse.transport.exporter import Exporter
from hisparse.transport.wire import Ticket

_log = logging.getLogger(__name__)


class Exports:
    """The exporter is made by the first call of `open`."""

    def __init__(self, cache: KVManager, reuse: PrefixReuse, make_exporter: Callable[[], Exporter]) -> None:
        self._cache, self._reuse, self._make_exporter = cache, reuse, make_exporter
        self.exporter: Exporter | None = None
        self._leased: dict[Ticket, Snapshot] = {}

    @property
    def hold_memory(self) -> bool:
        return bool(self._leased)

    def open(self) -> Exporter:
        self.exporter = self.exporter or self._make_exporter()
        return self.exporter

    def offer(self, sequence: Sequence, token: Pick) -> None:
        """The reply's first `token` travels with the cache, so the importer computes nothing twice."""
        result = sequence.result
        if (snapshot := self._reuse.save(sequence)) is None:
            result.transfer_error = "the host pool has no room for the prompt's snapshot"
            _log.warning("Request %d is not exported: %s", result.id, result.transfer_error)
            return
        result.ticket = self.open().offer(
            shipping.parts(self._cache, snapshot),
            label=request_label(sequence.tokens, sequence.sampling),
            note=token.to_bytes(),
        )
        self._leased[result.ticket] = snapshot

    def revoke_suspects(self) -> None:
        """Ends the leases that share or copied host pages of a request in which a row was wrong."""
        for ticket, snapshot in self._leased.items():
            if self._cache.ledger.host.suspects(snapshot.rows, snapshot.sources):
                self.open().revoke(ticket)

    def collect(self) -> None:
        """Frees the snapshots whose leases have ended."""
        for ticket in self.exporter.finished() if self.exporter else ():
            self._cache.drop(self._leased.pop(ticket))

    def close(self) -> None:
        if self.exporter:
            self.exporter.close()
