"""The routes, the API key, and the translation of errors."""

import hmac
import time

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from hisparse.errors import CapacityError, ContextError, HisparseError, RequestError
from hisparse.metrics.collector import EngineCollector, RouterCollector
from hisparse.metrics.dashboard.routes import PAGE_PATHS, dashboard_routes
from hisparse.metrics.dashboard.watch import Watch
from hisparse.server.completions import Completions
from hisparse.server.intake import Intake
from hisparse.server.protocol import ApiError
from hisparse.server.responses import error_response, json_response
from hisparse.server.settings import ServerSettings
from hisparse.server.styles import ChatStyle, CompletionStyle
from hisparse.server.worker import Worker

OPEN_PATHS = ("/health", "/", *PAGE_PATHS)  # Every other path needs the API key, if there is one.


def make_app(
    worker: Worker, settings: ServerSettings, watch: Watch | None = None, intake: Intake | None = None
) -> Starlette:
    """The dashboard shows `watch`, which the caller polls."""
    context, intake = worker.engine.cache.settings.max_tokens, intake or Intake(settings)
    model = {
        "id": settings.model_names[0],
        "object": "model",
        "created": int(time.time()),
        "owned_by": "hisparse",
        "max_model_len": context,
    }

    async def health(request: Request) -> Response:
        if worker.failure:
            raise ApiError(503, "the engine has failed")
        return json_response({"status": "ok"})

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [model]})

    async def status(request: Request) -> Response:
        return json_response(await worker.call(worker.engine.status))

    async def requests(request: Request) -> Response:
        return json_response(intake.journal.listed())

    registry = CollectorRegistry()
    registry.register(EngineCollector(lambda: worker.metrics()))
    registry.register(RouterCollector(lambda: worker.metrics(), settings.model_names[0]))

    async def metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"Content-Type": kind})

    def generating(path: str, style: type[CompletionStyle | ChatStyle]) -> Route:
        endpoint = Completions(worker, settings, intake, style(worker.engine.vocabulary, context, settings))
        return Route(path, endpoint, methods=["POST"])

    routes = [
        Route("/health", health),
        Route("/status", status),
        Route("/requests", requests),
        Route("/metrics", metrics),
        Route("/v1/models", models),
        generating("/v1/completions", CompletionStyle),
        generating("/v1/chat/completions", ChatStyle),
    ]
    if watch:
        routes += [front_page(), *dashboard_routes([watch], bool(settings.api_key))]
    return guarded_app(routes, settings.api_key)


def front_page() -> Route:
    return Route("/", RedirectResponse("dashboard"), methods=["GET"])


def guarded_app(routes: list[Route], api_key: str | None) -> Starlette:
    return Starlette(
        routes=routes,
        middleware=[Middleware(_KeyGuard, api_key)] if api_key else [],
        # Starlette logs and raises again only what reaches the handler of `Exception`.
        exception_handlers=dict.fromkeys(
            (ApiError, HisparseError, HTTPException, ClientDisconnect, Exception), _fail
        ),
    )


class _KeyGuard:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        known = scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._key)
        if known or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        refusal = ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        await error_response(refusal)(scope, receive, send)


async def _fail(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error_response(error)
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path']!r:.200}"
            return json_response(ApiError(error.status_code, message).body, error.status_code, error.headers)
        case ContextError():
            return error_response(ApiError(400, str(error), "context_length_exceeded", "prompt"))
        case RequestError() | CapacityError():
            return error_response(ApiError(400, str(error)))
        case ClientDisconnect():
            return error_response(ApiError(499, "the client has disconnected"))
        case _:
            known = isinstance(error, HisparseError)
            return error_response(ApiError(500, str(error) if known else "the server failed; see its log"))
