"""JSON replies."""

from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from hisparse.server.protocol import ApiError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, _HEADERS.get(error.status))
