"""Limits on connections: how many, and how long one may keep the server waiting."""

import asyncio
import resource
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from hisparse.server.protocol import ApiError
from hisparse.server.responses import json_response

HEADER_SECONDS = 10
UNREAD_SECONDS = 30


class Connections:
    """Half of the process's files are left for transfers and all else."""

    def __init__(self, wanted: int) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft < (files := min(max(2 * wanted, soft), hard)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
        self.limit = min(wanted, files // 2)
        self.open: set[Connection] = set()
        self.waited_for: dict[Connection, None] = {}  # Those whose turn it is, the longest silent first.

    def make_room(self) -> bool:
        if len(self.open) >= self.limit and self.waited_for:
            next(iter(self.waited_for)).drop()
        return len(self.open) < self.limit

    def drop_all(self) -> None:
        for connection in list(self.open):
            connection.drop()


class Connection(H11Protocol):
    """Unlike httptools, h11 bounds the size of headers."""

    def __init__(self, everyone: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._everyone = everyone
        self._header_timer: asyncio.TimerHandle | None = None
        self._unread_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So that even a reply's last bytes cannot wait for ever.
        if not self._everyone.make_room():
            error = ApiError(
                503, f"all {self._everyone.limit:,} connections are busy", "too_many_connections"
            )
            self.app = json_response(error.body, error.status, {"Connection": "close", "Retry-After": "1"})
        self._everyone.open.add(self)
        self._review(expects_headers=True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._review(expects_headers=True)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._review(expects_headers=False)  # uvicorn times a connection that is only kept alive.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reading()
        self._review(expects_headers=False)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread_timer = _cancelled(self._unread_timer)
        self._review(expects_headers=False)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._forget()

    def drop(self) -> None:
        self.transport.abort()
        self._forget()

    def _forget(self) -> None:
        self._everyone.open.discard(self)
        self._everyone.waited_for.pop(self, None)
        self._header_timer, self._unread_timer = map(_cancelled, (self._header_timer, self._unread_timer))

    def _review(self, expects_headers: bool) -> None:
        if self not in self._everyone.open:
            return
        answering = self.cycle and not self.cycle.response_complete
        self._everyone.waited_for.pop(self, None)
        if not answering or self.conn.their_state is h11.SEND_BODY or self._unread_timer:
            self._everyone.waited_for[self] = None
        if answering:
            self._header_timer = _cancelled(self._header_timer)
        elif expects_headers and not self._header_timer:
            self._header_timer = self.loop.call_later(HEADER_SECONDS, self.drop)

    def _await_reading(self) -> None:
        unsent = self.transport.get_write_buffer_size()

        def check() -> None:
            if self.transport.get_write_buffer_size() < unsent:
                self._await_reading()
            else:
                self.drop()

        self._unread_timer = self.loop.call_later(UNREAD_SECONDS, check)


def _cancelled(timer: asyncio.TimerHandle | None) -> asyncio.TimerHandle | None:
    if timer:
        timer.cancel()
    return None
