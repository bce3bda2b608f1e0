"""A request's sampling parameters, each declared once.

Its checks, the server's request bodies, a model's defaults and the device's row are all derived
from `SAMPLING_FIELDS`. A new field is one line of `SamplingParams`, and its use in each sampler.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from types import NoneType
from typing import Any, Self, get_args, get_origin

from whimbrel.core.errors import RequestError


def _field(default: object, low: float = 0, high: float = math.inf, **more: Any) -> Any:
    """Declare a field with its range, and any other attributes of its `SamplingField`."""
    return field(default=default, metadata={"low": low, "high": high, **more})


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What an answer must match. Exactly one field is given."""

    json: dict[str, Any] | str | None = None  # a JSON schema
    json_object: bool | None = None  # any object
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF

    def __post_init__(self) -> None:
        match self.given():
            case [("json", dict()) | ("json_object", True)]:
                pass
            case [("json" | "regex" | "grammar", str(text))] if text:
                pass
            case [("choice", [*texts])] if all(isinstance(text, str) for text in texts):
                pass
            case given:
                raise RequestError(
                    "structured_outputs takes one of json (a schema), json_object (True), regex, "
                    f"choice (a list of strings) and grammar, not {dict(given)!r:.80}",
                    "structured_outputs",
                )

    def given(self) -> list[tuple[str, Any]]:
        """The name and value of each field that is set."""
        return [pair for pair in vars(self).items() if pair[1] is not None and pair[1] is not False]


@dataclass(kw_only=True)
class SamplingParams:
    """The sampling settings of one request, under vLLM's names and with its defaults.

    Logits are adjusted in this order: bias, repetition penalty, frequency and presence
    penalties, temperature, min-p, top-k, top-p. Logprobs are taken before all of them, unless the
    engine's `logprobs_mode` says otherwise.
    A temperature of 0 is greedy, and a `top_k` of 0 or -1 keeps every token. A `max_tokens` of
    `None` is the checkpoint's limit, or else the context. `logprobs` and `prompt_logprobs` count
    the alternatives to list beside each token. `truncate_prompt_tokens` keeps so many of the
    prompt's last tokens or, at -1, as many as fit. A request of lower `priority` starts sooner.
    """

    n: int = _field(1, 1, per_api=True)
    temperature: float = _field(1.0, 0, 1e6, column=0, config_key="temperature")
    top_p: float = _field(1.0, 0, 1, column=1, config_key="top_p")
    top_k: int = _field(0, -1, column=0, config_key="top_k")
    min_p: float = _field(0.0, 0, 1, column=2, config_key="min_p")
    seed: int | None = _field(None, -(2**63), 2**64 - 1)
    stop: str | Sequence[str] | None = _field(None, config_key="stop_strings", per_api=True)
    stop_token_ids: Sequence[int] | None = _field(None, 0)
    max_tokens: int | None = _field(16, 0, config_key="max_new_tokens", per_api=True)
    ignore_eos: bool = _field(False)
    logprobs: int | None = _field(None, 0, per_api=True)
    prompt_logprobs: int | None = _field(None, 0, per_api=True)
    presence_penalty: float = _field(0.0, -2, 2, column=5, config_key="presence_penalty")
    frequency_penalty: float = _field(0.0, -2, 2, column=4, config_key="frequency_penalty")
    repetition_penalty: float = _field(1.0, 1e-6, 1e6, column=3, config_key="repetition_penalty")
    thinking_token_budget: int | None = _field(None, -1)  # -1 is no limit
    logit_bias: Mapping[int, float] | None = _field(None, -100, 100)
    min_tokens: int = _field(0, 0, 2**31)
    allowed_token_ids: Sequence[int] | None = _field(None, 0)
    bad_words: Sequence[str] | None = _field(None)
    detokenize: bool = _field(True, per_api=True)
    skip_special_tokens: bool = _field(True)
    spaces_between_special_tokens: bool = _field(True)  # no effect: decoding never adds any
    include_stop_str_in_output: bool = _field(False)
    truncate_prompt_tokens: int | None = _field(None, -1, 2**31)
    priority: int = _field(0, -(2**31), 2**31)
    structured_outputs: StructuredOutputsParams | None = _field(None, per_api=True)  # noqa: RUF009

    def __post_init__(self) -> None:
        self.check()

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def check(self) -> None:
        """Raise `RequestError` for a value that no model could honour."""
        for each in SAMPLING_FIELDS:
            if (value := getattr(self, each.name)) is not each.default:
                each.check(value)
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids is empty", "allowed_token_ids")
        if isinstance(self.bad_words, str):
            raise RequestError("bad_words must be a list of strings", "bad_words")
        if self.stop and not self.detokenize:
            raise RequestError("stop needs text, so detokenize must be True", "stop")
        if self.truncate_prompt_tokens == 0:
            message = "truncate_prompt_tokens takes -1 or a positive integer, not 0"
            raise RequestError(message, "truncate_prompt_tokens")


@dataclass(frozen=True)
class SamplingField:
    """What `SamplingParams` declares about one of its fields."""

    name: str
    default: object
    annotation: Any
    kind: type  # int, float, bool, Sequence, Mapping (from token ids to numbers), or a dataclass
    item: type | None  # of a collection
    is_optional: bool
    low: float  # the range of the number, or of a collection's numbers
    high: float
    column: int | None = None  # in the device's row of floats or of ints, by `kind`
    config_key: str | None = None  # that gives a model's default in generation_config.json
    per_api: bool = False  # whether each HTTP API has its own form of it, not the shared one

    @classmethod
    def of(cls, declared: Field[Any]) -> Self:
        annotation: Any = declared.type
        main = get_args(annotation | None)[-2]  # the last before `None`: for `stop`, the sequence
        return cls(
            name=declared.name,
            default=declared.default,
            annotation=annotation,
            kind=get_origin(main) or main,
            item=get_args(main)[-1] if get_origin(main) else None,
            is_optional=NoneType in get_args(annotation),
            **declared.metadata,
        )

    def check(self, value: Any) -> None:
        name, kind = self.name, self.kind
        if value is None and self.is_optional:
            return
        if kind is int:
            _check_integer(name, value, self.low, self.high)
        elif kind is float:
            _check_number(name, value, self.low, self.high)
        elif kind is bool:
            if value not in (True, False):
                raise RequestError(f"{name} must be True or False, not {value!r:.40}", name)
        elif not isinstance(value, kind):
            wanted = kind.__name__.lower() if self.item else kind.__name__
            raise RequestError(f"{name} must be a {wanted}", name)
        elif self.item:
            self._check_items(value)

    def _check_items(self, items: Any) -> None:
        if self.kind is Mapping:
            for token, number in items.items():
                _check_integer(self.name, token, 0, math.inf)
                _check_number(self.name, number, self.low, self.high)
        elif self.item is str:
            texts = [items] if isinstance(items, str) else items
            if not all(isinstance(text, str) and text for text in texts):
                raise RequestError(f"{self.name} must hold strings that are not empty", self.name)
        else:
            for number in items:
                _check_integer(self.name, number, self.low, self.high)


SAMPLING_FIELDS = tuple(map(SamplingField.of, fields(SamplingParams)))


def _check_integer(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} takes an integer {bounds}, not {value!r:.40}", name)


def _check_number(name: str, value: object, low: float, high: float) -> None:
    # Compared as given: NaN fails both tests, and a huge integer has no float.
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= high:
        raise RequestError(
            f"{name} takes a number from {low:g} to {high:g}, not {value!r:.40}", name
        )
