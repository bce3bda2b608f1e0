"""The adapters, which translate between one HTTP API each and the front end."""

from typing import Any

from whimbrel.server.api.adapter import BaseAdapter
from whimbrel.server.api.chat import ChatCompletions
from whimbrel.server.api.completions import Completions
from whimbrel.server.api.messages import Messages
from whimbrel.server.api.pooling import Embeddings, Rerank, Score
from whimbrel.server.api.responses import Responses

ADAPTERS: dict[str, type[BaseAdapter[Any]]] = {
    "/v1/completions": Completions,
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/embeddings": Embeddings,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), Rerank),
    **dict.fromkeys(("/v1/score", "/score"), Score),
}
