"""Scrapes another process's /metrics."""

import time

import httpx
import msgspec
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from hisparse.errors import ConfigError, first_line
from hisparse.metrics.dashboard.reading import Unreadable
from hisparse.metrics.requests import RequestList
from hisparse.units import MIB

MAX_REPLY_BYTES = 8 * MIB
TIMEOUT_SECONDS = 3
_MAX_URL_CHARACTERS = 2000


class Remote:
    """`address` is a worker's base URL, with or without the scheme, or the URL of its metrics.

    It uses no proxy and follows no redirect, so the key goes to that worker alone.
    """

    def __init__(self, address: str, api_key: str | None = None) -> None:
        self.url = _metrics_url(address)
        self.name = str(self.url).removeprefix("http://").removesuffix("/metrics")
        self._is_vllm = False  # As of the last scrape.
        headers = {"Accept": "text/plain; version=0.0.4", "Accept-Encoding": "identity"}
        headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        transport = (
            httpx.HTTPTransport()
        )  # With one given, proxy variables are ignored and SSL_CERT_FILE is not.
        self._client = httpx.Client(headers=headers, timeout=TIMEOUT_SECONDS, transport=transport)

    def __call__(self) -> list[Metric]:
        try:
            body = self._get(self.url)
        except httpx.TimeoutException as error:
            raise Unreadable(f"no reply within {TIMEOUT_SECONDS} s") from error
        except httpx.HTTPError as error:
            raise Unreadable(first_line(error).split("] ")[-1]) from error
        try:
            families = list(text_string_to_metric_families(body.decode()))
        except (ValueError, IndexError) as error:
            raise Unreadable("its reply is not in Prometheus's text format") from error
        self._is_vllm = all(family.name != "hisparse_requests_running" for family in families)
        return families

    def requests(self, rank: str) -> RequestList | None:
        """None if it gives no such list. Its card says why, if it is unreachable."""
        url = self.url.join("requests")
        if self._is_vllm:
            url = self.url.join("v1/hisparse/requests").copy_set_param("rank", rank)
        try:
            return msgspec.json.decode(self._get(url), type=RequestList)
        except (httpx.HTTPError, Unreadable, msgspec.DecodeError, UnicodeError, RecursionError):
            return None

    def _get(self, url: httpx.URL) -> bytearray:
        body, end = bytearray(), time.monotonic() + TIMEOUT_SECONDS
        with self._client.stream("GET", url) as reply:
            if reply.status_code != 200:
                hint = "; it needs the right --api-key" if reply.status_code in (401, 403) else ""
                raise Unreadable(f"it answers with HTTP {reply.status_code}{hint}")
            for piece in reply.iter_raw():
                body += piece
                if len(body) > MAX_REPLY_BYTES:
                    raise Unreadable(f"its reply is larger than the limit of {MAX_REPLY_BYTES // MIB} MiB")
                if time.monotonic() > end:
                    raise Unreadable(f"no whole reply within {TIMEOUT_SECONDS} s")
        return body


def _metrics_url(address: str) -> httpx.URL:
    if "@" in address:  # Not echoed, and never shown on the page.
        raise ConfigError("a worker's URL must hold no user name or password; use --api-key")
    try:
        url = httpx.URL(address if "://" in address else f"http://{address}")
        valid = url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 1 << 16
    except (httpx.InvalidURL, UnicodeError):
        valid = False
    if not valid or len(address) > _MAX_URL_CHARACTERS or any(map(str.isspace, address)):
        raise ConfigError(f"{address!r:.200} is not a worker's URL, such as http://127.0.0.1:8000")
    path = url.path.rstrip("/").removesuffix("/metrics").removesuffix("/v1")
    return url.copy_with(path=f"{path}/metrics", fragment=None)
