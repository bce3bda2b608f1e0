"""The routes that load and unload LoRA adapters while the server runs."""

import asyncio
import logging
from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from whimbrel.core.errors import CheckpointError, RequestError
from whimbrel.server.body import Body
from whimbrel.server.errors import ApiError
from whimbrel.server.exchange import with_body
from whimbrel.server.service import Service

logger = logging.getLogger(__name__)


class UnloadBody(Body, kw_only=True):
    lora_name: Annotated[str, Meta(min_length=1, max_length=256)]
    lora_int_id: int | None = None  # which vLLM's clients send


class LoadBody(UnloadBody, kw_only=True):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False


async def load(service: Service, request: Request) -> Response:
    _check_allowed(service)
    body, adapters = await with_body(request, LoadBody.read), service.frontend.adapters
    name = body.lora_name

    def check_name() -> None:
        if name in service.names:
            raise RequestError(f"{name!r} is the name of the base model", "lora_name")
        if name in adapters.named and not body.load_inplace:
            message = f"the adapter {name!r} is loaded already: give load_inplace to replace it"
            raise RequestError(message, "lora_name")

    check_name()
    try:
        adapter = await asyncio.to_thread(adapters.read, body.lora_path)
    except CheckpointError as error:
        raise RequestError(str(error), "lora_path") from error
    check_name()  # another call may have taken it meanwhile
    adapters.named[name] = adapter
    return _done(service, name, "added")


async def unload(service: Service, request: Request) -> Response:
    _check_allowed(service)
    name = (await with_body(request, UnloadBody.read)).lora_name
    if not service.frontend.adapters.named.pop(name, None):
        raise ApiError(404, f"no adapter {name!r} is loaded", "lora_name", "model_not_found")
    return _done(service, name, "removed")


def _check_allowed(service: Service) -> None:
    if not service.engine.settings.allow_runtime_lora_updating:
        raise ApiError(404, "this route needs serve --allow-runtime-lora-updating")


def _done(service: Service, name: str, outcome: str) -> Response:
    service.frontend.adapters.release_unused()
    logger.info("adapter %r: %s", name, outcome)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' {outcome} successfully.")


ROUTES = {
    "/v1/load_lora_adapter": (LoadBody, load),
    "/v1/unload_lora_adapter": (UnloadBody, unload),
}
