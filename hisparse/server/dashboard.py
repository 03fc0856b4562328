"""Serves the dashboard alone, for workers that run elsewhere."""

import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from hisparse.metrics.dashboard.routes import dashboard_routes
from hisparse.metrics.dashboard.watch import RANK, Watch, polling
from hisparse.metrics.requests import RequestList
from hisparse.server.app import front_page, guarded_app
from hisparse.server.http import HttpServer, url_of
from hisparse.server.responses import json_response

_log = logging.getLogger(__name__)


@contextmanager
def serving(
    watches: Sequence[Watch],
    listener: socket.socket,
    api_key: str | None = None,
    lists: Mapping[str, Callable[[str], RequestList | None]] | None = None,
) -> Iterator[threading.Event]:
    """Serves from other threads. Use it on the main one; SIGINT and SIGTERM set the event that it yields.

    `lists` fetch the requests of a worker's rank, by the worker's name.
    """

    def requests(request: Request) -> Response:  # It waits for a worker, so Starlette gives it a thread.
        name, _, rank = request.query_params.get("worker", "").partition(RANK)
        fetch = (lists or {}).get(name)
        return json_response(fetch(rank) if fetch else None)

    routes = [front_page(), Route("/requests", requests), *dashboard_routes(watches, bool(api_key))]
    server, stopped = HttpServer(guarded_app(routes, api_key)), threading.Event()
    thread = threading.Thread(target=server.run, args=([listener],), name="hisparse-dashboard", daemon=True)
    handlers = {n: signal.signal(n, lambda *_: stopped.set()) for n in (signal.SIGINT, signal.SIGTERM)}
    thread.start()
    try:
        with polling(watches):
            _log.info("The dashboard is at %s/dashboard", url_of(listener))
            yield stopped
    finally:
        server.should_exit = True
        thread.join()
        for number, handler in handlers.items():
            signal.signal(number, handler)
