"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Literal

from whimbrel.core.request import FinishReason, TokenLogprobs
from whimbrel.frontend.job import Choice, Job
from whimbrel.frontend.processor import InputProcessor
from whimbrel.frontend.request_state import RequestState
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
    finish_reason: FinishReason | Literal["abort"] | None
    stop_reason: str | int | None  # the stop string or token; None for the model's own end
    # The text again, parsed as the server does.
    content: str = ""
    reasoning: str | None = None
    tool_calls: list[Json] = field(default_factory=list)  # in the form of OpenAI's chat API


@dataclass
class RequestMetrics:
    """Readings of `time.perf_counter()`; 0 for what has not happened."""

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
    return [ResultBuilder(processor, choices, job.arrival).build() for choices in job.by_prompt]


class ResultBuilder:
    """Builds one prompt's result from what has been read of its choices, as often as they grow."""

    def __init__(
        self,
        processor: InputProcessor,
        choices: list[Choice],
        arrival: float,
        request_id: str | None = None,
    ) -> None:
        self._processor, self._choices, self._arrival = processor, choices, arrival
        self._request_id = str(choices[0].state.request.id) if request_id is None else request_id
        # Kept, so that each token's are converted only once.
        self._prompt_scores: list[Logprobs | None] | None = None
        self._scores: list[list[Logprobs]] = [[] for _ in choices]

    def build(self, *, finished: bool = True) -> RequestOutput:
        """Return the result so far. In a `finished` one, a choice without an end was aborted."""
        choices, prompt = self._choices, self._choices[0].prompt
        started = [it.state for it in choices if it.tokens_read or it.is_read_to_end]
        first = started[0] if started else choices[0].state
        is_scored = first.request.params.prompt_logprobs is not None
        if is_scored and self._prompt_scores is None:
            scores = [_logprobs(self._processor, scored, first) for scored in first.prompt_logprobs]
            self._prompt_scores = [None, *scores]
        return RequestOutput(
            request_id=self._request_id,
            prompt=prompt.text,
            prompt_token_ids=prompt.tokens,
            prompt_logprobs=self._prompt_scores,
            outputs=[self._completion(index, finished) for index in range(len(choices))],
            num_cached_tokens=first.cached_tokens,
            metrics=RequestMetrics(
                self._arrival,
                min((state.first_token_time for state in started), default=0.0),
                max(choice.state.finished_time for choice in choices) if finished else 0.0,
            ),
            finished=finished,
        )

    def _completion(self, index: int, finished: bool) -> CompletionOutput:
        choice, scores = self._choices[index], self._scores[index]
        state, count = choice.state, choice.tokens_read  # the engine's thread may have added more
        output = CompletionOutput(
            index=index,
            text=choice.text,
            token_ids=state.tokens[:count],
            cumulative_logprob=None,
            logprobs=None,
            finish_reason="abort" if finished else None,
            stop_reason=None,
            content=choice.joined("text"),
            reasoning=choice.joined("reasoning") or None,
            tool_calls=[block.tool_call() for block in choice.calls],
        )
        if state.request.params.logprobs is not None:
            scores += [
                _logprobs(self._processor, it, state) for it in state.logprobs[len(scores) : count]
            ]
            output.logprobs = scores.copy()
            output.cumulative_logprob = sum(each.logprob for each in state.logprobs[:count])
        if choice.is_read_to_end:
            is_own_end = state.stop_token in self._processor.end_tokens_of(choice.prompt)
            output.finish_reason = state.finish_reason
            output.stop_reason = state.stop_string or (None if is_own_end else state.stop_token)
        return output


def _logprobs(processor: InputProcessor, scored: TokenLogprobs, state: RequestState) -> Logprobs:
    def spell(token: int) -> str | None:
        if not (processor.has_tokenizer and state.request.params.detokenize):
            return None
        return processor.tokenizer.pieces[token].decode(errors="replace")

    entries = {scored.token: Logprob(scored.logprob, scored.rank, spell(scored.token))}
    for rank, (token, logprob) in enumerate(scored.top, 1):
        entries.setdefault(token, Logprob(logprob, rank, spell(token)))
    return entries
