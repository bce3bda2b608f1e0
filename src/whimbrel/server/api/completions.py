"""The adapter for OpenAI's completions."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.core.request import TokenLogprobs
from whimbrel.frontend.generation import Generation
from whimbrel.frontend.job import Delta
from whimbrel.frontend.processor import Prompt
from whimbrel.server.api.choices import ChoicesAdapter, finite
from whimbrel.server.api.fields import Logprobs, OpenAIBody
from whimbrel.text.chat import Json
from whimbrel.text.detokenizer import Detokenizer


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    suffix: str = ""
    echo: bool = False
    logprobs: Logprobs | None = None
    add_special_tokens: bool = True


class _Offsets:
    """Counts the character offset at which each token starts in a text."""

    def __init__(self, detokenizer: Detokenizer | None, start: int) -> None:
        self._detokenizer, self.end = detokenizer, start

    def of(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self.end)
            self.end += len(self._detokenizer.feed([token])) if self._detokenizer else 0
        return offsets


class Completions(ChoicesAdapter[CompletionBody]):
    body_type = CompletionBody
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    @property
    def repeats_prompt(self) -> bool:
        return self.body.echo or super().repeats_prompt

    def generation(self) -> Generation:
        body = self.body
        if body.echo and body.suffix:
            raise RequestError("echo cannot be combined with suffix", "suffix")
        counts = body.logprobs if body.echo else None, self.wanted_prompt_logprobs()
        return Generation(
            prompts=_prompts(body.prompt),
            sampling=body.sampling(
                n=body.n,
                max_tokens=body.max_tokens,
                stop=body.stop or None,
                logprobs=body.logprobs,
                prompt_logprobs=max((it for it in counts if it is not None), default=None),
            ),
            grammar=body.constraint(),
            cache_salt=body.cache_salt,
            add_special_tokens=body.add_special_tokens,
            suffix=body.suffix,
        )

    def content(self, delta: Delta, *, streamed: bool) -> Json:
        echo = self._text(delta.choice.prompt) if self.body.echo and delta.is_first else None
        text = (echo or "") + delta.text
        wanted = self.body.logprobs is not None
        content = {"text": text, "logprobs": self._logprobs(delta, echo) if wanted else None}
        return content | self.prompt_logprobs(delta.choice) | self.prompt_token_ids(delta)

    def _text(self, prompt: Prompt) -> str:
        if prompt.text is None and self.service.processor.has_tokenizer:
            return self.service.processor.tokenizer.decode(prompt.tokens)
        return prompt.text or ""

    def _logprobs(self, delta: Delta, echo: str | None) -> Json:
        choice = delta.choice
        if delta.is_first:
            special = not choice.state.request.params.skip_special_tokens
            self._offsets[choice.index] = self._count_from(len(echo or ""), special=special)
        tokens = choice.state.tokens[delta.tokens]
        scores: list[TokenLogprobs | None] = [*choice.state.logprobs[delta.tokens]]
        offsets = self._offsets[choice.index].of(tokens)
        if echo is not None:
            counter = self._count_from(0, special=True)
            starts = counter.of(choice.prompt.tokens)
            unseen = counter.end - len(echo)  # a BOS or a space that tokenising put in front
            offsets = [max(0, start - unseen) for start in starts] + offsets
            tokens = choice.prompt.tokens + tokens
            scores = [None, *choice.state.prompt_logprobs, *scores]
        return {
            "tokens": list(map(self._spell, tokens)),
            "token_logprobs": [each and finite(each.logprob) for each in scores],
            "top_logprobs": [each and self._top(each) for each in scores],
            "text_offset": offsets,
        }

    @cached_property
    def _offsets(self) -> dict[int, _Offsets]:
        return {}

    def _count_from(self, start: int, *, special: bool) -> _Offsets:
        if not self.service.processor.has_tokenizer:
            return _Offsets(None, start)
        tokenizer = self.service.processor.tokenizer
        pieces = tokenizer.pieces if special else tokenizer.visible_pieces()
        return _Offsets(Detokenizer(pieces), start)

    def _top(self, scored: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*scored.top[: self.body.logprobs], (scored.token, scored.logprob)):
            top.setdefault(self._spell(token), finite(logprob))
        return top

    def _spell(self, token: int) -> str:
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, which OpenAI writes out like this
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _prompts(given: Any) -> list[str | list[int]]:
    kinds = {str} if isinstance(given, str) else set(map(type, given))
    if isinstance(given, str) or kinds <= {int}:
        return [given]
    if int in kinds:
        raise RequestError("prompt mixes token ids with whole prompts", "prompt")
    return list(given)
