"""The routes through which a trainer replaces the weights, or borrows the engine's memory."""

import asyncio
import logging
from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.core.changes import Change, Update
from whimbrel.frontend import changing
from whimbrel.server.body import Body
from whimbrel.server.errors import ApiError
from whimbrel.server.exchange import json_response, with_body
from whimbrel.server.service import Service

logger = logging.getLogger(__name__)

UPDATE_PATH = "/update_weights_from_disk"


class UpdateBody(Body, kw_only=True):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]


async def update(service: Service, request: Request) -> Response:
    if not service.engine.settings.allow_weight_updates:
        raise ApiError(404, "this route needs serve --allow-weight-updates")
    path = (await with_body(request, UpdateBody.read)).model_path
    response = await _make(service, Update(path))
    logger.info("weights: updated from %r", path)
    return response


async def sleep(service: Service, request: Request) -> Response:
    _check_sleep_mode(service)
    level = request.query_params.get("level", "1")
    return await _make(service, changing.sleep_at({"1": 1, "2": 2}.get(level, level)))


async def wake_up(service: Service, request: Request) -> Response:
    _check_sleep_mode(service)
    return await _make(service, changing.wake_up(request.query_params.getlist("tags")))


async def is_sleeping(service: Service, _: Request) -> Response:
    _check_sleep_mode(service)
    return json_response({"is_sleeping": service.engine.status.is_sleeping})


def _check_sleep_mode(service: Service) -> None:
    if not service.engine.settings.enable_sleep_mode:
        raise ApiError(404, "this route needs serve --enable-sleep-mode")


async def _make(service: Service, change: Change) -> Response:
    changing.check_outcome(change, await asyncio.wrap_future(service.engine.change(change)))
    return json_response({"success": True})


ROUTES = {
    UPDATE_PATH: ("POST", update),
    "/sleep": ("POST", sleep),
    "/wake_up": ("POST", wake_up),
    "/is_sleeping": ("GET", is_sleeping),
}
