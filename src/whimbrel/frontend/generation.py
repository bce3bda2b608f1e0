"""The one request type that `LLM` and every HTTP API turn their input into."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from whimbrel.core.adapters import AdapterWeights
from whimbrel.core.grammar import Grammar
from whimbrel.core.sampling import SamplingParams
from whimbrel.frontend.images import ImagePrompt
from whimbrel.text.chat import Chat

AnyPrompt = Chat | ImagePrompt | str | Iterable[int]


@dataclass(frozen=True, kw_only=True)
class Generation:
    """Prompts to answer together: conversations, texts or token ids."""

    prompts: Sequence[AnyPrompt]
    # Fields of `SamplingParams`, for all prompts. None leaves the model's default.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    params: Sequence[SamplingParams] | None = None  # in place of `sampling`: one for each prompt
    max_tokens_is_ceiling: bool = False  # one that does not fit is lowered, and not refused
    grammar: Grammar | None = None
    cache_salt: str | None = None
    adapters: Sequence[AdapterWeights | None] = ()  # one for each prompt, or none at all
    add_special_tokens: bool = True  # to a text
    suffix: str = ""  # of each text; the answer then fills the gap between the two
