"""What goes into the engine and what comes out. Token ids only: text lives in `whimbrel.text`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from whimbrel.core.adapters import AdapterLimits
from whimbrel.core.errors import (
    ContextExceeded,
    GenerationError,
    RequestError,
    WhimbrelError,
    describe,
)
from whimbrel.core.sampling import SamplingParams

FinishReason = Literal["stop", "length", "error"]

TEXT_ONLY = "this model reads only text"


@dataclass(frozen=True, slots=True)
class TimestampRules:
    """The token ids that Whisper's timestamp rules need."""

    end_of_text: int  # every text token has a lower id
    first: int  # the timestamp of 0 s; every higher id is a later timestamp
    latest_start: int  # the latest timestamp that an answer may begin with


@dataclass(frozen=True, slots=True)
class TokenMask:
    """The tokens that may come next: only these, or all but these."""

    tokens: list[int]
    only: bool
    timestamps: TimestampRules | None = None  # narrows them further; for a schedule's last mask


@dataclass(frozen=True, slots=True)
class MediaSpan:
    """The prompt tokens `[start, end)` that stand for an image, or for one tile of it."""

    start: int
    end: int
    digest: bytes  # of its content
    columns: int = 1  # the tokens in each of its rows
    pixels: bytes = field(default=b"", compare=False, repr=False)  # uint8 [height, width, 3]


@dataclass(frozen=True, slots=True)
class Pooling:
    """The parts of a prompt that is to be embedded or scored, instead of answered."""

    start: int = 0  # the tokens before this are left out of pooling
    second_start: int | None = None  # in a pair, the tokens from here on have token type 1
    answers: tuple[int, ...] = ()  # if any, the result is their logits after the prompt


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt and one answer. The caller splits `params.n` and watches for `params.stop`."""

    id: int
    prompt: list[int]
    params: SamplingParams
    cache_salt: str | None = None
    encoder_input: bytes | None = None  # float32
    mask_schedule: tuple[TokenMask, ...] = ()  # for each token of the answer; the last repeats
    media: tuple[MediaSpan, ...] = ()
    adapter_digest: bytes | None = None  # of a LoRA adapter's content, since a name can be reused
    # The lengths of prompt prefixes that later prompts are likely to share, such as a system
    # prompt's. Recurrent state is saved there.
    borders: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()  # `params.bad_words`, as tokens
    pooling: Pooling | None = None  # with it, `params.max_tokens` is 0, or 1 for `answers`


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """One token's logprob, rank and likeliest alternatives, before bias, penalties and filters."""

    token: int
    logprob: float
    rank: int  # 1 for the likeliest token
    top: list[tuple[int, float]]  # (token, logprob), likeliest first


@dataclass(slots=True)
class EngineOutput:
    """What one step added to a request. The first output comes when its prompt is done."""

    request_id: int
    tokens: list[int]  # a stop token is included
    cached_tokens: int  # of the prompt
    logprobs: Sequence[TokenLogprobs] = ()  # one per token, if asked for
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # from the second token
    finish_reason: FinishReason | None = None
    error: str | None = None  # why the request failed; `finish_reason` is then "error"
    error_field: str | None = None  # set if the request itself is at fault
    # In the first output: the time since the request's first step was planned.
    prefill_seconds: float = field(default=0.0, compare=False)
    pooled: bytes = b""  # float32: the vector or the score of a request with `pooling`

    @classmethod
    def failure(cls, request_id: int, error: Exception) -> Self:
        reason = str(error) if isinstance(error, WhimbrelError) else describe(error)
        at_fault = error.field if isinstance(error, RequestError) else None
        return cls(request_id, [], 0, finish_reason="error", error=reason, error_field=at_fault)

    def exception(self) -> WhimbrelError:
        """What to raise in the caller of a request that failed."""
        if self.error_field:
            return RequestError(str(self.error), self.error_field)
        return GenerationError(self.error)


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """The scheduler's counts of requests, pages, preemptions and accepted draft tokens."""

    running: int
    waiting: int
    pages_in_use: int  # held by live requests
    pages_total: int
    preemptions: int  # since the start, as are the next two
    verified: int = 0  # times that a request's draft tokens were verified
    accepted: int = 0  # tokens that came of those verifications

    @property
    def accept_length(self) -> float:
        """Tokens for each verification; 0 before the first."""
        return self.accepted / max(self.verified, 1)


@dataclass(frozen=True)
class Limits:
    """The context, vocabulary and encoder input that a request must fit."""

    context: int
    vocab_size: int
    encoder_input_bytes: int = 0  # if the model has an encoder
    wants_borders: bool = False  # whether `Request.borders` has any effect
    image_refusal: str = TEXT_ONLY  # why the model takes no images; empty if it does
    generates: bool = True
    pools: bool = False  # whether the model embeds or scores
    adapters: AdapterLimits | None = None  # if the model takes LoRA adapters
    on_gpu: bool = False

    def check_task(self, *, pools: bool) -> None:
        """Raise `RequestError` unless the model does this kind of work."""
        if not (self.pools if pools else self.generates):
            raise RequestError(
                "this model does not generate: use /v1/embeddings, /v1/rerank or /v1/score, or "
                "whimbrel embed, LLM.embed or LLM.score"
                if self.pools
                else "this model does not embed or score: use an embedding model or a reranker",
                "model",
            )

    def check(self, prompt: list[int], params: SamplingParams, audio: bytes | None = None) -> None:
        """Raise `RequestError` unless this request can run whole. `audio` is its encoder input."""
        if len(audio or b"") != self.encoder_input_bytes:
            raise RequestError(
                "this model only transcribes: use whimbrel transcribe or /v1/audio/transcriptions"
                if self.encoder_input_bytes
                else "this model takes no audio",
                "model",
            )
        params.check()
        if not prompt:
            raise RequestError("the prompt is empty", "prompt")
        self._check_length(len(prompt), params.max_tokens)
        self.check_ids("prompt", prompt)
        self.check_ids("stop_token_ids", params.stop_token_ids or ())
        self.check_ids("allowed_token_ids", params.allowed_token_ids or ())
        self.check_ids("logit_bias", params.logit_bias or ())
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self.vocab_size:
                message = f"{name} is {count}, but the vocabulary has {self.vocab_size} tokens"
                raise RequestError(message, name)

    def _check_length(self, prompt: int, max_tokens: int | None) -> None:
        limit = f"the context limit of {self.context}"
        if max_tokens is None:
            if prompt >= self.context:
                message = f"a prompt of {prompt} tokens leaves no room for an answer within {limit}"
                raise ContextExceeded(message, "prompt", self.context, prompt)
        elif prompt + max_tokens > self.context:
            raise ContextExceeded(
                f"a prompt of {prompt} tokens and max_tokens of {max_tokens} make "
                f"{prompt + max_tokens}, which is past {limit}",
                "prompt" if prompt >= self.context else "max_tokens",
                self.context,
                prompt + max_tokens,
            )

    def check_ids(self, name: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"token id {token} in {name} is outside the vocabulary of {self.vocab_size}",
                    name,
                )
