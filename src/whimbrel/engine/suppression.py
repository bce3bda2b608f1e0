"""The tokens that a checkpoint's generation_config.json, or a request, forbids."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated

import msgspec

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.errors import CheckpointError
from whimbrel.core.request import Limits, Request, TokenMask
from whimbrel.engine.constraints import Constraint, MaskSchedule, token_mask
from whimbrel.ops.tensor import Array

_Natural = Annotated[int, msgspec.Meta(ge=0)]
_Word = Annotated[list[_Natural], msgspec.Meta(min_length=1)]


class _Settings(msgspec.Struct):
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[_Word] = []
    no_repeat_ngram_size: _Natural = 0
    min_new_tokens: _Natural = 0


class Suppression:
    """The rules that forbid tokens, as the logits processors of transformers apply them.

    `tokens` are forbidden everywhere, so a bias on the device is enough for them. The other rules
    depend on earlier tokens, and need a constraint on the host.
    """

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        # Whisper's requests carry these rules in their scripts.
        writes_text = limits.generates and not limits.encoder_input_bytes
        config = checkpoint.generation_config if writes_text else {}
        given = {name: value for name, value in config.items() if value is not None}
        try:
            self._settings = settings = msgspec.convert(given, _Settings)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"generation_config.json has a bad value: {error}") from error
        self._end_tokens, self.vocab_size = checkpoint.end_tokens, limits.vocab_size

        words = settings.bad_words_ids
        self._phrases = _BadWords(word for word in words if len(word) > 1)
        # An answer must be able to end.
        single = {word[0] for word in words if len(word) == 1} - self._end_tokens
        always = single.union(settings.suppress_tokens)
        self.tokens = sorted(token for token in always if 0 <= token < self.vocab_size)
        self.ngram_size = settings.no_repeat_ngram_size

    def constrain(self, request: Request, inner: Constraint | None) -> Constraint | None:
        """`inner`, narrowed by the request's own rules, and then by those of the checkpoint."""
        params = request.params
        if params.allowed_token_ids:  # which the front end refuses beside a grammar
            only = TokenMask(list(params.allowed_token_ids), only=True)
            inner = MaskSchedule([only], self.vocab_size)
        if request.bad_words:
            inner = _AnswerConstraint(_BadWords(request.bad_words).after, self.vocab_size, inner)
        if params.min_tokens:
            ends = [*self._end_tokens, *(params.stop_token_ids or ())]
            inner = _AnswerConstraint(
                lambda answer: ends if len(answer) < params.min_tokens else [],
                self.vocab_size,
                inner,
            )
        settings = self._settings
        at_start = settings.begin_suppress_tokens or settings.min_new_tokens
        if at_start or self._phrases or self.ngram_size:
            return _SuppressionConstraint(self, request.prompt, inner)
        return inner

    def forbidden_after(self, tokens: list[int], generated: int) -> list[int]:
        """The tokens that may not follow `tokens`, whose last `generated` are the answer so far."""
        forbidden = [] if generated else list(self._settings.begin_suppress_tokens)
        if generated < self._settings.min_new_tokens:
            forbidden += self._end_tokens
        return forbidden + self._phrases.after(tokens)


class _BadWords:
    """Sequences of tokens that may not be completed."""

    def __init__(self, words: Iterable[Sequence[int]]) -> None:
        self._endings = defaultdict[tuple[int, ...], list[int]](list)  # by the tokens before them
        for *start, last in words:
            self._endings[tuple(start)].append(last)
        self._start_lengths = {len(start) for start in self._endings}

    def __bool__(self) -> bool:
        return bool(self._endings)

    def after(self, tokens: list[int]) -> list[int]:
        """The tokens that would complete one of the words."""
        starts = (tuple(tokens[-length:]) if length else () for length in self._start_lengths)
        return [last for start in starts for last in self._endings.get(start, ())]


class _AnswerConstraint:
    """Narrows `inner` by the tokens that `forbidden` returns for the answer so far."""

    def __init__(
        self, forbidden: Callable[[list[int]], list[int]], vocab_size: int, inner: Constraint | None
    ) -> None:
        self._forbidden, self._vocab_size, self._inner = forbidden, vocab_size, inner
        self._answer: list[int] = []

    def allowed(self) -> Array:
        return _narrowed(self._inner, self._forbidden(self._answer), self._vocab_size)

    def accept(self, token: int) -> None:
        self._answer.append(token)
        if self._inner is not None:
            self._inner.accept(token)


class _SuppressionConstraint:
    def __init__(self, rules: Suppression, prompt: Sequence[int], inner: Constraint | None) -> None:
        self._rules, self._inner, self._prompt_length = rules, inner, len(prompt)
        self._tokens: list[int] = []
        self._ngram_endings: dict[tuple[int, ...], set[int]] = {}
        for token in prompt:
            self._append(token)

    def allowed(self) -> Array:
        generated = len(self._tokens) - self._prompt_length
        forbidden = self._rules.forbidden_after(self._tokens, generated)
        if self._rules.ngram_size:
            forbidden += self._ngram_endings.get(self._ngram_start(), ())
        return _narrowed(self._inner, forbidden, self._rules.vocab_size)

    def accept(self, token: int) -> None:
        self._append(token)
        if self._inner is not None:
            self._inner.accept(token)

    def _append(self, token: int) -> None:
        if self._rules.ngram_size:
            self._ngram_endings.setdefault(self._ngram_start(), set()).add(token)
        self._tokens.append(token)

    def _ngram_start(self) -> tuple[int, ...]:
        length = self._rules.ngram_size - 1
        return tuple(self._tokens[-length:]) if length else ()


def _narrowed(inner: Constraint | None, forbidden: list[int], vocab_size: int) -> Array:
    """The mask of `inner` without the `forbidden` tokens, unless that would leave none."""
    wanted = inner.allowed() if inner else token_mask(TokenMask([], only=False), vocab_size)
    both: Array = wanted & token_mask(TokenMask(forbidden, only=False), vocab_size)
    if spare := vocab_size % 32:  # the bits past the vocabulary are no tokens
        both[-1] &= (1 << spare) - 1
    return both if both.any() else wanted
