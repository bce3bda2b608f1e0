"""The bodies of Ollama's requests, and their messages in the form of OpenAI's chat API."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from whimbrel.core.errors import RequestError
from whimbrel.core.grammar import Grammar
from whimbrel.server import limits
from whimbrel.server.api.fields import Logprobs, SamplingBody, Stops, Tools, thinking_variables
from whimbrel.server.api.pooling import PoolingBody
from whimbrel.server.body import Body
from whimbrel.text.chat import Json
from whimbrel.text.grammar import json_grammar

KeepAlive = float | str | None

_NO_EFFECT = frozenset(
    {
        *("num_batch", "num_gpu", "main_gpu", "num_thread", "draft_num_predict", "numa"),
        *("use_mmap", "use_mlock", "low_vram", "f16_kv"),  # all these tune Ollama's own runner
        *("num_ctx", "num_keep"),  # say what to cut from a long prompt, and we cut nothing
        *("mirostat_tau", "mirostat_eta"),  # without mirostat, which is refused
    }
)
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Options(Body, kw_only=True):
    neutral: ClassVar[Mapping[str, Any]] = {
        "embedding_only": False,
        "logits_all": False,
        "mirostat": 0,
        "penalize_newline": True,
        "tfs_z": 1,
        "typical_p": 1,
        "vocab_only": False,
    }

    num_predict: Annotated[int, Meta(le=2**31)] = -1
    seed: int = -1
    temperature: float | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_last_n: int = -1
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: Stops | None = None

    def sampling(self, defaults: Json) -> Json:
        """Keywords for `SamplingParams`, for a model with these `defaults`."""
        shared = "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"
        chosen = {name: getattr(self, name) for name in shared} | {
            "max_tokens": self.num_predict if self.num_predict > 0 else None,
            "seed": self.seed if self.seed >= 0 else None,
            "repetition_penalty": self.repeat_penalty,
            "stop": self.stop or None,
        }
        chosen = {name: value for name, value in chosen.items() if value is not None}
        penalizes = any(
            (defaults | chosen).get(it, off) != off for it, off in _NO_PENALTIES.items()
        )
        if self.repeat_last_n > 0 and penalizes:
            message = "repeat_last_n is not supported beside a penalty, except as 0 or -1"
            raise RequestError(message, "repeat_last_n")
        return chosen | _NO_PENALTIES if self.repeat_last_n == 0 else chosen


class AnswerBody(SamplingBody, kw_only=True):
    """The fields that chat and generate have in common."""

    stream: bool = True
    format: Json | Literal["", "json"] = ""
    options: Json | None = None
    keep_alive: KeepAlive = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: Logprobs = 0
    # They let Ollama drop messages that do not fit. Here such a prompt is always refused.
    truncate: bool | None = None
    shift: bool | None = None

    def read_options(self) -> Options:
        given = self.options or {}
        try:
            return Options.read({name: given[name] for name in given if name not in _NO_EFFECT})
        except RequestError as error:
            raise RequestError(f"options: {error}", "options") from None

    def grammar(self) -> Grammar | None:
        if not self.format:
            return None
        schema = self.format if isinstance(self.format, dict) else {"type": "object"}
        return json_grammar(schema, "format", strict=False)

    def variables(self) -> Json:
        """The template's variables that set reasoning."""
        if self.think is True:  # at the template's own effort
            return {"enable_thinking": True, "thinking": True}
        efforts: dict[object, str] = {False: "none", "max": "high"}
        return thinking_variables(efforts.get(self.think) or self.think or None)


class Function(Struct):
    name: str
    arguments: Json | None = None


class ToolCall(Struct):
    function: Function
    id: str | None = None


class Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None  # files, in base64
    tool_calls: list[ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatBody(AnswerBody, kw_only=True):
    messages: Annotated[list[Message], Meta(max_length=limits.MAX_MESSAGES)] = []  # noqa: RUF012
    tools: Tools | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages


class OllamaGenerateBody(AnswerBody, kw_only=True):
    neutral: ClassVar[Mapping[str, Any]] = {"template": "", "context": []}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[str] | None = None
    raw: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)


class OllamaEmbedBody(PoolingBody, kw_only=True):
    input: str | Annotated[list[str], Meta(max_length=limits.MAX_INPUTS)] = ""
    truncate: bool = True
    dimensions: int | None = None
    options: Json | None = None  # none of which changes a vector
    keep_alive: KeepAlive = None

    @property
    def is_empty(self) -> bool:
        return not self.input


class OllamaShowBody(Body, kw_only=True):
    neutral: ClassVar[Mapping[str, Any]] = {"system": "", "template": ""}

    name: str | None = None  # the older spelling of `model`
    verbose: bool = False
    options: Json | None = None


def openai_messages(messages: Sequence[Message]) -> list[Json]:
    """Convert messages. Ollama's calls need no ids, so a result finds its call by name or order."""
    converted: list[Json] = []
    unanswered: dict[str, list[str]] = {}  # the ids of the last calls, by name and under ""
    answered: set[str] = set()
    for index, message in enumerate(messages):
        role = message.role.lower()
        each = {"role": role, "content": _content(message), "reasoning": message.thinking or None}
        if calls := message.tool_calls:
            ids = [call.id or f"call_{index}_{place}" for place, call in enumerate(calls)]
            each["tool_calls"] = list(map(_call, calls, ids))
            unanswered, answered = {"": ids[::-1]}, set()
            for call, id in zip(calls[::-1], ids[::-1], strict=True):
                unanswered.setdefault(call.function.name, []).append(id)
        if role == "tool":
            waiting = unanswered.get(message.tool_name or "") or unanswered.get("", [])
            while waiting and waiting[-1] in answered:
                waiting.pop()
            id = message.tool_call_id or (waiting[-1] if waiting else f"call_{index}")
            answered.add(id)
            each |= {"tool_call_id": id, "name": message.tool_name}
        converted.append(each)
    return converted


def _content(message: Message) -> Any:
    text = message.content or ""
    images = [{"type": "image", "image": f"data:;base64,{it}"} for it in message.images or ()]
    return [*images, {"type": "text", "text": text}] if images else text


def _call(call: ToolCall, id: str) -> Json:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"id": id, "type": "function", "function": function}
