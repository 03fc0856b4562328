"""Serves an engine until SIGTERM or SIGINT, then lets its requests finish."""

import asyncio
import logging
import signal
import socket
from contextlib import closing

import uvicorn

from hisparse.engine.engine import Engine
from hisparse.errors import HisparseError
from hisparse.metrics.collector import EngineCollector
from hisparse.metrics.dashboard.watch import Watch, polling
from hisparse.server.app import make_app
from hisparse.server.http import http_config, url_of
from hisparse.server.protocol import ApiError
from hisparse.server.settings import ServerSettings
from hisparse.server.worker import Worker
from hisparse.transport.exporter import listen
from hisparse.transport.settings import TransferSettings, is_loopback

_LAST_REPLY_SECONDS = 5
_log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """Answers the requests that outlast the drain, where uvicorn would cut them off."""

    def __init__(self, config: uvicorn.Config, worker: Worker, drain_seconds: int) -> None:
        super().__init__(config)
        self._worker, self._drain_seconds = worker, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        error = ApiError(503, "the server is shutting down")
        asyncio.get_running_loop().call_later(self._drain_seconds, self._worker.end_all, error)
        await super().shutdown(sockets)


def check_ports(settings: ServerSettings, transfer: TransferSettings) -> None:
    """Finds a port that is taken before minutes go into loading the weights."""
    listen(settings.host, settings.port, "the server").close()
    listen(transfer.host, transfer.port, "the side channel").close()


def run_server(engine: Engine, settings: ServerSettings) -> None:
    """Call it from the main thread."""

    def stop(*_: object) -> None:
        server.should_exit = True

    watch = Watch("This server", EngineCollector(engine.metrics).collect)
    with (
        listen(settings.host, settings.port, "the server") as listener,
        closing(Worker(engine, stop)) as worker,
        polling([watch]),
    ):
        config = http_config(make_app(worker, settings, watch), settings.drain_seconds + _LAST_REPLY_SECONDS)
        server = _Server(config, worker, settings.drain_seconds)
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has drained.
            signal.signal(number, stop)
        if not settings.api_key and not is_loopback(settings.host):
            _log.warning("There is no API key, so anyone who can reach %s may use this server", settings.host)
        _log.info("Serving at %s, role %s", url_of(listener), engine.settings.role)
        server.run([listener])
    if worker.failure:
        raise HisparseError(worker.failure)
