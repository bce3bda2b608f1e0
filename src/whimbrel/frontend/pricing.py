"""Estimates the host memory of a request: in the front end, in the engine and in its reply."""

from whimbrel.core.memory import reserve
from whimbrel.core.sampling import SamplingParams
from whimbrel.frontend.job import Job
from whimbrel.frontend.processor import Prompt

# In bytes, from CPython's objects. A token id in a list takes 40.
_CHOICE = 8192
_PROMPT_TOKEN = 40
_PROMPT_TOKEN_COPY = 64  # each choice sends its own to the engine
_CHARACTER = 4
_ANSWER_TOKEN = 160  # its id in both processes, and its piece of text
_SCORED_TOKEN = 640  # with its part of the reply, as objects and as JSON
_ALTERNATIVE = 480
_LISTED_ENTRY = 128
_POOLED_VALUE = 12  # float32: in the engine, in the front end and normalised

# Few answers reach their limit, so the tokens past this many are priced as they come.
_PREPAID_TOKENS = 256


def reserve_prompt(prompt: Prompt, params: SamplingParams, room: int) -> None:
    """Reserve the memory of a prompt and its choices. `room` is what it leaves of the context."""
    tokens, text = len(prompt.tokens), _CHARACTER * len(prompt.text or "")
    lists = params.logit_bias, params.stop_token_ids, params.allowed_token_ids, params.bad_words
    choice = _CHOICE + tokens * _PROMPT_TOKEN_COPY + text  # which `echo` repeats
    choice += _LISTED_ENTRY * sum(len(each or ()) for each in lists)
    choice += 3 * _CHARACTER * sum(map(len, params.stop_strings))
    reserve(tokens * _PROMPT_TOKEN + params.n * choice, "its prompts, times n", "prompt")
    scores = tokens * _scores_price(params.prompt_logprobs)
    reserve(params.n * scores, "the logprobs of its prompts, times n", "logprobs")
    answer = _prepaid_tokens(params, room) * _token_price(params)
    reserve(params.n * answer, "its answers and their logprobs, times n", "max_tokens")


def reserve_pooled(tokens: int, dimensions: int, field: str) -> None:
    """Reserve the memory of one text to embed or pair to score, and of its vector."""
    size = _CHOICE + tokens * (_PROMPT_TOKEN + _PROMPT_TOKEN_COPY) + dimensions * _POOLED_VALUE
    reserve(size, "its texts", field)


def reserve_answers(job: Job, context: int) -> None:
    """Reserve what the answers of `job` have grown to, beyond what was reserved for them."""
    total = 0
    for choice in job.choices:
        request = choice.state.request
        prepaid = _prepaid_tokens(request.params, context - len(request.prompt))
        total += max(len(choice.state.tokens) - prepaid, 0) * _token_price(request.params)
    reserve(total - job.reserved_growth, "its answers so far", "max_tokens", is_running=True)
    job.reserved_growth = total


def _prepaid_tokens(params: SamplingParams, room: int) -> int:
    limit = room if params.max_tokens is None else params.max_tokens
    return limit if params.ignore_eos else min(limit, max(params.min_tokens, _PREPAID_TOKENS))


def _token_price(params: SamplingParams) -> int:
    return _ANSWER_TOKEN + _scores_price(params.logprobs)


def _scores_price(alternatives: int | None) -> int:
    return 0 if alternatives is None else _SCORED_TOKEN + alternatives * _ALTERNATIVE
