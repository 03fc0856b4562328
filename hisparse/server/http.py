"""The HTTP server, which workers and the dashboard share."""

import asyncio
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from hisparse.server.connections import Connection, Connections

# Longer than routers keep an idle connection, or they would send requests into one that is closing.
_KEEP_ALIVE_SECONDS = 120
# asyncio accepts a whole backlog before any connection can be counted, so it is told of a short one.
_ACCEPTED_AT_ONCE, _BACKLOG = 16, 2048
_LAST_REPLY_SECONDS = 4


class HttpServer(uvicorn.Server):
    """When told to exit, it waits `drain_seconds`, and then calls `end_requests` to answer what is left."""

    def __init__(
        self,
        app: ASGIApp,
        max_connections: int = 256,
        drain_seconds: int = 0,
        end_requests: Callable[[], None] = lambda: None,
    ) -> None:
        self.connections = Connections(max_connections)
        config = uvicorn.Config(
            app,
            lifespan="off",
            loop="asyncio",
            http=cast(Any, partial(Connection, self.connections)),
            ws="none",
            log_config=None,
            log_level="warning",
            proxy_headers=False,
            backlog=_ACCEPTED_AT_ONCE,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + _LAST_REPLY_SECONDS + 1,
        )
        super().__init__(config)
        self._drain_seconds, self._end_requests = drain_seconds, end_requests

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(self._drain_seconds, self._end_requests)
        loop.call_later(self._drain_seconds + _LAST_REPLY_SECONDS, self.connections.drop_all)
        await super().shutdown(sockets)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
