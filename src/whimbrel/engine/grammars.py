"""Grammars as the engine's constraints, through llguidance."""

from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from whimbrel.core.errors import RequestError
from whimbrel.core.grammar import Grammar
from whimbrel.core.request import TokenMask
from whimbrel.engine.constraints import token_mask
from whimbrel.engine.thinking import ThinkingCounter
from whimbrel.ops.tensor import Array


class GrammarConstraint:
    """Holds one answer to a grammar. `ends` is the mask of the end tokens."""

    def __init__(self, grammar: Grammar, matcher: LLMatcher, ends: Array) -> None:
        self._matcher, self._field = matcher, grammar.field
        self._opener, self._after = grammar.opener, grammar.after
        self._ends, self._is_stuck = ends, False
        stop_tokens = TokenMask([*grammar.stop_tokens], only=True)
        self._stops = ends | token_mask(stop_tokens, 32 * len(ends))

    def allowed(self) -> Array:
        if self._opener is not None:
            opener = token_mask(TokenMask([self._opener], only=True), 32 * len(self._ends))
            return opener | self._matching()
        return self._matching() if self._after is None else ~self._stops

    def _matching(self) -> Array:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(self._ends)].copy()
        if self._matcher.is_error() or self._matcher.is_accepting():
            return mask
        mask &= ~self._stops
        self._is_stuck = not mask.any()
        return self._ends if self._is_stuck else mask

    def accept(self, token: int) -> None:
        if self._opener is not None:
            opens, self._opener = token == self._opener, None
            if opens:
                return
            self._after = None
        if self._after is not None:
            self._after = None if token == self._after else self._after
        elif not (self._is_stuck or self._matcher.is_stopped()):
            self._matcher.consume_token(token)

    def check(self) -> None:
        """Raise `RequestError` if the matcher gave up, since its end must not pass for a match."""
        if self._is_stuck:
            message = f"{self._field} cannot be completed without a token in stop_token_ids"
            raise RequestError(message, "stop_token_ids")
        _check(self._matcher, self._field)


class BudgetConstraint:
    """Holds one answer to a thinking budget, and to its grammar if it has one."""

    def __init__(
        self, counter: ThinkingCounter, inner: GrammarConstraint | None, words: int
    ) -> None:
        self._counter, self._inner, self._words = counter, inner, words

    def allowed(self) -> Array:
        if (forced := self._counter.forced_token) is not None:
            return token_mask(TokenMask([forced], only=True), 32 * self._words)
        return self._inner.allowed() if self._inner else np.full(self._words, -1, np.int32)

    def accept(self, token: int) -> None:
        self._counter.accept(token)
        if self._inner:
            self._inner.accept(token)

    def check(self) -> None:
        if self._inner:
            self._inner.check()


CompiledGrammar = GrammarConstraint | BudgetConstraint


class GrammarCompiler:
    """Compiles grammars for one vocabulary, whose `description` is its tokenizer.json."""

    def __init__(self, description: str | None, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer: LLTokenizer | str  # or why there is none
        self._ends = token_mask(TokenMask(list(end_tokens), only=True), vocab_size)
        if description is None or not end_tokens:
            self._tokenizer = "this model lacks a tokenizer or an end token"
            return
        try:
            self._tokenizer = _index(description, vocab_size, list(end_tokens))
        except ValueError as error:
            self._tokenizer = f"llguidance cannot read this model's tokenizer ({error})"

    def compile(self, grammar: Grammar) -> Callable[[], CompiledGrammar]:
        """Return a function that makes the constraint of one more answer."""
        if isinstance(self._tokenizer, str):
            message = f"{grammar.field} cannot be enforced: {self._tokenizer}"
            raise RequestError(message, grammar.field)
        tokenizer, budget = self._tokenizer, grammar.budget
        matcher = _matcher(tokenizer, grammar.source, grammar.field) if grammar.source else None

        def copy() -> CompiledGrammar:
            inner = GrammarConstraint(grammar, matcher.deep_copy(), self._ends) if matcher else None
            if budget is None:
                assert inner is not None
                return inner
            counter = ThinkingCounter(budget, tokenizer.decode_bytes)
            return BudgetConstraint(counter, inner, len(self._ends))

        return copy


def _matcher(tokenizer: LLTokenizer, source: str, field: str) -> LLMatcher:
    # A row has four items for each optional property. The process has its own budget of time.
    limits = LLParserLimits(max_items_in_row=2**14, verbose_errors=False)
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
    matcher.compute_bitmask()  # the first mask is the slowest, and shows a hopeless grammar
    _check(matcher, field)
    return matcher


def _check(matcher: LLMatcher, field: str) -> None:
    if matcher.is_error():
        reason = " ".join(matcher.get_error().split())[:300]
        raise RequestError(f"{field} cannot be enforced: {reason}", field)


def _index(description: str, vocab_size: int, end_tokens: list[int]) -> LLTokenizer:
    try:
        return LLTokenizer(description, vocab_size, end_tokens)
    except ValueError as error:
        if "too small" not in str(error):
            raise
        return LLTokenizer(description, None, end_tokens)  # it has tokens that the model lacks
