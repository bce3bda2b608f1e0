"""The adapters, which translate between one HTTP API each and the front end."""

from typing import Any

from whimbrel.server.api.adapter import Adapter
from whimbrel.server.api.chat import ChatCompletions
from whimbrel.server.api.completions import Completions
from whimbrel.server.api.messages import Messages
from whimbrel.server.api.responses import Responses

ADAPTERS: dict[str, type[Adapter[Any]]] = {
    "/v1/completions": Completions,
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
