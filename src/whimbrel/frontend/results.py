"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass, field

from whimbrel.core.request import FinishReason, TokenLogprobs
from whimbrel.frontend.job import Choice, Job
from whimbrel.frontend.processor import InputProcessor
from whimbrel.text.chat import Json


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
    text: str  # as the model wrote it, with the markup of reasoning and tool calls
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or token; None for the model's own end
    # The text again, parsed as the server does.
    content: str = ""
    reasoning: str | None = None
    tool_calls: list[Json] = field(default_factory=list)  # in the form of OpenAI's chat API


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


def collect(processor: InputProcessor, job: Job) -> list[RequestOutput]:
    """Return the result for each prompt of a job that has finished."""
    job.read()
    return [_result(processor, choices, job.arrival) for choices in job.by_prompt]


def _result(processor: InputProcessor, choices: list[Choice], arrival: float) -> RequestOutput:
    prompt, first = choices[0].prompt, choices[0].state
    scores: list[Logprobs | None] | None = None
    if first.request.params.prompt_logprobs is not None:
        scores = [None, *(_logprobs(processor, scored) for scored in first.prompt_logprobs)]
    return RequestOutput(
        request_id=str(first.request.id),
        prompt=prompt.text,
        prompt_token_ids=prompt.tokens,
        prompt_logprobs=scores,
        outputs=[_completion(processor, *pair) for pair in enumerate(choices)],
        num_cached_tokens=first.cached_tokens,
        metrics=RequestMetrics(
            arrival,
            min(choice.state.first_token_time for choice in choices),
            max(choice.state.finished_time for choice in choices),
        ),
    )


def _completion(processor: InputProcessor, index: int, choice: Choice) -> CompletionOutput:
    prompt, state = choice.prompt, choice.state
    scored = state.request.params.logprobs is not None
    stop_token = None if state.stop_token in processor.end_tokens_of(prompt) else state.stop_token
    return CompletionOutput(
        index=index,
        text=choice.text,
        token_ids=state.tokens,
        cumulative_logprob=sum(each.logprob for each in state.logprobs) if scored else None,
        logprobs=[_logprobs(processor, each) for each in state.logprobs] if scored else None,
        finish_reason=state.finish_reason,
        stop_reason=state.stop_string or stop_token,
        content=choice.joined("text"),
        reasoning=choice.joined("reasoning") or None,
        tool_calls=[block.tool_call() for block in choice.calls],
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
