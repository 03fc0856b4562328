"""Peers that break the protocol."""

import socket
import struct

import msgspec
import pytest
import torch

from hisparse.errors import TransferError
from hisparse.transport import wire
from hisparse.transport.deadline import Deadline
from hisparse.transport.extents import Extents
from tests.transport.support import assert_released, noise


def frame(message, version=wire.VERSION, size=None):
    body = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
    return struct.pack("!4sHI", b"HSPS", version, size or len(body)) + body


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", "not a hisparse side channel"),
        (frame(b"", version=9), "speaks version 9"),
        (frame(b"", size=1 << 31), "exceeds 1,048,576"),
        (frame(b"\x80\x04\x95"), "bad message"),
        (frame(wire.Ack()), "sent Ack, not Greeting"),
        (
            frame(wire.Greeting(b"n" * 16)) + frame(wire.Grant(b"", b"", b"", 0, -1, 1, 4096, True)),
            "different secrets",
        ),
        (
            frame(wire.Greeting(b"n" * 16)) + frame(wire.Grant(b"", b"", b"", -8, -1, 1, 4096, True)),
            "address",
        ),
        (b"", "0.3 s passed while waiting for the peer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_peer_that_talks_nonsense_or_nothing_gets_a_clear_error(ends, data, cause):
    _, importer = ends(timeout_seconds=20 if data else 0.3)
    with socket.create_server(("127.0.0.1", 0)) as server:
        pull = importer.pull(wire.Ticket(*server.getsockname(), "worker", "lease"), [Extents.of(noise(64))])
        with server.accept()[0] as connection, pytest.raises(TransferError, match=cause):
            connection.sendall(data)
            pull.wait()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"slot": 4}, "in slot 4, not"),
        ({"size": 1 << 20}, "1,048,576 bytes"),
    ],
)
def test_a_chunk_with_a_wrong_slot_or_size_is_not_read(ends, monkeypatch, change, cause):
    exporter, importer = ends()
    send = wire.Channel.send

    def send_changed(channel, message):
        send(
            channel,
            msgspec.structs.replace(message, **change) if isinstance(message, wire.Chunk) else message,
        )

    monkeypatch.setattr(wire.Channel, "send", send_changed)
    ticket, target = exporter.offer([Extents.of(noise(64))]), torch.zeros(64, dtype=torch.uint8)
    with pytest.raises(TransferError, match=cause):
        importer.pull(ticket, [Extents.of(target)]).wait()
    assert not target.any()
    assert_released(exporter, importer, ticket)


def test_an_exporter_outlives_a_client_that_is_no_importer(ends):
    exporter, importer = ends()
    with socket.create_connection(("127.0.0.1", exporter.port)) as connection:
        connection.sendall(b"GET / HTTP")
        channel = wire.Channel(connection, Deadline(20))
        channel.receive(wire.Greeting)
        with pytest.raises(TransferError, match="not a hisparse side channel"):
            channel.receive(wire.Grant)
    importer.pull(exporter.offer([Extents.of(noise(64))]), [Extents.of(noise(64))]).wait()


def test_an_address_that_cannot_be_encoded_is_a_failed_connection(ends):
    _, importer = ends()
    ticket = wire.Ticket("::1%" + "a" * 100, 1, "worker", "lease")  # Loopback, in a zone that is too long.
    with pytest.raises(TransferError, match="the connection to the peer failed"):
        importer.pull(ticket, []).wait()
