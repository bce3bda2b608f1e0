"""Ollama's routes: those that load a model and run a job, and those that describe the models."""

from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive

from whimbrel.core.duration import duration
from whimbrel.core.errors import RequestError
from whimbrel.server.api.ollama.adapters import OllamaChat, OllamaEmbed, OllamaGenerate
from whimbrel.server.api.ollama.request import OllamaShowBody
from whimbrel.server.exchange import GenerationRoute, json_response, with_body
from whimbrel.server.models import Models, ServedModel
from whimbrel.text.chat import Json

OllamaAdapter = type[OllamaChat | OllamaGenerate | OllamaEmbed]

ADAPTERS: dict[str, OllamaAdapter] = {
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
    "/api/embed": OllamaEmbed,
}
_API_VERSION = "0.12.11"  # the first Ollama with all that we take: clients choose features by it
_FOREVER = 100 * 365 * 86400  # seconds
_DEFAULT_TAG = ":latest"


class OllamaRoute(GenerationRoute):
    """A route that also takes `keep_alive`, and an empty request to load or unload its model."""

    _adapter_type: OllamaAdapter

    async def admit(
        self, asked: Any, receive: Receive
    ) -> tuple[ServedModel, float | None] | Response:
        models = self._models
        name = asked.model = _untagged(models, asked.model)
        model = models.find(name)
        try:
            keep_alive = None if asked.keep_alive is None else duration(asked.keep_alive)
        except ValueError as error:
            raise RequestError(f"keep_alive {error}", "keep_alive") from None
        if not asked.is_empty:
            return model, keep_alive
        reply = partial(self._adapter_type.without_job, name or model.names[0])
        if keep_alive == 0 and models.unload(model):
            return json_response(reply("unload"))
        async with models.using(model, receive, keep_alive):
            return json_response(reply("load"))


def routes(models: Models) -> list[Route]:
    return [
        *(Route(path, OllamaRoute(models, it), methods=["POST"]) for path, it in ADAPTERS.items()),
        Route("/api/show", partial(_show, models), methods=["POST"]),
        *(Route(path, partial(answer, models)) for path, answer in LISTINGS.items()),
    ]


async def _tags(models: Models, _: Request) -> Response:
    entries = [_entry(model, name) for model in models.served for name in models.names_of(model)]
    return json_response({"models": entries})


async def _ps(models: Models, _: Request) -> Response:
    entries = []
    for model, service, seconds_left in models.residents():
        ending = datetime.now(UTC) + timedelta(seconds=min(seconds_left, _FOREVER))
        on_gpu = service.engine.limits.on_gpu
        state = {"expires_at": ending, "size_vram": model.card.size if on_gpu else 0}
        entries.append(_entry(model, service.name) | state | {"context_length": model.card.context})
    return json_response({"models": entries})


async def _version(models: Models, _: Request) -> Response:
    return json_response({"version": _API_VERSION})


async def _show(models: Models, request: Request) -> Response:
    body = await with_body(request, OllamaShowBody.read)
    model = models.find(_untagged(models, body.model or body.name))
    card, entry = model.card, _entry(model, model.names[0])
    info = {"general.architecture": card.family, f"{card.family}.context_length": card.context}
    shown = {key: entry[key] for key in ("details", "capabilities", "modified_at")}
    return json_response(shown | {"template": card.template, "model_info": info})


LISTINGS = {"/api/tags": _tags, "/api/ps": _ps, "/api/version": _version}


def _entry(model: ServedModel, name: str) -> Json:
    card = model.card
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(card.modified, UTC),
        "size": card.size,
        "digest": card.digest,
        "capabilities": card.capabilities,
        "details": {
            "parent_model": "",
            "format": card.format,
            "family": card.family,
            "families": [card.family],
            "parameter_size": "",
            "quantization_level": card.number_format,
        },
    }


def _untagged(models: Models, name: str | None) -> str | None:
    """The served name that `name` stands for: to Ollama, NAME and NAME:latest are the same."""
    served = [each for model in models.served for each in models.names_of(model)]
    if not name or name in served:
        return name
    bare = name.removesuffix(_DEFAULT_TAG)
    return next((each for each in served if each.removesuffix(_DEFAULT_TAG) == bare), name)
