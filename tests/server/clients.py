"""Clients that send and read only when told to."""

import http.client
import json
import socket
import threading
from contextlib import closing, contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"


def connect(server, data=b""):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(data)
    return connection


def post(server, body):
    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    data = json.dumps(body).encode()
    return connect(server, HEAD + b"Content-Length: %d\r\n\r\n%s" % (len(data), data))


def answer(connection):
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, response.read()


def assert_closed(connection):
    with suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass


def metric(server, name, prefix="hisparse_"):
    families = text_string_to_metric_families(server.request("/metrics")[1].decode())
    return next(s.value for family in families for s in family.samples if s.name == prefix + name)


@contextmanager
def in_a_long_step(server, prompt=(5,)):
    """Keeps the engine inside the step of one request."""
    launch, began, go = server.engine._launch, threading.Event(), threading.Event()

    def held(batch):
        began.set(), go.wait(60)
        return launch(batch)

    server.engine._launch = held
    with post(server, {"prompt": prompt, "max_tokens": 1}) as first:
        try:
            assert began.wait(60)
            yield first
        finally:
            go.set()
