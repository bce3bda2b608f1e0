"""Request fields that several APIs share."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, defstruct

from whimbrel.core.errors import RequestError
from whimbrel.core.grammar import Grammar
from whimbrel.core.sampling import SAMPLING_FIELDS, SamplingField
from whimbrel.server import limits
from whimbrel.server.body import Body
from whimbrel.text.chat import Json
from whimbrel.text.grammar import grammar_of_kind, json_grammar

Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Meta(max_length=limits.MAX_STOPS)]
Logprobs = Annotated[int, Meta(ge=0, le=limits.MAX_LOGPROBS)]
Count = Annotated[int, Meta(ge=0, le=2**31)]
MessageList = Annotated[list[Json], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
Tools = Annotated[list[Json], Meta(max_length=limits.MAX_TOOLS)]

_SHARED_FIELDS = [field for field in SAMPLING_FIELDS if not field.per_api]


def _body_field(field: SamplingField) -> tuple[str, Any, Any]:
    """The name, type and default of a sampling field in a request body."""
    if field.kind is bool and not field.config_key:
        return field.name, bool, field.default
    if field.kind not in (int, float):
        return field.name, field.annotation | None, None
    # Only described here: `SamplingParams` checks it, with the same words for every caller.
    bounds = {"minimum": field.low} | ({"maximum": field.high} if field.high < math.inf else {})
    number: Any = Annotated[field.kind, Meta(extra_json_schema=bounds)]
    return field.name, number | None, None


if TYPE_CHECKING:
    _SharedFields = Body
else:
    _SharedFields = defstruct(
        "_SharedFields", map(_body_field, _SHARED_FIELDS), bases=(Body,), kw_only=True
    )


class SamplingBody(_SharedFields, kw_only=True):
    """The fields that every generating route takes, whether or not its API defines them.

    The fields of `SamplingParams` are inherited. Some are repeated, to add the server's limits.
    """

    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    logit_bias: Annotated[dict[int, float], Meta(max_length=limits.MAX_BIASES)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKENS)] | None = None
    allowed_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_BIASES)] | None = None
    bad_words: Annotated[list[Stop], Meta(max_length=limits.MAX_BAD_WORDS)] | None = None
    stream: bool = False
    cache_salt: Annotated[str, Meta(max_length=limits.MAX_SALT_CHARACTERS)] | None = None

    def sampling(self, **more: Any) -> Json:
        """Keywords for `SamplingParams`, `None` where not given. `more` has the API's own."""
        return {field.name: getattr(self, field.name) for field in _SHARED_FIELDS} | more


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SchemaHolder(Struct):
    schema: Json | None = None
    strict: bool | None = None


class OutputFormat(Struct):
    """A requested answer format. Chat nests its schema; the other APIs and llama-server do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaHolder | None = None
    schema: Json | None = None
    strict: bool | None = None

    def grammar(self, field: str, *, always_strict: bool = False) -> Grammar | None:
        if self.type == "text":
            return None
        holder = self.json_schema or self
        schema, strict = holder.schema, always_strict or bool(holder.strict)
        if schema is None and self.type == "json_schema":
            raise RequestError(f"{field} is json_schema, but has no schema", field)
        return json_grammar({"type": "object"} if schema is None else schema, field, strict=strict)


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    # vLLM's other keys, which are taken only at their defaults.
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    disable_fallback: bool | None = None
    whitespace_pattern: None = None
    structural_tag: None = None

    def __post_init__(self) -> None:
        for key in "disable_any_whitespace", "disable_additional_properties", "disable_fallback":
            if getattr(self, key):
                raise ValueError(f"{key} is not supported, except as false")


class OpenAIBody(SamplingBody, kw_only=True):
    """The fields that completions and chat have in common."""

    neutral: ClassVar[Mapping[str, Any]] = {
        "add_special_tokens": False,  # to a chat
        "best_of": 1,
        "early_stopping": False,
        "echo": False,
        "include_reasoning": True,
        "length_penalty": 1,
        "logits_processors": [],
        "modalities": ["text"],
        "no_stop_trim": False,
        "return_assistant_tokens_mask": False,
        "return_hidden_states": False,
        "return_mm_kwargs": True,
        "return_prompt_text": False,
        "return_token_offsets": False,
        "routed_experts_prompt_start": 0,
        "separate_reasoning": True,
        "stream_reasoning": True,
        "suffix": "",
        "truncation_side": "left",
        "use_beam_search": False,
        "verbosity": "medium",
    }

    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] = 1
    max_tokens: Count | None = None
    stop: Stop | Stops | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: Logprobs | None = None
    response_format: OutputFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # The same again, as older vLLM, llama-server and SGLang spell it.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Json | str | None = None
    grammar: str | None = None
    regex: str | None = None

    def constraint(self) -> Grammar | None:
        wanted = [
            grammar_of_kind(kind, getattr(self, field), field)
            for kind, fields in _SPELLINGS.items()
            for field in fields
        ]
        if outputs := self.structured_outputs:
            field, kinds = "structured_outputs", outputs.__struct_fields__
            wanted += [grammar_of_kind(kind, getattr(outputs, kind), field) for kind in kinds]
        if self.response_format:
            wanted.append(self.response_format.grammar("response_format"))
        first, second, *_ = (*filter(None, wanted), None, None)
        if first and second:
            message = f"{first.field} and {second.field} both constrain the answer: give one"
            raise RequestError(message, second.field)
        return first


_SPELLINGS = {
    "json": ("guided_json", "json_schema"),
    "regex": ("guided_regex", "regex"),
    "choice": ("guided_choice",),
    "grammar": ("guided_grammar", "grammar"),
}


def thinking_variables(effort: str | None) -> Json:
    """Return the template variables that set reasoning in gpt-oss, Qwen, GLM and DeepSeek."""
    if effort is None:
        return {}
    thinks = effort != "none"
    return {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}


def function_tool(name: Any, description: Any, parameters: Any, strict: Any) -> Json:
    """Build a tool in the form that chat templates expect."""
    function = {"name": name, "description": description, "parameters": parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given | ({"strict": True} if strict else {})}
