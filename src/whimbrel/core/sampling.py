"""How tokens are chosen, and when to stop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from whimbrel.core.errors import RequestError


@dataclass(kw_only=True)
class SamplingParams:
    """The sampling settings of one request, under vLLM's names and with its defaults.

    Logits are adjusted in this order: bias, repetition penalty, frequency and presence
    penalties, temperature, min-p, top-k, top-p. Logprobs are taken before all of them.
    """

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 keep every token
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    max_tokens: int | None = 16  # None is the checkpoint's limit, or else the context
    ignore_eos: bool = False
    logprobs: int | None = None  # alternatives to list beside each chosen token
    prompt_logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None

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
        _integer("n", self.n, 1)
        _integer("top_k", self.top_k, -1)
        for name in ("max_tokens", "logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                _integer(name, count, 0)
        if self.seed is not None:
            _integer("seed", self.seed, -(2**63), 2**64 - 1)
        _number("temperature", self.temperature, 0, 1e6)
        _number("top_p", self.top_p, 0, 1)
        _number("min_p", self.min_p, 0, 1)
        _number("presence_penalty", self.presence_penalty, -2, 2)
        _number("frequency_penalty", self.frequency_penalty, -2, 2)
        _number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        if self.ignore_eos not in (True, False):
            message = f"ignore_eos must be True or False, not {self.ignore_eos!r:.40}"
            raise RequestError(message, "ignore_eos")
        self._check_collections()

    def _check_collections(self) -> None:
        kinds = {"stop": Sequence, "stop_token_ids": Sequence, "logit_bias": Mapping}
        for name, kind in kinds.items():
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):
                raise RequestError(f"{name} must be a {kind.__name__.lower()}", name)
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise RequestError("stop must hold strings that are not empty", "stop")
        for token in self.stop_token_ids or ():
            _integer("stop_token_ids", token, 0)
        for token, bias in (self.logit_bias or {}).items():
            _integer("logit_bias", token, 0)
            _number("logit_bias", bias, -100, 100)


def _integer(name: str, value: object, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} takes an integer {bounds}, not {value!r:.40}", name)


def _number(name: str, value: object, low: float, high: float) -> None:
    # Compared as given: NaN fails both tests, and a huge integer has no float.
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= high:
        raise RequestError(
            f"{name} takes a number from {low:g} to {high:g}, not {value!r:.40}", name
        )
