"""The receiving end: claims an offer, and brings its bytes to their places in the background."""

import hmac
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import torch
from msgspec import structs

from hisparse.errors import LayoutError, TransferError, first_line
from hisparse.memory.device import thread_binder
from hisparse.transport import wire
from hisparse.transport.agent import Agent, Region
from hisparse.transport.deadline import Deadline
from hisparse.transport.extents import Extents, chunks
from hisparse.transport.keeper import Keeper
from hisparse.transport.paths import PathChooser
from hisparse.transport.reader import PathError, Reader
from hisparse.transport.ring import Fence, Ring
from hisparse.transport.settings import Path, TransferSettings
from hisparse.transport.stats import Tally, TransferStats
from hisparse.transport.turns import Turns

_UNHEARD = ("cancelled", "timeout")  # The peer may well live, and hold the lease to its end.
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
        self.claimed = False  # Whether its ticket has been used up.
        self.withdrawn = False
        self._deadline, self._done = deadline, threading.Event()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def cancel(self) -> None:
        self._deadline.cancel()

    def withdraw(self) -> None:
        """Cancels it, but leaves an unclaimed lease for a later pull, and counts no failure."""
        self.withdrawn = True
        self.cancel()

    def wait(self) -> None:
        """Returns by the transfer's deadline, or raises its error."""
        self._done.wait()
        if self.error:
            raise self.error


class Importer:
    """Each pull runs in a thread of its own, so a stalled peer holds up no other."""

    def __init__(self, settings: TransferSettings, identity: Mapping[str, str], device: torch.device) -> None:
        self.settings, self._identity, self._device = settings, dict(identity), device
        self._bind_thread = thread_binder(device)
        self._ring = Ring(settings.slots, settings.chunk_bytes, device)
        self._agent = Agent(settings.on_loopback, reads_peers=True)
        self._agent.register(self._ring.memory)
        self._paths = PathChooser(settings, device)
        self._turns = Turns()
        self._tally = Tally()
        self._running: dict[threading.Thread, Pull] = {}
        self.keeper = Keeper(settings)  # For tickets that must wait for their pull.
        self._closed = threading.Event()

    def check(self, ticket: wire.Ticket) -> None:
        """Tickets come from clients. Raises RequestError unless this one names an allowed peer."""
        self.settings.check_peer(ticket.host)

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
        pull, ready = Pull(Deadline(self.settings.timeout_seconds)), Fence(self._device)
        arguments = (pull, ticket, list(targets), label, wanted, ready)
        thread = threading.Thread(target=self._run, args=arguments, name="hisparse-import", daemon=True)
        self.keeper.release(ticket)
        self._running[thread] = pull
        thread.start()
        return pull

    def decline(self, ticket: wire.Ticket) -> None:
        """Tells the exporter, in the background, that it need not keep an offer."""
        self.keeper.decline(ticket)

    def give_up(self, ticket: wire.Ticket) -> None:
        """Declines a ticket whose peer has taken too long, and counts that as a timeout."""
        self._tally.failed("timeout")
        self.decline(ticket)

    def stats(self) -> TransferStats:
        return self._tally.stats(sum(not p.settled for p in list(self._running.values())), self._ring.in_use)

    def close(self) -> None:
        self._closed.set()
        for thread, pull in list(self._running.items()):
            pull.cancel()
            if thread.is_alive():  # Ctrl-C may have come before its start.
                thread.join()
        self.keeper.close()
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
            with self.keeper.watching(ticket), wire.connect(ticket.address, pull._deadline) as connection:
                channel = wire.Channel(connection, pull._deadline)
                greeting, grant = self._claim(pull, channel, ticket, label, wanted)
                ready()
                self._receive(pull, channel, reader, ticket, grant, targets, greeting.version)
            reader.finish_copies()  # Here too, since a copy that fails must fail the pull.
        except TransferError as error:
            pull.error = error
        except Exception as error:  # Whoever waits for the pull must still get an answer.
            _log.exception("An import failed")
            pull.error = TransferError(f"the import failed: {first_line(error)}", "protocol")
        try:
            reader.finish_copies()
            pull.seconds, pull.settled = time.perf_counter() - started, not reader.may_write_targets
            if not pull.error:
                self._tally.succeeded(sum(size for _, size in wanted), pull.seconds)
            elif not pull.withdrawn:
                self._tally.failed(pull.error.fault)
        finally:
            pull._done.set()
        pull.settled |= reader.outlast_read(self._closed)
        if pull.path and pull.error and pull.error.fault == "connection":  # It broke off mid-transfer.
            self._agent.forget(ticket.worker)
        elif not (pull.claimed or pull.withdrawn) and pull.error and pull.error.fault in _UNHEARD:
            self.decline(ticket)
        del self._running[threading.current_thread()]

    def _claim(
        self,
        pull: Pull,
        channel: wire.Channel,
        ticket: wire.Ticket,
        label: bytes,
        wanted: list[tuple[int, int]],
    ) -> tuple[wire.Greeting, wire.Grant]:
        """Sends nothing until the peer has shown itself to be an exporter."""
        greeting = channel.receive(wire.Greeting)
        self.keeper.greeted(ticket, greeting)
        claim = wire.claim(self.settings, greeting, ticket)
        name, identity = self._agent.name, self._identity
        channel.send(structs.replace(claim, identity=identity, label=label, wanted=wanted, importer=name))
        pull.claimed = True
        grant = channel.receive(wire.Grant)
        expected = wire.proof(self.settings.secret, wire.Grant, greeting.nonce, claim.nonce)
        if not hmac.compare_digest(grant.proof, expected):
            raise TransferError("the two ends have different secrets", "refused")
        return greeting, grant

    def _receive(
        self,
        pull: Pull,
        channel: wire.Channel,
        reader: Reader,
        ticket: wire.Ticket,
        grant: wire.Grant,
        targets: list[Extents],
        version: int,
    ) -> None:
        ring = Region(ticket.worker, grant.address, grant.gpu, grant.metadata)
        chunk_bytes = min(grant.slot_bytes, self.settings.chunk_bytes)
        can_fetch = version >= wire.Fetch.since
        early: deque[wire.Chunk] = deque()  # Announced before a payload.
        used: set[Path] = set()

        def move(source: Region, chunk: list[Extents]) -> Path:
            paths = self._paths.usable(ticket, at_least_one=not can_fetch)
            for path in paths:
                pull.path = path
                try:
                    reader.read(path, source, chunk, grant.checksums, lambda: channel.send(wire.Ack()))
                    return path
                except PathError as error:
                    self._paths.read_failed(ticket, path, error)
                    if not can_fetch and path == paths[-1]:
                        raise
            pull.path = "socket"
            channel.send(wire.Fetch())
            while isinstance(message := channel.receive(wire.Payload, wire.Chunk), wire.Chunk):
                early.append(message)
                if len(early) >= grant.slots:
                    raise TransferError("the peer sent more chunks than it has slots", "protocol")
            reader.receive(channel.receive_bytes, chunk, grant.checksums)
            return pull.path

        pull.note = grant.note
        self._paths.meet(reader, ticket, ring, chunk_bytes)
        for chunk in chunks(targets, chunk_bytes):
            sent = early.popleft() if early else channel.receive(wire.Chunk)
            if sent.size != (size := sum(piece.nbytes for piece in chunk)) or sent.slot >= grant.slots:
                found = f"{sent.size:,} bytes in slot {sent.slot:,}"
                raise TransferError(
                    f"the peer sent {found}, not {size:,} in one of {grant.slots}", "protocol"
                )
            used.add(move(ring._replace(address=ring.address + sent.slot * grant.slot_bytes), chunk))
        theirs = channel.receive(wire.Done).checksums
        if (grant.checksums or self.settings.checksums) and theirs != reader.checksums.values():
            error = TransferError("a chunk does not match its checksum", "checksum")
            for path in used:
                self._paths.corrupted(ticket, path, error)
            raise error
        for path in used:
            self._paths.worked(ticket, path)
