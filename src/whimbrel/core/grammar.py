"""What an answer must match, as plain data that can be sent to the engine's process."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ThinkingBudget:
    """The most tokens that the reasoning at the start of an answer may have."""

    tokens: int
    opener: str  # empty if the prompt has opened the reasoning
    closer: str
    closing_tokens: tuple[int, ...]  # forced once the budget is spent


@dataclass(frozen=True)
class Grammar:
    """A grammar in llguidance's terms, and the tokens at which it starts or stops to apply."""

    source: str  # empty if any text will do
    field: str  # of the request, to name in errors
    is_json: bool = False  # then only its own end may end it, and no stop string
    after: int | None = None  # the token that ends free reasoning, if the answer starts with that
    opener: int | None = None  # set if that reasoning is optional: the token that starts it
    budget: ThinkingBudget | None = None
    stop_tokens: tuple[int, ...] = ()  # of the request, which must wait for a complete match
