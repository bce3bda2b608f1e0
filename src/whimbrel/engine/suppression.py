"""The tokens that a checkpoint's generation_config.json forbids."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import msgspec

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.errors import CheckpointError
from whimbrel.core.request import Limits, TokenMask
from whimbrel.engine.constraints import Constraint, token_mask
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
        config = {} if limits.encoder_input_bytes else checkpoint.generation_config
        given = {name: value for name, value in config.items() if value is not None}
        try:
            self._settings = settings = msgspec.convert(given, _Settings)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"generation_config.json has a bad value: {error}") from error
        self._end_tokens, self.vocab_size = checkpoint.end_tokens, limits.vocab_size

        endings = defaultdict[tuple[int, ...], list[int]](list)
        for *start, last in settings.bad_words_ids:
            endings[tuple(start)].append(last)
        single = set(endings.pop((), ())) - self._end_tokens  # an answer must be able to end
        always = single.union(settings.suppress_tokens)
        self.tokens = sorted(token for token in always if 0 <= token < self.vocab_size)
        self._endings = dict(endings)  # the last tokens of bad words, by the tokens before them
        self._start_lengths = {len(start) for start in endings}
        self.ngram_size = settings.no_repeat_ngram_size

    def constrain(self, prompt: Sequence[int], inner: Constraint | None) -> Constraint | None:
        """`inner`, narrowed by the rules that depend on earlier tokens, if there are any."""
        settings = self._settings
        at_start = settings.begin_suppress_tokens or settings.min_new_tokens
        if at_start or self._endings or self.ngram_size:
            return _SuppressionConstraint(self, prompt, inner)
        return inner

    def forbidden_after(self, tokens: list[int], generated: int) -> list[int]:
        """The tokens that may not follow `tokens`, whose last `generated` are the answer so far."""
        forbidden = [] if generated else list(self._settings.begin_suppress_tokens)
        if generated < self._settings.min_new_tokens:
            forbidden += self._end_tokens
        for length in self._start_lengths:
            forbidden += self._endings.get(tuple(tokens[-length:]), ())
        return forbidden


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
        mask = token_mask(TokenMask(forbidden, only=False), self._rules.vocab_size)
        if self._inner is None:
            return mask
        wanted = self._inner.allowed()
        both: Array = wanted & mask
        return both if both.any() else wanted  # a request's grammar outranks a model's defaults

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
