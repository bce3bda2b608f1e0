"""The OpenAPI description, made from the same structures that check requests."""

import msgspec

from whimbrel.server.api import ADAPTERS, lora, tokens, training
from whimbrel.server.api.adapter import Adapter
from whimbrel.server.api.ollama import routes as ollama
from whimbrel.server.api.ollama.request import OllamaShowBody
from whimbrel.server.api.transcriptions import TranscriptionBody
from whimbrel.text.chat import Json

_ERROR = {
    "type": "object",
    "required": ["error"],
    # A string on Ollama's routes.
    "properties": {"error": {"type": ["object", "string"], "required": ["type", "message"]}},
}


def describe() -> Json:
    adapters = {**ADAPTERS, **ollama.ADAPTERS}
    bodies = {path: adapter.body_type for path, adapter in adapters.items()}
    bodies["/api/show"] = OllamaShowBody
    bodies |= {path: body_type for path, (body_type, _) in tokens.ROUTES.items()}
    bodies |= {path: body_type for path, (body_type, _) in lora.ROUTES.items()}
    bodies[training.UPDATE_PATH] = training.UpdateBody
    schemas, components = msgspec.json.schema_components(
        bodies.values(), ref_template="#/components/schemas/{name}"
    )
    paths: Json = {
        "/v1/models": {"get": _operation("application/json")},
        "/health": {"get": _operation("application/json")},
        "/ping": {method: _operation("application/json") for method in ("get", "post")},
        "/version": {"get": _operation("application/json")},
        "/reset_prefix_cache": {"post": _operation("application/json")},
        "/metrics": {"get": _operation("text/plain")},
        **{path: {"get": _operation("application/json")} for path in ollama.LISTINGS},
    }
    for path, (method, _) in training.ROUTES.items():
        paths[path] = {method.lower(): _operation("application/json")}
    for path, schema in zip(bodies, schemas, strict=True):
        streams = []
        if (adapter := adapters.get(path)) and issubclass(adapter, Adapter):
            streams.append(adapter.stream_type.decode().partition(";")[0])
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        whole = "text/plain" if path in lora.ROUTES else "application/json"
        paths[path] = {"post": _operation(whole, *streams) | {"requestBody": body}}
    form = msgspec.json.schema(TranscriptionBody)["$defs"]["TranscriptionBody"]
    form["properties"]["file"], form["required"] = {"type": "string", "format": "binary"}, ["file"]
    body = {"required": True, "content": {"multipart/form-data": {"schema": form}}}
    operation = _operation("application/json", "text/plain") | {"requestBody": body}
    paths["/v1/audio/transcriptions"] = {"post": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Whimbrel", "version": "1"},
        "paths": paths,
        "components": {"schemas": components},
    }


def _operation(*media_types: str) -> Json:
    error = {"application/json": {"schema": _ERROR}}
    return {
        "responses": {
            "200": {"description": "Success", "content": {kind: {} for kind in media_types}},
            "4XX": {"description": "The caller's mistake, or a full queue", "content": error},
            "503": {"description": "The engine has stopped", "content": error},
        }
    }
