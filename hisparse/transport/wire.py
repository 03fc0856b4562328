"""The side channel: one TCP connection for each transfer. The payload itself goes by NIXL.

    exporter  Greeting           Grant or Refusal   Chunk Chunk ...       Done
    importer            Claim                            Ack   Ack ...

A frame is the magic, the version, a length, and a MessagePack message.
"""

import hmac
import socket
import struct
from collections.abc import Mapping
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from hisparse.errors import TransferError
from hisparse.transport.deadline import Deadline
from hisparse.transport.settings import MAX_CHUNK_BYTES, MAX_SLOTS, MIN_CHUNK_BYTES

VERSION = 1
MAX_MESSAGE_BYTES = 1 << 20
_MAGIC, _HEADER = b"HSPS", struct.Struct("!4sHI")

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


class Message(Struct, frozen=True, tag=True):
    pass


class Greeting(Message, frozen=True):
    nonce: Nonce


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


_AnyMessage = Greeting | Claim | Grant | Refusal | Chunk | Ack | Done
M = TypeVar("M", bound=Message)


class Channel:
    """Every call ends by the deadline, and raises only TransferError."""

    def __init__(self, connection: socket.socket, deadline: Deadline) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._deadline = connection, deadline

    def send(self, message: Message) -> None:
        body = msgspec.msgpack.encode(message)
        self._socket.settimeout(self._deadline.left("the peer"))
        try:
            self._socket.sendall(_HEADER.pack(_MAGIC, VERSION, len(body)) + body)
        except OSError as error:
            raise lost(error) from error

    def receive(self, kind: type[M]) -> M:
        magic, version, size = _HEADER.unpack(self._exactly(_HEADER.size))
        if magic != _MAGIC:
            raise TransferError("the peer is not a hisparse side channel", "protocol")
        if version != VERSION:
            raise TransferError(
                f"the peer speaks version {version} of the protocol, not {VERSION}", "protocol"
            )
        if size > MAX_MESSAGE_BYTES:
            raise TransferError(f"a message of {size:,} bytes exceeds {MAX_MESSAGE_BYTES:,}", "protocol")
        try:
            message = msgspec.msgpack.decode(self._exactly(size), type=_AnyMessage)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise TransferError(f"the peer sent a bad message: {error!s:.200}", "protocol") from error
        if isinstance(message, Refusal):
            raise TransferError(f"the peer refused: {' '.join(message.reason.split())}", "refused")
        if not isinstance(message, kind):
            raise TransferError(f"the peer sent {type(message).__name__}, not {kind.__name__}", "protocol")
        return message

    def _exactly(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            self._socket.settimeout(self._deadline.slice("the peer"))
            try:
                piece = self._socket.recv(size - len(data))
            except TimeoutError:
                continue
            except OSError as error:
                raise lost(error) from error
            if not piece:
                raise TransferError("the peer closed the connection", "connection")
            data += piece
        return data


def lost(error: OSError | UnicodeError) -> TransferError:
    message = f"the connection to the peer failed: {getattr(error, 'strerror', None) or error}"
    return TransferError(message, "timeout" if isinstance(error, TimeoutError) else "connection")


def proof(secret: str, sender: type[Message], exporter_nonce: bytes, importer_nonce: bytes) -> bytes:
    """Shows knowledge of the secret, for one direction of one connection."""
    text = sender.__name__.encode() + exporter_nonce + importer_nonce
    return hmac.digest(secret.encode(errors="surrogateescape"), text, "sha256")


def differences(exporter: Mapping[str, str], importer: Mapping[str, str]) -> str:
    """Names what two identities disagree on; empty if nothing."""
    return "; ".join(
        f"{key:.80} is {exporter.get(key, 'unset'):.100} at the sender "
        f"and {importer.get(key, 'unset'):.100} at the receiver"
        for key in {**exporter, **importer}
        if exporter.get(key) != importer.get(key)
    )
