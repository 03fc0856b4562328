"""The endpoint plugin that lists single requests. vLLM loads it only if VLLM_PLUGINS names it."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from hisparse_vllm.startup import is_asked_for

PATH = "/v1/hisparse/requests"  # vLLM's API key guards all under /v1.


class RequestsRoute:
    name, required_tasks = "hisparse", ("generate",)

    def attach_router(self, app: Any) -> None:
        app.add_route(PATH, self._listed)

    async def init_state(self, engine_client: Any, *others: object) -> None:
        self._client = engine_client

    async def _listed(self, request: Request) -> JSONResponse:
        config = self._client.vllm_config
        if not (is_asked_for(config) and config.kv_transfer_config.get_from_extra_config("explain", False)):
            return JSONResponse({"error": "the connector's key explain is not set"}, 404)
        lists = dict(await self._client.engine_core.call_utility_all_async("hisparse_requests"))
        if (rank := request.query_params.get("rank") or min(lists)) not in lists:
            return JSONResponse({"error": f"rank must be one of {', '.join(lists)}"}, 404)
        return JSONResponse(lists[rank])
