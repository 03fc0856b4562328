"""The page, its files and its data, under /dashboard."""

import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Route

from hisparse.metrics.dashboard.watch import Watch

_STATIC = Path(__file__).parent / "static"
_FILES = {
    f"/dashboard/{name}": _STATIC / name
    for name in ("page.css", "page.js", "charts.js", "alarms.js", "cursor.js", "requests.js")
} | {"/dashboard/echarts.js": _STATIC / "vendor" / "echarts.min.js"}
PAGE_PATHS = ("/dashboard", "/dashboard/", *_FILES)  # They are the same for everyone, so they need no key.
_HEADERS = {
    # The chart library styles its tooltips in line.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def dashboard_routes(watches: Sequence[Watch], needs_key: bool) -> list[Route]:
    """With `needs_key`, the page asks for the API key. Checking it is the caller's job."""
    html = (_STATIC / "page.html").read_text("utf-8")
    html = html.replace("<body>", "<body data-needs-key>") if needs_key else html

    async def page(request: Request) -> Response:
        return HTMLResponse(html, headers=_HEADERS)

    def file_route(path: str, file: Path) -> Route:
        kind = "text/css" if file.suffix == ".css" else "text/javascript"

        async def send(request: Request) -> Response:
            return FileResponse(file, headers=_HEADERS, media_type=kind)

        return Route(path, send)

    async def data(request: Request) -> Response:
        cards = [card for watch in watches for card in watch.cards()]
        known = {card.summary.name: card for card in cards} | {str(n): card for n, card in enumerate(cards)}
        if not (chosen := known.get(request.query_params.get("worker", "0"))):
            raise HTTPException(404, f"worker must be a name, or a number from 0 to {len(cards) - 1}")
        content = {
            "version": 1,
            "time": time.time(),
            "workers": [card.summary for card in cards],
            "chosen": chosen.summary.name,
            "history": chosen.history,
        }
        return Response(msgspec.json.encode(content), headers=_HEADERS, media_type="application/json")

    files = [file_route(path, file) for path, file in _FILES.items()]
    return [Route("/dashboard", page), Route("/dashboard/data", data), *files]
