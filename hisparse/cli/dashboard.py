"""`hisparse dashboard`."""

import logging
from typing import Annotated

import typer

from hisparse.cli.output import start_logging
from hisparse.errors import ConfigError
from hisparse.server.settings import ServerSettings
from hisparse.transport.exporter import listen
from hisparse.transport.settings import is_loopback

DEFAULT_PORT = 8050
MAX_WORKERS = 64
_log = logging.getLogger(__name__)


def dashboard(
    urls: Annotated[
        list[str], typer.Argument(metavar="URL...", help="Servers: hisparse's, or vLLM's with the connector.")
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 is any free port.")] = DEFAULT_PORT,
    api_key: Annotated[
        str | None,
        typer.Option(help="Sent to the workers. The page asks for it too.", envvar="HISPARSE_API_KEY"),
    ] = None,
) -> None:
    """Show live metrics of several workers on one page, until interrupted."""
    # Other commands need no HTTP library.
    from hisparse.metrics.dashboard.remote import Remote
    from hisparse.metrics.dashboard.watch import Watch
    from hisparse.server.dashboard import serving

    ServerSettings(model_names=(), host=host, port=port, api_key=api_key)  # The same checks.
    if len(urls) > MAX_WORKERS:
        raise ConfigError(f"a dashboard shows at most {MAX_WORKERS} workers, not {len(urls):,}")
    remotes = {remote.url: remote for remote in (Remote(url, api_key) for url in urls)}
    watches = [Watch(remote.name, remote) for remote in remotes.values()]
    with listen(host, port, "the dashboard") as listener:
        start_logging()
        if not api_key and not is_loopback(host):
            _log.warning("There is no API key, so anyone who can reach %s may see these metrics", host)
        lists = {remote.name: remote.requests for remote in remotes.values()}
        with serving(watches, listener, api_key, lists) as stopped:
            while not stopped.wait(1):
                pass
