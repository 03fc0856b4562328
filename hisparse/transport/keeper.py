"""What an importer tells exporters between transfers: keep these leases, and end those. It needs no NIXL."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from hisparse.errors import TransferError
from hisparse.transport import wire
from hisparse.transport.deadline import SLICE_SECONDS, Deadline
from hisparse.transport.settings import TransferSettings

MAX_PEERS = 256  # At once. The leases of further ones are left to expire.
SILENT_SECONDS = 0.25  # A peer that leaves a question unanswered for longer seems frozen.
_ROUND_SECONDS = 0.1
_RETRY_SECONDS = 1
_POLL_SECONDS = 0.005


@dataclass(eq=False)
class _Peer:
    kept: set[str] = field(default_factory=set)
    fresh: set[str] = field(default_factory=set)  # Of `kept`, those not yet renewed.
    declined: list[wire.Ticket] = field(default_factory=list)  # Until the peer has been told.
    pulls: int = 0
    renews: bool = True  # False if it speaks only version 1.
    renewal_due: float = 0
    silence: float = 0
    wake: threading.Event = field(default_factory=threading.Event)


class _Question(Deadline):
    """Adds its waits to the peer's silence. Time in which this process did not run is not the peer's."""

    def __init__(self, seconds: float, peer: _Peer) -> None:
        super().__init__(seconds)
        self._peer, self._last = peer, time.monotonic()

    def slice(self, waiting_for: str) -> float:
        before, self._last = self._last, time.monotonic()
        self._peer.silence += min(self._last - before, 1.5 * SLICE_SECONDS)
        return super().slice(waiting_for)


class Keeper:
    """Only `close` waits. A peer has a thread while there is business with it, so none holds up another."""

    def __init__(self, settings: TransferSettings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._peers: dict[wire.Address, _Peer] = {}
        self.renewing = True  # While it is False, kept leases run down.

    def keep(self, ticket: wire.Ticket) -> None:
        """Renews the lease until `release` or `decline`."""
        with self._attending(ticket) as peer:
            peer.kept.add(ticket.lease)
            peer.fresh.add(ticket.lease)

    def release(self, ticket: wire.Ticket) -> None:
        with self._lock:
            if peer := self._peers.get(ticket.address):
                peer.kept.discard(ticket.lease)
                peer.fresh.discard(ticket.lease)

    def decline(self, ticket: wire.Ticket) -> None:
        """Ends the lease."""
        self.release(ticket)
        with self._attending(ticket) as peer:
            peer.declined.append(ticket)
            peer.wake.set()

    @contextmanager
    def watching(self, ticket: wire.Ticket) -> Iterator[None]:
        """In the block, the peer is asked again and again whether it is awake."""
        with self._attending(ticket) as peer:
            peer.pulls += 1
        try:
            yield
        finally:
            with self._lock:
                peer.pulls -= 1

    def greeted(self, ticket: wire.Ticket, greeting: wire.Greeting) -> None:
        """Spares an exporter of version 1 the question, which it would count as a failed export."""
        with self._attending(ticket) as peer:
            peer.renews = greeting.version >= wire.Renew.since

    def silences(self) -> dict[wire.Address, float]:
        """The peers that seem frozen, and for how many seconds. A slow copy does not make one so."""
        with self._lock:
            return {at: peer.silence for at, peer in self._peers.items() if peer.silence > SILENT_SECONDS}

    def close(self) -> None:
        """Renews nothing more. The process may end next, so it waits for declines to peers that answer."""
        with self._lock:
            for peer in (peers := list(self._peers.values())):
                peer.kept.clear()
        end = time.monotonic() + self._settings.patience_seconds
        while time.monotonic() < end and any(p.declined and p.silence <= SILENT_SECONDS for p in peers):
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def _attending(self, ticket: wire.Ticket) -> Iterator[_Peer]:
        with self._lock:
            if (peer := self._peers.get(ticket.address)) is None:
                peer = _Peer()
                if self._settings.allows(ticket.host) and len(self._peers) < MAX_PEERS:
                    arguments = ticket.address, peer
                    threading.Thread(target=self._attend, args=arguments, daemon=True).start()
                    self._peers[ticket.address] = peer
            yield peer

    def _attend(self, address: wire.Address, peer: _Peer) -> None:
        """The first round waits too, so a short transfer costs no further connection."""
        while True:
            peer.wake.wait(_ROUND_SECONDS)
            with self._lock:
                if not (peer.kept or peer.declined or peer.pulls):
                    self._peers.pop(address, None)
                    return
                peer.wake.clear()
                due = time.monotonic() >= peer.renewal_due
                leases = [*(peer.kept if due else peer.fresh)] if self.renewing else []
                peer.fresh -= {*leases}
            try:
                self._send_declines(address, peer)
                if peer.silence or (peer.renews and (leases or peer.pulls)):
                    seconds = self._renew(address, peer, leases)
                    if due and leases:
                        peer.renewal_due = time.monotonic() + seconds / 3
            except TransferError as error:
                frozen = error.fault == "timeout"
                peer.silence *= frozen
                peer.renewal_due = time.monotonic() + (0 if frozen else _RETRY_SECONDS)

    def _send_declines(self, address: wire.Address, peer: _Peer) -> None:
        """If the peer cannot be reached, their leases are left to expire."""
        tickets = peer.declined.copy()
        try:
            for ticket in tickets:
                with self._asking(address, peer) as (channel, greeting), suppress(TransferError):
                    channel.send(wire.claim(self._settings, greeting, ticket))
                    channel.receive(wire.Done)
        finally:
            del peer.declined[: len(tickets)]

    def _renew(self, address: wire.Address, peer: _Peer, leases: list[str]) -> float:
        """Returns the seconds that the leases now have. With none, it only finds the peer awake."""
        seconds = 0.0
        for first in range(0, max(len(leases), 1), wire.MAX_RENEWALS):
            with self._asking(address, peer) as (channel, greeting):
                peer.renews = greeting.version >= wire.Renew.since
                if not peer.renews:
                    break
                nonce = secrets.token_bytes(16)
                proof = wire.proof(self._settings.secret, wire.Renew, greeting.nonce, nonce)
                channel.send(wire.Renew(proof, nonce, leases[first : first + wire.MAX_RENEWALS]))
                seconds = channel.receive(wire.Renewed).seconds
        return seconds

    @contextmanager
    def _asking(self, address: wire.Address, peer: _Peer) -> Iterator[tuple[wire.Channel, wire.Greeting]]:
        deadline = _Question(self._settings.timeout_seconds, peer)
        with wire.connect(address, deadline) as connection:
            channel = wire.Channel(connection, deadline)
            greeting, peer.silence = channel.receive(wire.Greeting), 0
            yield channel, greeting
        peer.silence = 0
