"""The side channel: one TCP connection for each transfer. The payload itself goes by NIXL.

    exporter  Greeting           Grant or Refusal   Chunk Chunk ...       Done
    importer            Claim                            Ack   Ack ...

Version 2 adds `Fetch` in place of an Ack, and connections that only `Renew` leases. They are sent only to an
exporter whose greeting has that version. A frame is the magic, the version that brought its kind of message,
a length, and the message in MessagePack. Readers skip fields that they do not know.
"""

import errno
import hmac
import os
import re
import secrets
import select
import socket
import struct
from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Struct

from hisparse.errors import TransferError
from hisparse.transport.deadline import Deadline
from hisparse.transport.settings import MAX_CHUNK_BYTES, MAX_SLOTS, MIN_CHUNK_BYTES, TransferSettings

VERSION = 2
MAX_MESSAGE_BYTES = 1 << 20
MAX_RENEWALS = 1000  # So many names of any length fit a message.
_MAGIC, _HEADER = b"HSPS", struct.Struct("!4sHI")
_POINT_ZERO = re.compile(r"((?:^|=)-?\d+)\.0(?=$|[,)])")  # Of a whole value, or of a struct's field.

Address = tuple[str, int]
Name = Annotated[str, Meta(min_length=1, max_length=255)]
Nonce = Annotated[bytes, Meta(min_length=16, max_length=16)]
Size = Annotated[int, Meta(ge=0, le=1 << 50)]
ChunkBytes = Annotated[int, Meta(ge=MIN_CHUNK_BYTES, le=MAX_CHUNK_BYTES)]


class Ticket(Struct, frozen=True):
    """Where an offer can be claimed, once. `worker` is new each time that an exporter starts."""

    host: Name
    port: Annotated[int, Meta(ge=1, le=65535)]
    worker: Name
    lease: Name

    @property
    def address(self) -> Address:
        return self.host, self.port


class Message(Struct, frozen=True, tag=True):
    since: ClassVar[int] = 1


class Greeting(Message, frozen=True):
    nonce: Nonce
    version: int = 1  # The latest that the exporter speaks.


class Claim(Message, frozen=True):
    proof: bytes
    nonce: Nonce
    worker: Name
    lease: Name
    identity: dict[str, str]
    label: bytes
    wanted: list[tuple[Size, Size]] | None  # Of each part, the bytes to skip and to send. None declines.
    chunk_bytes: ChunkBytes
    checksums: bool
    importer: Annotated[str, Meta(max_length=255)] = ""  # Tells it from others on its machine.


class Grant(Message, frozen=True):
    proof: bytes
    note: bytes
    metadata: bytes  # NIXL's own.
    address: Annotated[int, Meta(ge=0, le=1 << 62)]  # Of the ring.
    gpu: Annotated[int, Meta(ge=-1, le=1023)]
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)]
    slot_bytes: ChunkBytes
    checksums: bool


class Refusal(Message, frozen=True):
    reason: Annotated[str, Meta(max_length=2000)]


class Chunk(Message, frozen=True):
    slot: Size
    size: Size


class Ack(Message, frozen=True):
    """The oldest chunk has been read, so its slot is free."""


class Done(Message, frozen=True):
    """No slot was reused before its Ack. An exporter that gave up waiting never says this."""

    checksums: list[int] | None = None  # One for each chunk.


class Fetch(Message, frozen=True):
    """The oldest chunk cannot be read, so the exporter is to send it."""

    since: ClassVar[int] = 2


class Payload(Message, frozen=True):
    """Answers a Fetch. The chunk's bytes follow the frame."""

    since: ClassVar[int] = 2


class Renew(Message, frozen=True):
    since: ClassVar[int] = 2
    proof: bytes
    nonce: Nonce
    leases: Annotated[list[Name], Meta(max_length=MAX_RENEWALS)]


class Renewed(Message, frozen=True):
    since: ClassVar[int] = 2
    seconds: Annotated[float, Meta(gt=0, le=86400)]  # That those leases now have which were still open.


_AnyMessage = Greeting | Claim | Grant | Refusal | Chunk | Ack | Done | Fetch | Payload | Renew | Renewed
M = TypeVar("M", bound=Message)


class Channel:
    """Every call ends by the deadline, and raises only TransferError."""

    def __init__(self, connection: socket.socket, deadline: Deadline) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._deadline = connection, deadline

    def send(self, message: Message) -> None:
        body = msgspec.msgpack.encode(message)
        self.send_bytes(memoryview(_HEADER.pack(_MAGIC, message.since, len(body)) + body))

    def send_bytes(self, data: memoryview) -> None:
        self._move(self._socket.send, data)

    def receive_bytes(self, data: memoryview) -> None:
        self._move(self._socket.recv_into, data)

    def receive(self, *kinds: type[M]) -> M:
        magic, version, size = _HEADER.unpack(self._exactly(_HEADER.size))
        if magic != _MAGIC:
            raise TransferError("the peer is not a hisparse side channel", "protocol")
        if not 1 <= version <= VERSION:
            raise TransferError(
                f"the peer speaks version {version} of the protocol, not 1 to {VERSION}", "protocol"
            )
        if size > MAX_MESSAGE_BYTES:
            raise TransferError(f"a message of {size:,} bytes exceeds {MAX_MESSAGE_BYTES:,}", "protocol")
        try:
            message = msgspec.msgpack.decode(self._exactly(size), type=_AnyMessage)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise TransferError(f"the peer sent a bad message: {error!s:.200}", "protocol") from error
        if isinstance(message, Refusal):
            raise TransferError(f"the peer refused: {' '.join(message.reason.split())}", "refused")
        if not isinstance(message, kinds):
            expected = kinds[0].__name__
            raise TransferError(f"the peer sent {type(message).__name__}, not {expected}", "protocol")
        return message

    def _exactly(self, size: int) -> bytearray:
        self.receive_bytes(memoryview(data := bytearray(size)))
        return data

    def _move(self, call: Callable[[memoryview], int], data: memoryview) -> None:
        while data:
            self._socket.settimeout(self._deadline.slice("the peer"))
            try:
                moved = call(data)
            except OSError as error:
                if isinstance(error, TimeoutError) and not error.errno:  # The slice is over.
                    continue
                raise lost(error) from error
            if not moved:
                raise TransferError("the peer closed the connection", "connection")
            data = data[moved:]


def connect(address: Address, deadline: Deadline) -> socket.socket:
    """Unlike the library's, it can be cancelled while a machine does not answer."""
    try:
        for family, kind, _, _, place in socket.getaddrinfo(*address, type=socket.SOCK_STREAM):
            with socket.socket(family, kind) as connection:
                connection.setblocking(False)
                if (status := connection.connect_ex(place)) == errno.EINPROGRESS:
                    (poll := select.poll()).register(connection, select.POLLOUT)
                    while not poll.poll(1000 * deadline.slice("the peer")):
                        pass
                    status = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if not status:
                    return socket.socket(fileno=connection.detach())
        raise OSError(status, os.strerror(status))
    except (OSError, UnicodeError) as error:  # The second, if the host cannot be encoded.
        raise lost(error) from error


def claim(settings: TransferSettings, greeting: Greeting, ticket: Ticket) -> Claim:
    """One that declines the offer, unless `wanted` is filled in."""
    nonce = secrets.token_bytes(16)
    return Claim(
        proof=proof(settings.secret, Claim, greeting.nonce, nonce),
        nonce=nonce,
        worker=ticket.worker,
        lease=ticket.lease,
        identity={},
        label=b"",
        wanted=None,
        chunk_bytes=settings.chunk_bytes,
        checksums=settings.checksums,
    )


def lost(error: OSError | UnicodeError) -> TransferError:
    message = f"the connection to the peer failed: {getattr(error, 'strerror', None) or error}"
    return TransferError(message, "timeout" if isinstance(error, TimeoutError) else "connection")


def proof(secret: str, sender: type[Message], exporter_nonce: bytes, importer_nonce: bytes) -> bytes:
    """Shows knowledge of the secret, for one direction of one connection."""
    text = sender.__name__.encode() + exporter_nonce + importer_nonce
    return hmac.digest(secret.encode(errors="surrogateescape"), text, "sha256")


def differences(exporter: Mapping[str, str], importer: Mapping[str, str]) -> str:
    """Names what two identities disagree on; empty if nothing. 10000 and 10000.0 are the same number."""

    def plain(identity: Mapping[str, str], key: str) -> str | None:
        return _POINT_ZERO.sub(r"\1", identity[key]) if key in identity else None

    return "; ".join(
        f"{key:.80} is {exporter.get(key, 'unset'):.100} at the sender "
        f"and {importer.get(key, 'unset'):.100} at the receiver"
        for key in {**exporter, **importer}
        if exporter.get(key) != importer.get(key) and plain(exporter, key) != plain(importer, key)
    )
