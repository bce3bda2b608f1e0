"""Builds the ASGI application: its routes, error handlers and access checks."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from importlib import metadata
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from whimbrel.core.errors import WhimbrelError
from whimbrel.server import openapi, page
from whimbrel.server.admission import Reservations
from whimbrel.server.api import ADAPTERS, lora, tokens, training
from whimbrel.server.api.transcriptions import transcribe
from whimbrel.server.errors import ApiError
from whimbrel.server.exchange import GenerationRoute, error_response, json_response, with_body
from whimbrel.server.guard import KeyGuard, OriginGuard
from whimbrel.server.request_ids import HEADERS, RequestIds
from whimbrel.server.service import Service
from whimbrel.text.chat import Json
from whimbrel.text.generation_defaults import interactive_defaults


def build_app(service: Service, api_key: str | None, origins: Sequence[str]) -> ASGIApp:
    model_entry = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "whimbrel",
        "max_model_len": service.engine.limits.context,
        "reads_images": service.processor.images.is_on,
        "interactive_defaults": interactive_defaults(service.processor.defaults),  # for the page
    }

    def describe(name: str) -> Json:
        adapter = service.frontend.adapters.named.get(name)
        origin = {"root": adapter.path, "parent": service.name} if adapter else {}
        return {"id": name, **model_entry, **origin}

    async def models(_: Request) -> Response:
        names = *service.names, *service.frontend.adapters.named
        return json_response({"object": "list", "data": [describe(name) for name in names]})

    async def model(request: Request) -> Response:
        service.find_adapter(name := request.path_params["name"])
        return json_response(describe(name or service.name))

    async def health(_: Request) -> Response:
        if problem := service.health.problem:
            raise ApiError(503, problem)
        return json_response({"status": "ok"})

    async def version(_: Request) -> Response:
        return json_response({"version": metadata.version("whimbrel")})

    async def reset_prefix_cache(_: Request) -> Response:
        service.frontend.reset_prefix_cache()
        return json_response({"success": True})

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics), media_type=CONTENT_TYPE_LATEST)

    async def chat_page(_: Request) -> Response:
        html, policy = page.assemble()
        return Response(html, headers={"content-security-policy": policy}, media_type="text/html")

    async def description(_: Request) -> Response:
        return json_response(openapi.describe())

    routes = [
        *(
            Route(path, GenerationRoute(service, it), methods=["POST"])
            for path, it in ADAPTERS.items()
        ),
        *(Route(path, _tokenizing(service, path), methods=["POST"]) for path in tokens.ROUTES),
        Route("/v1/audio/transcriptions", partial(transcribe, service), methods=["POST"]),
        *(
            Route(path, partial(answer, service), methods=["POST"])
            for path, (_, answer) in lora.ROUTES.items()
        ),
        *(
            Route(path, partial(answer, service), methods=[method])
            for path, (method, answer) in training.ROUTES.items()
        ),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/ping", health, methods=["GET", "POST"]),
        Route("/version", version),
        Route("/reset_prefix_cache", reset_prefix_cache, methods=["POST"]),
        Route("/metrics", metrics),
        Route("/openapi.json", description),
        Route("/", chat_page),
    ]
    errors = (ApiError, WhimbrelError, HTTPException)
    app: ASGIApp = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refuse))
    app = Reservations(app, service.memory)
    app = OriginGuard(app, origins) if api_key is None else KeyGuard(app, api_key)
    if origins:  # outside the guard, since a browser's preflight carries no key
        app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=HEADERS)
    return RequestIds(app)


def _tokenizing(service: Service, path: str) -> Callable[[Request], Awaitable[Response]]:
    body_type, answer = tokens.ROUTES[path]

    def work(given: Any) -> Json:
        body = body_type.read(given)
        service.find_adapter(body.model)
        return answer(service, body)

    async def endpoint(request: Request) -> Response:
        reads_images = service.processor.images.is_on
        return json_response(await with_body(request, work, may_block=reads_images))

    return endpoint


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, HTTPException):
        return error_response(ApiError.of(error), path)
    message = f"{error.detail}: {request.method} {path:.100}"
    response = error_response(ApiError(error.status_code, message), path)
    response.headers.update(error.headers or {})
    return response
