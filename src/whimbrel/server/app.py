"""Builds the ASGI application: its routes, error handlers and access checks."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from importlib import metadata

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
from whimbrel.server.api.ollama import routes as ollama
from whimbrel.server.api.transcriptions import transcribe
from whimbrel.server.errors import ApiError
from whimbrel.server.exchange import GenerationRoute, JsonBody, error_response, json_response
from whimbrel.server.guard import KeyGuard, OriginGuard
from whimbrel.server.models import Models, ServedModel
from whimbrel.server.request_ids import HEADERS, RequestIds
from whimbrel.server.service import Service
from whimbrel.text.chat import Json


def build_app(models: Models, api_key: str | None, origins: Sequence[str]) -> ASGIApp:
    created = int(time.time())

    def describe(model: ServedModel, name: str) -> Json:
        entry = {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "whimbrel",
            "max_model_len": model.card.context,
            "capabilities": model.card.capabilities,
            "reads_images": "vision" in model.card.capabilities,
            "interactive_defaults": model.card.interactive_defaults,  # for the page
        }
        if name in model.names:
            return entry
        adapter = models.only.frontend.adapters.named[name]
        return entry | {"root": adapter.path, "parent": model.names[0]}

    async def all_models(_: Request) -> Response:
        data = [describe(each, name) for each in models.served for name in models.names_of(each)]
        return json_response({"object": "list", "data": data})

    async def one_model(request: Request) -> Response:
        model = models.find(name := request.path_params["name"])
        return json_response(describe(model, name or model.names[0]))

    async def health(_: Request) -> Response:
        if problem := models.problem:
            raise ApiError(503, problem)
        return json_response({"status": "ok"})

    async def version(_: Request) -> Response:
        return json_response({"version": metadata.version("whimbrel")})

    async def reset_prefix_cache(_: Request) -> Response:
        models.reset_prefix_cache()
        return json_response({"success": True})

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(models.metrics), media_type=CONTENT_TYPE_LATEST)

    async def chat_page(_: Request) -> Response:
        html, policy = page.assemble()
        return Response(html, headers={"content-security-policy": policy}, media_type="text/html")

    async def description(_: Request) -> Response:
        return json_response(openapi.describe())

    routes = [
        *(
            Route(path, GenerationRoute(models, it), methods=["POST"])
            for path, it in ADAPTERS.items()
        ),
        *(Route(path, _tokenizing(models, path), methods=["POST"]) for path in tokens.ROUTES),
        Route("/v1/audio/transcriptions", partial(transcribe, models), methods=["POST"]),
        *(
            Route(path, partial(_of_only_model, models, answer), methods=["POST"])
            for path, (_, answer) in lora.ROUTES.items()
        ),
        *(
            Route(path, partial(_of_only_model, models, answer), methods=[method])
            for path, (method, answer) in training.ROUTES.items()
        ),
        *ollama.routes(models),
        Route("/v1/models", all_models),
        Route("/v1/models/{name:path}", one_model),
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
    app = Reservations(app, models.shared.memory)
    app = OriginGuard(app, origins) if api_key is None else KeyGuard(app, api_key)
    if origins:  # outside the guard, since a browser's preflight carries no key
        app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=HEADERS)
    return RequestIds(app)


def _tokenizing(models: Models, path: str) -> Callable[[Request], Awaitable[Response]]:
    body_type, answer = tokens.ROUTES[path]

    async def endpoint(request: Request) -> Response:
        body = await JsonBody.read(request, body_type.read)
        async with models.using(models.find(body.value.model), request.receive) as service:
            may_block = service.processor.images.is_on
            reply = await body.apply(partial(answer, service), may_block=may_block)
        return json_response(reply)

    return endpoint


async def _of_only_model(
    models: Models, answer: Callable[[Service, Request], Awaitable[Response]], request: Request
) -> Response:
    return await answer(models.only, request)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, HTTPException):
        return error_response(ApiError.of(error), path)
    message = f"{error.detail}: {request.method} {path:.100}"
    response = error_response(ApiError(error.status_code, message), path)
    response.headers.update(error.headers or {})
    return response
