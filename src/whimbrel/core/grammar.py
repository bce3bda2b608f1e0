"""What an answer must match, as plain data that can be sent to the engine's process."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Grammar:
    """A grammar in llguidance's terms, and the tokens at which it starts or stops to apply."""

    source: str
    field: str  # of the request, to name in errors
    is_json: bool = False  # then only its own end may end it, and no stop string
    after: int | None = None  # the token that ends free reasoning, if the answer starts with that
    stop_tokens: tuple[int, ...] = ()  # of the request, which must wait for a complete match
