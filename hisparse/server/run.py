"""Serves an engine until SIGTERM or SIGINT, then lets its requests finish."""

import logging
import signal
from contextlib import closing

from hisparse.engine.engine import Engine
from hisparse.errors import HisparseError
from hisparse.metrics.collector import EngineCollector
from hisparse.metrics.dashboard.watch import Watch, polling
from hisparse.server.app import make_app
from hisparse.server.http import HttpServer, url_of
from hisparse.server.intake import Intake
from hisparse.server.settings import ServerSettings
from hisparse.server.worker import Worker
from hisparse.transport.exporter import listen
from hisparse.transport.settings import TransferSettings, is_loopback

_log = logging.getLogger(__name__)


def check_ports(settings: ServerSettings, transfer: TransferSettings) -> None:
    """Finds a port that is taken before minutes go into loading the weights."""
    listen(settings.host, settings.port, "the server").close()
    listen(transfer.host, transfer.port, "the side channel").close()


def make_server(worker: Worker, settings: ServerSettings, watch: Watch | None = None) -> HttpServer:
    intake = Intake(settings)
    app = make_app(worker, settings, watch, intake)
    return HttpServer(app, settings.max_connections, settings.drain_seconds, intake.close)


def run_server(engine: Engine, settings: ServerSettings) -> None:
    """Call it from the main thread."""

    def stop(*_: object) -> None:
        server.should_exit = True

    with (
        listen(settings.host, settings.port, "the server") as listener,
        closing(Worker(engine, stop)) as worker,
        polling([watch := Watch("This server", EngineCollector(worker.metrics).collect)]),
    ):
        server = make_server(worker, settings, watch)
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has drained.
            signal.signal(number, stop)
        if not settings.api_key and not is_loopback(settings.host):
            _log.warning("There is no API key, so anyone who can reach %s may use this server", settings.host)
        if (limit := server.connections.limit) < settings.max_connections:
            _log.warning("At most %d connections are taken; raise `ulimit -n` for more", limit)
        _log.info("Serving at %s, role %s", url_of(listener), engine.settings.role)
        _log.info("The dashboard is at %s/dashboard", url_of(listener))
        server.run([listener])
    if worker.failure:
        raise HisparseError(worker.failure)
