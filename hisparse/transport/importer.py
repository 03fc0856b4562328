"""The receiving end: claims an offer, and brings its bytes to their places in the background."""

import hmac
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

import torch

from hisparse.errors import LayoutError, TransferError, first_line
from hisparse.memory.device import thread_binder
from hisparse.transport import wire
from hisparse.transport.agent import Agent, Region
from hisparse.transport.deadline import Deadline
from hisparse.transport.extents import Extents, chunks
from hisparse.transport.reader import PathChooser, Reader
from hisparse.transport.ring import Ring, fence
from hisparse.transport.settings import Path, TransferSettings
from hisparse.transport.stats import Tally, TransferStats
from hisparse.transport.turns import Turns

_MAX_DECLINES = 64  # At once. Further leases are left to expire.
_log = logging.getLogger(__name__)


class Pull:
    """One import. Once `done`, all its bytes have landed, or else `error` says why not.

    Its targets must not be freed until it is `settled`. That is at once, unless a direct READ hangs.
    """

    def __init__(self, deadline: Deadline) -> None:
        self.error: TransferError | None = None
        self.note = b""
        self.path: Path | None = None
        self.seconds = 0.0
        self.settled = False
        self._deadline, self._done = deadline, threading.Event()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def cancel(self) -> None:
        self._deadline.cancelled = True

    def wait(self) -> None:
        """Returns by the transfer's deadline, or raises its error."""
        self._done.wait()
        if self.error:
            raise self.error


class Importer:
    """Each pull runs in a thread of its own, so a stalled peer holds up no other."""

    def __init__(self, settings: TransferSettings, identity: Mapping[str, str], device: torch.device) -> None:
        self._settings, self._identity, self._device = settings, dict(identity), device
        self._bind_thread = thread_binder(device)
        self._ring = Ring(settings.slots, settings.chunk_bytes, device)
        self._agent = Agent(settings.on_loopback)
        self._agent.register(self._ring.memory)
        self._paths = PathChooser(settings, device)
        self._turns = Turns()
        self._tally = Tally()
        self._running: dict[threading.Thread, Pull] = {}
        self._declines = threading.Semaphore(_MAX_DECLINES)
        self._closed = threading.Event()

    def check(self, ticket: wire.Ticket) -> None:
        """Tickets come from clients. Raises RequestError unless this one names an allowed peer."""
        self._settings.check_peer(ticket.host)

    def pull(
        self, ticket: wire.Ticket, targets: Sequence[Extents], label: bytes = b"", skip: Sequence[int] = ()
    ) -> Pull:
        """Starts to fill a target for each offered part, after the current stream's work so far.

        `skip` gives, for each part, how many of its first bytes are not wanted; the target is for the rest.
        """
        self.check(ticket)
        if skip and len(skip) != len(targets):
            raise LayoutError(f"skip has {len(skip)} entries for {len(targets)} targets")
        wanted = [(int(held), t.nbytes) for held, t in zip(skip or [0] * len(targets), targets, strict=True)]
        pull, ready = Pull(Deadline(self._settings.timeout_seconds)), fence(self._device)
        arguments = (pull, ticket, list(targets), label, wanted, ready)
        thread = threading.Thread(target=self._run, args=arguments, name="hisparse-import", daemon=True)
        self._running[thread] = pull
        thread.start()
        return pull

    def decline(self, ticket: wire.Ticket) -> None:
        """Tells the exporter, in the background, that it need not keep an offer."""

        def tell() -> None:
            with suppress(TransferError), ExitStack() as stack:
                channel, *_ = self._claim(stack, ticket, Deadline(self._settings.timeout_seconds), b"", None)
                channel.receive(wire.Done)
            self._declines.release()

        if self._settings.allows(ticket.host) and self._declines.acquire(blocking=False):
            threading.Thread(target=tell, daemon=True).start()

    def stats(self) -> TransferStats:
        return self._tally.stats(sum(not p.settled for p in list(self._running.values())), self._ring.in_use)

    def close(self) -> None:
        self._closed.set()
        for thread, pull in list(self._running.items()):
            pull.cancel()
            thread.join()
        self._agent.close()

    def _run(
        self,
        pull: Pull,
        ticket: wire.Ticket,
        targets: list[Extents],
        label: bytes,
        wanted: list[tuple[int, int]],
        ready: Callable[[], None],
    ) -> None:
        started, reader = time.perf_counter(), Reader(self._agent, self._ring, self._turns, pull._deadline)
        try:
            self._bind_thread()
            with ExitStack() as stack:
                channel, *nonces = self._claim(stack, ticket, pull._deadline, label, wanted)
                grant = channel.receive(wire.Grant)
                if not hmac.compare_digest(
                    grant.proof, wire.proof(self._settings.secret, wire.Grant, *nonces)
                ):
                    raise TransferError("the two ends have different secrets", "refused")
                ready()
                self._receive(pull, channel, reader, ticket, grant, targets)
        except TransferError as error:
            pull.error = error
        except Exception as error:  # Whoever waits for the pull must still get an answer.
            _log.exception("An import failed")
            pull.error = TransferError(f"the import failed: {first_line(error)}", "protocol")
        try:
            reader.finish_copies()
            pull.seconds, pull.settled = time.perf_counter() - started, not reader.may_write_targets
            if pull.error:
                self._tally.failed(pull.error.fault)
            else:
                self._tally.succeeded(sum(size for _, size in wanted), pull.seconds)
        finally:
            pull._done.set()
        pull.settled |= reader.outlast_read(self._closed)
        if pull.path and pull.error and pull.error.fault == "connection":  # It broke off mid-transfer.
            self._agent.forget(ticket.worker)
        elif not pull.path and pull.error and pull.error.fault == "cancelled":
            self.decline(ticket)  # It may not have claimed the lease yet.
        del self._running[threading.current_thread()]

    def _claim(
        self,
        stack: ExitStack,
        ticket: wire.Ticket,
        deadline: Deadline,
        label: bytes,
        wanted: list[tuple[int, int]] | None,
    ) -> tuple[wire.Channel, bytes, bytes]:
        """Sends nothing until the peer has shown itself to be an exporter. Returns both ends' nonces too."""
        try:
            connection = socket.create_connection((ticket.host, ticket.port), deadline.left("the peer"))
        except (OSError, UnicodeError) as error:  # The second, if the host cannot be encoded.
            raise wire.lost(error) from error
        channel, settings = wire.Channel(stack.enter_context(connection), deadline), self._settings
        nonces = channel.receive(wire.Greeting).nonce, secrets.token_bytes(16)
        claim = wire.Claim(
            proof=wire.proof(settings.secret, wire.Claim, *nonces),
            nonce=nonces[1],
            worker=ticket.worker,
            lease=ticket.lease,
            identity=self._identity,
            label=label,
            wanted=wanted,
            chunk_bytes=settings.chunk_bytes,
            checksums=settings.checksums,
        )
        channel.send(claim)
        return channel, *nonces

    def _receive(
        self,
        pull: Pull,
        channel: wire.Channel,
        reader: Reader,
        ticket: wire.Ticket,
        grant: wire.Grant,
        targets: list[Extents],
    ) -> None:
        self._agent.meet(ticket.worker, grant.metadata)
        ring = Region(ticket.worker, grant.address, grant.gpu)
        chunk_bytes = min(grant.slot_bytes, self._settings.chunk_bytes)
        pull.note, pull.path = grant.note, self._paths.choose(reader, ticket, ring, chunk_bytes)
        for chunk in chunks(targets, chunk_bytes):
            sent, size = channel.receive(wire.Chunk), sum(piece.nbytes for piece in chunk)
            if sent.size != size or sent.slot >= grant.slots:
                found = f"{sent.size:,} bytes in slot {sent.slot:,}"
                raise TransferError(
                    f"the peer sent {found}, not {size:,} in one of {grant.slots}", "protocol"
                )
            source = ring._replace(address=ring.address + sent.slot * grant.slot_bytes)
            reader.read(pull.path, source, chunk, grant.checksums, lambda: channel.send(wire.Ack()))
        theirs = channel.receive(wire.Done).checksums
        if (grant.checksums or self._settings.checksums) and theirs != reader.checksums.values():
            raise TransferError("a chunk does not match its checksum", "checksum")
