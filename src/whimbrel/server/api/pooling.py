"""The routes that embed texts and score pairs: OpenAI's embeddings, and vLLM's rerank and score."""

import base64
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta

from whimbrel.core.errors import RequestError
from whimbrel.core.memory import reserve
from whimbrel.frontend.job import Delta
from whimbrel.frontend.pooling import Embedding, PoolingJob, Scoring
from whimbrel.server.api.adapter import BaseAdapter
from whimbrel.server.body import Body
from whimbrel.server.limits import MAX_INPUTS, MAX_SALT_CHARACTERS
from whimbrel.server.service import Service
from whimbrel.text.chat import Json

_SMALL_REPLY = 2**14  # numbers: quicker to write than to hand to a thread
NUMBER_BYTES = {"float": 64, "base64": 16}  # of memory, as objects and as JSON

_Texts = Annotated[list[str], Meta(min_length=1, max_length=MAX_INPUTS)]


class PoolingBody(Body, kw_only=True):
    neutral: ClassVar[Mapping[str, Any]] = {"priority": 0, "add_special_tokens": True}

    truncate_prompt_tokens: int | None = None
    cache_salt: Annotated[str, Meta(max_length=MAX_SALT_CHARACTERS)] | None = None


class EmbeddingsBody(PoolingBody, kw_only=True):
    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[int, Meta(ge=0)] = 0  # for all
    return_documents: bool = True
    instruction: str | None = None


class ScoreBody(PoolingBody, kw_only=True):
    queries: str | _Texts | None = None
    text_1: str | _Texts | None = None
    documents: str | _Texts | None = None
    items: str | _Texts | None = None
    text_2: str | _Texts | None = None
    instruction: str | None = None


B = TypeVar("B", bound=PoolingBody)


class PoolingAdapter(BaseAdapter[B]):
    """Turns one request into an `Embedding` or a `Scoring`, and its results into the reply."""

    job: PoolingJob

    def __init__(self, service: Service, body: B, arrival: float) -> None:
        super().__init__(service, body, arrival)
        request = self.request()
        request.truncate_prompt_tokens = body.truncate_prompt_tokens
        request.cache_salt = body.cache_salt
        try:
            self.job = service.frontend.prepare_pooling(request)
        except RequestError as error:
            if name := self.field_names().get(error.field or ""):
                error.args, error.field = (str(error).replace(f"{error.field}[", f"{name}["),), name
            raise
        self.job.arrival = arrival

    @property
    def has_large_reply(self) -> bool:
        return len(self.job.choices) * self.job.dimensions > _SMALL_REPLY

    @abstractmethod
    def request(self) -> Embedding | Scoring: ...

    def reply(self, id_prefix: str, **fields: Any) -> Json:
        job = self.job
        usage = {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}
        return {
            "id": f"{id_prefix}-{job.key}",
            "model": self.service.name,
            **fields,
            "usage": usage,
        }


class Embeddings(PoolingAdapter[EmbeddingsBody]):
    body_type = EmbeddingsBody

    def __init__(self, service: Service, body: EmbeddingsBody, arrival: float) -> None:
        super().__init__(service, body, arrival)
        numbers = len(self.job.choices) * self.job.dimensions
        reserve(numbers * NUMBER_BYTES[self.body.encoding_format], "its embeddings", "input")

    def request(self) -> Embedding:
        body = self.body
        is_one = isinstance(body.input, str) or isinstance(body.input[0], int)
        inputs: Any = [body.input] if is_one else body.input
        if len(inputs) > MAX_INPUTS:
            raise RequestError(
                f"there are {len(inputs)} inputs; the limit is {MAX_INPUTS}", "input"
            )
        return Embedding(inputs=inputs, dimensions=body.dimensions, prompt_name=body.prompt_name)

    def field_names(self) -> dict[str, str]:
        return {"prompt": "input"}

    def whole(self, deltas: list[Delta]) -> Json:
        vectors = self.job.vectors()
        if self.body.encoding_format == "base64":
            rows = [base64.b64encode(row.astype("<f4").data).decode() for row in vectors]
        else:
            rows = vectors.tolist()
        data = [{"object": "embedding", "index": at, "embedding": it} for at, it in enumerate(rows)]
        return self.reply("embd", object="list", created=self.job.created, data=data)


class Rerank(PoolingAdapter[RerankBody]):
    body_type = RerankBody

    def request(self) -> Scoring:
        body = self.body
        self._texts = [it if isinstance(it, str) else it.text for it in body.documents]
        return Scoring(queries=body.query, documents=self._texts, instruction=body.instruction)

    def field_names(self) -> dict[str, str]:
        return {"queries": "query"}

    def whole(self, deltas: list[Delta]) -> Json:
        ranked = sorted(enumerate(self.job.scores().tolist()), key=lambda each: -each[1])
        results = []
        for index, score in ranked[: self.body.top_n or None]:
            shown = {"document": {"text": self._texts[index]}} if self.body.return_documents else {}
            results.append({"index": index, **shown, "relevance_score": score})
        return self.reply("rerank", results=results)


class Score(PoolingAdapter[ScoreBody]):
    body_type = ScoreBody

    def request(self) -> Scoring:
        body, names = self.body, self.field_names()
        queries, documents = getattr(body, names["queries"]), getattr(body, names["documents"])
        return Scoring(queries=queries, documents=documents, instruction=body.instruction)

    def field_names(self) -> dict[str, str]:
        return {
            "queries": self._one_of("queries", "text_1"),
            "documents": self._one_of("documents", "items", "text_2"),
        }

    def whole(self, deltas: list[Delta]) -> Json:
        scores = enumerate(self.job.scores().tolist())
        data = [{"object": "score", "index": index, "score": score} for index, score in scores]
        return self.reply("score", object="list", created=self.job.created, data=data)

    def _one_of(self, *names: str) -> str:
        given = [name for name in names if getattr(self.body, name) is not None]
        if len(given) != 1:
            raise RequestError(f"give exactly one of {', '.join(names)}", names[0])
        return given[0]
