"""The HTTP server's configuration, which workers and the dashboard share."""

import socket

import uvicorn
from starlette.types import ASGIApp

# Longer than routers keep an idle connection, or they would send requests into one that is closing.
_KEEP_ALIVE_SECONDS = 120


def http_config(app: ASGIApp, shutdown_seconds: int) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        lifespan="off",
        http="h11",  # Unlike httptools, it bounds the size of headers.
        ws="none",
        log_config=None,
        log_level="warning",
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=shutdown_seconds,
    )


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
