"""The sending end: leases out bytes, and packs them into its ring for whoever brings the ticket."""

import contextlib
import hmac
import logging
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from hisparse.errors import ConfigError, TransferError
from hisparse.memory.device import thread_binder
from hisparse.transport import wire
from hisparse.transport.agent import Agent
from hisparse.transport.deadline import Deadline
from hisparse.transport.extents import Extents, chunks
from hisparse.transport.leases import Lease, Leases
from hisparse.transport.ring import Checksums, Fence, Ring, Slot
from hisparse.transport.settings import TransferSettings, is_loopback
from hisparse.transport.shares import Borrower, Shares
from hisparse.transport.stats import Tally, TransferStats

MAX_CONNECTIONS = 256
_log = logging.getLogger(__name__)


class _Packed(NamedTuple):
    slot: Slot
    size: int


class Exporter:
    """Serves peers from threads of its own. An importer's `identity` must equal this one's.

    Only the ring on `device` is registered with NIXL, so no peer is told where anything else lies.
    """

    def __init__(self, settings: TransferSettings, identity: Mapping[str, str], device: torch.device) -> None:
        self._settings, self._identity, self._device = settings, dict(identity), device
        self._bind_thread = thread_binder(device)
        self._ring = Ring(settings.slots, settings.chunk_bytes, device)
        self._shares = Shares(self._ring, settings)
        self._listener = listen(settings.host, settings.port, "the side channel")
        self.port: int = self._listener.getsockname()[1]
        self._agent = Agent(is_loopback(settings.host))
        self._region = self._agent.register(self._ring.memory)
        self._metadata = self._agent.metadata()
        self._tally = Tally()
        self._leases = Leases(settings.lease_seconds, self._tally)
        self._serving: dict[threading.Thread, Deadline] = {}
        self._acceptor = threading.Thread(target=self._accept, name="hisparse-side-channel", daemon=True)
        self._acceptor.start()

    def offer(
        self, parts: Sequence[Extents], label: bytes = b"", note: bytes = b"", after: Fence | None = None
    ) -> wire.Ticket:
        """Leases out the parts, as they will be `after` a fence, or else the current stream's work so far.

        They must not change until `finished` returns the ticket. The importer must give the same
        `label`, which says what the bytes are, and receives the `note`.
        """
        name = self._leases.add(Lease(list(parts), label, note, after or Fence(self._device)))
        return self._ticket(name)

    def revoke(self, ticket: wire.Ticket) -> None:
        """Ends a lease early, unless it is being read. Wait for `finished` either way."""
        self._leases.revoke(ticket.lease)

    def finished(self) -> list[wire.Ticket]:
        """The leases that have ended since the last call: read, failed, declined, revoked or expired."""
        return [self._ticket(name) for name in self._leases.collect()]

    def stats(self) -> TransferStats:
        return self._tally.stats(len(self._leases), self._ring.in_use)

    def close(self) -> None:
        """Breaks off all transfers. When it returns, no offered memory is in use."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for thread, deadline in list(self._serving.items()):
            deadline.cancel()
            thread.join()
        self._agent.close()

    def _ticket(self, lease: str) -> wire.Ticket:
        return wire.Ticket(self._settings.host, self.port, self._agent.name, lease)

    def _accept(self) -> None:
        while True:
            try:
                connection, (host, *_) = self._listener.accept()
            except OSError:
                if not self._listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    return
                time.sleep(0.1)  # Out of file descriptors, for now.
                continue
            if len(self._serving) >= MAX_CONNECTIONS // 2:
                self._shares.break_off_silent()
            if len(self._serving) >= MAX_CONNECTIONS:
                connection.close()
                continue
            deadline = Deadline(self._settings.timeout_seconds)
            thread = threading.Thread(target=self._serve, args=(connection, host, deadline), daemon=True)
            self._serving[thread] = deadline
            thread.start()

    def _serve(self, connection: socket.socket, host: str, deadline: Deadline) -> None:
        with connection:
            channel = wire.Channel(connection, deadline)
            try:
                self._bind_thread()
                self._converse(channel, host, deadline)
            except TransferError as error:
                self._tally.failed(error.fault)
                _log.warning("An export failed: %s", error)
                with contextlib.suppress(TransferError):
                    channel.send(wire.Refusal(str(error)[:2000]))
            finally:
                del self._serving[threading.current_thread()]

    def _converse(self, channel: wire.Channel, host: str, deadline: Deadline) -> None:
        started, secret, nonce = time.perf_counter(), self._settings.secret, secrets.token_bytes(16)
        channel.send(wire.Greeting(nonce, wire.VERSION))
        claim = channel.receive(wire.Claim, wire.Renew)
        assert isinstance(claim, wire.Claim | wire.Renew)
        if not hmac.compare_digest(claim.proof, wire.proof(secret, type(claim), nonce, claim.nonce)):
            raise TransferError("the two ends have different secrets", "refused")
        if isinstance(claim, wire.Renew):
            self._leases.renew(claim.leases)
            return channel.send(wire.Renewed(float(self._settings.lease_seconds)))
        if claim.worker != self._agent.name:
            raise TransferError("the worker that made the ticket has been restarted", "refused")
        with self._leases.claim(claim.lease) as lease:
            if claim.wanted is None:
                return channel.send(wire.Done())
            if different := wire.differences(self._identity, claim.identity):
                raise TransferError(different, "refused")
            parts, settings = lease.select(claim.label, claim.wanted), self._settings
            checked = claim.checksums or settings.checksums
            proof, ring = wire.proof(secret, wire.Grant, nonce, claim.nonce), self._region
            channel.send(
                wire.Grant(
                    proof,
                    lease.note,
                    self._metadata,
                    ring.address,
                    ring.gpu,
                    settings.slots,
                    settings.chunk_bytes,
                    checked,
                )
            )
            lease.wait_until_written()
            pending = deque(chunks(parts, min(claim.chunk_bytes, settings.chunk_bytes)))
            with self._shares.transfer(claim.importer or host, deadline) as peer:
                checksums = self._send(channel, peer, deadline, pending, checked)
            channel.send(wire.Done(checksums))
            self._tally.succeeded(sum(part.nbytes for part in parts), time.perf_counter() - started)

    def _send(
        self,
        channel: wire.Channel,
        peer: Borrower,
        deadline: Deadline,
        pending: deque[list[Extents]],
        checked: bool,
    ) -> list[int] | None:
        """Keeps two chunks packing while others are read."""
        packing: deque[_Packed] = deque()
        lent: deque[_Packed] = deque()
        shares, checksums = self._shares, Checksums()
        try:
            while pending or packing or lent:
                held, slot = len(packing) + len(lent), None
                if pending and len(packing) < 2:
                    slot = shares.try_take(peer) if held else shares.take(peer, deadline)
                if slot:
                    chunk = pending.popleft()
                    packing.append(_Packed(slot, sum(piece.nbytes for piece in chunk)))
                    slot.pack(chunk)
                elif lent and (not packing or (pending and held >= shares.share and len(lent) > 1)):
                    if isinstance(channel.receive(wire.Ack, wire.Fetch), wire.Fetch):
                        channel.send(wire.Payload())
                        channel.send_bytes(lent[0].slot.on_host(lent[0].size))
                    shares.give(peer, lent.popleft().slot, goes_on=bool(pending))
                else:
                    lent.append(packing.popleft())
                    slot, size = lent[-1]
                    slot.wait()
                    if checked:
                        checksums.add(slot, size)
                    channel.send(wire.Chunk(slot.number, size))
        finally:
            for slot, _ in [*lent, *packing]:
                slot.wait()  # The lease's memory is in use until its copies end.
                shares.give(peer, slot)
            values = checksums.values()
        return values if checked else None


def listen(host: str, port: int, what: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise ConfigError(f"{what} cannot listen on {host}, port {port}: {reason}") from error
