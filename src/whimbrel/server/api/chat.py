"""The adapter for OpenAI's chat completions."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from whimbrel.core.errors import RequestError
from whimbrel.frontend.generation import Generation
from whimbrel.frontend.job import Block, Choice, Delta
from whimbrel.server.api.choices import ChoicesAdapter, finite
from whimbrel.server.api.fields import (
    Count,
    Logprobs,
    MessageList,
    OpenAIBody,
    Tools,
    thinking_variables,
)
from whimbrel.server.api.hosted_tools import is_offered
from whimbrel.text.chat import Chat, Json

# Clients are split between the two names.
_REASONING_KEYS = ("reasoning_content", "reasoning")


class FunctionName(Struct):
    name: str


class NamedTool(Struct):
    type: Literal["function"]
    function: FunctionName


class ChatBody(OpenAIBody, kw_only=True):
    messages: MessageList
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Logprobs = 0
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatCompletions(ChoicesAdapter[ChatBody]):
    body_type = ChatBody
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def field_names(self) -> dict[str, str]:
        limit = "max_tokens" if self.body.max_completion_tokens is None else "max_completion_tokens"
        return {"prompt": "messages", "max_tokens": limit}

    def generation(self) -> Generation:
        body, choice = self.body, self.body.tool_choice
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        chat = Chat(
            messages=body.messages,
            tools=[it for it in body.tools or () if is_offered(it, ("function", "custom"))],
            tool_choice="required" if isinstance(choice, NamedTool) else choice,
            tool_name=choice.function.name if isinstance(choice, NamedTool) else None,
            parallel_tool_calls=body.parallel_tool_calls,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            variables=thinking_variables(body.reasoning_effort) | (body.chat_template_kwargs or {}),
        )
        limit = body.max_completion_tokens
        sampling = body.sampling(
            n=body.n,
            max_tokens=body.max_tokens if limit is None else limit,
            stop=body.stop or None,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=self.wanted_prompt_logprobs(),
        )
        return Generation(
            prompts=[chat], sampling=sampling, grammar=body.constraint(), cache_salt=body.cache_salt
        )

    def whole(self, deltas: list[Delta]) -> Json:
        prompt = self.prompt_logprobs(deltas[0].choice) | self.prompt_token_ids(deltas[0])
        return super().whole(deltas) | prompt

    def chunk(self, delta: Delta) -> Json:
        return super().chunk(delta) | self.prompt_token_ids(delta)

    def events(self, delta: Delta) -> Iterator[bytes]:
        shows_tokens = self.body.logprobs or self.body.return_token_ids
        if delta.pieces or delta.is_first or delta.is_last or shows_tokens:
            yield from super().events(delta)

    def content(self, delta: Delta, *, streamed: bool) -> Json:
        logprobs = self._logprobs(delta) if self.body.logprobs else None
        if streamed:
            return {"delta": _change(delta), "logprobs": logprobs}
        return {"message": _message(delta.choice), "logprobs": logprobs}

    def _logprobs(self, delta: Delta) -> Json:
        entries = [
            self._entry(each.token, each.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in each.top]}
            for each in delta.choice.state.logprobs[delta.tokens]
        ]
        return {"content": entries, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self.token_bytes(token)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}


def _message(choice: Choice) -> Json:
    text, calls = choice.joined("text"), choice.calls
    message: Json = {"role": "assistant", "content": (text or None) if calls else text}
    if reasoning := choice.joined("reasoning"):
        message |= dict.fromkeys(_REASONING_KEYS, reasoning)
    if calls:
        message["tool_calls"] = [block.tool_call() for block in calls]
    return message | {"refusal": None}


def _change(delta: Delta) -> Json:
    change: Json = {"role": "assistant", "content": ""} if delta.is_first else {}
    calls: dict[Block, Any] = {}
    for block, text in delta.pieces:
        if block.kind != "call":
            for key in ("content",) if block.kind == "text" else _REASONING_KEYS:
                change[key] = change.get(key, "") + text
        elif block in calls:
            calls[block]["function"]["arguments"] += text
        else:
            call = {"function": {"arguments": text}} if text else block.tool_call("")
            calls[block] = {"index": delta.choice.calls.index(block), **call}
    if calls:
        change["tool_calls"] = list(calls.values())
    return change
