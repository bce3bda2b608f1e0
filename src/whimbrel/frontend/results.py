"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass

from whimbrel.core.request import FinishReason, TokenLogprobs
from whimbrel.frontend.processor import InputProcessor, Prompt
from whimbrel.frontend.request_state import RequestState


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None


Logprobs = dict[int, Logprob]
"""By token id: the token that is there, then the likeliest alternatives."""


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or token; None for the model's own end


@dataclass
class RequestMetrics:
    """Readings of `time.perf_counter()`."""

    arrival_time: float
    first_token_time: float
    finished_time: float


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    metrics: RequestMetrics
    finished: bool = True


def collect(
    processor: InputProcessor, prompt: Prompt, answers: list[RequestState], arrival: float
) -> RequestOutput:
    """The result of one prompt, with the text that its finished `answers` have left to read."""
    first = answers[0]
    scores: list[Logprobs | None] | None = None
    if first.request.params.prompt_logprobs is not None:
        scores = [None, *(_logprobs(processor, scored) for scored in first.prompt_logprobs)]
    return RequestOutput(
        request_id=str(first.request.id),
        prompt=prompt.text,
        prompt_token_ids=prompt.tokens,
        prompt_logprobs=scores,
        outputs=[_completion(processor, prompt, *pair) for pair in enumerate(answers)],
        num_cached_tokens=first.cached_tokens,
        metrics=RequestMetrics(
            arrival,
            min(answer.first_token_time for answer in answers),
            max(answer.finished_time for answer in answers),
        ),
    )


def _completion(
    processor: InputProcessor, prompt: Prompt, index: int, answer: RequestState
) -> CompletionOutput:
    scored = answer.request.params.logprobs is not None
    stop_token = None if answer.stop_token in processor.end_tokens_of(prompt) else answer.stop_token
    return CompletionOutput(
        index=index,
        text=answer.read(),
        token_ids=answer.tokens,
        cumulative_logprob=sum(each.logprob for each in answer.logprobs) if scored else None,
        logprobs=[_logprobs(processor, each) for each in answer.logprobs] if scored else None,
        finish_reason=answer.finish_reason,
        stop_reason=answer.stop_string or stop_token,
    )


def _logprobs(processor: InputProcessor, scored: TokenLogprobs) -> Logprobs:
    def spell(token: int) -> str | None:
        if not processor.has_tokenizer:
            return None
        return processor.tokenizer.pieces[token].decode(errors="replace")

    entries = {scored.token: Logprob(scored.logprob, scored.rank, spell(scored.token))}
    for rank, (token, logprob) in enumerate(scored.top, 1):
        entries.setdefault(token, Logprob(logprob, rank, spell(token)))
    return entries
