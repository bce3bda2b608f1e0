"""The adapter for Anthropic's Messages API."""

from collections.abc import Iterator

from whimbrel.core.errors import ContextExceeded
from whimbrel.frontend.generation import Generation
from whimbrel.frontend.job import Block, Delta
from whimbrel.server.api.adapter import BlockAdapter, named_event
from whimbrel.server.api.messages_request import MessagesBody
from whimbrel.server.errors import ApiError
from whimbrel.text.chat import Json, parse_json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(BlockAdapter[MessagesBody]):
    body_type = MessagesBody

    def field_names(self) -> dict[str, str]:
        return {"prompt": "messages", "stop": "stop_sequences"}

    def overflow_message(self, error: ContextExceeded) -> str:
        if error.needed is None:
            return f"prompt is too long: {error}"
        return f"prompt is too long: {error.needed} tokens > {error.context} maximum"

    def generation(self) -> Generation:
        body = self.body
        form = body.output_config.format if body.output_config else None
        sampling = body.sampling(max_tokens=body.max_tokens, stop=body.stop_sequences)
        if body.thinking and body.thinking.budget_tokens is not None:
            sampling["thinking_token_budget"] = body.thinking.budget_tokens
        return Generation(
            prompts=[body.chat()],
            sampling=sampling,
            grammar=form.grammar("output_config", always_strict=True) if form else None,
            cache_salt=body.cache_salt,
            max_tokens_is_ceiling=True,
        )

    def whole(self, deltas: list[Delta]) -> Json:
        content = [_block(block, block.text) for block in self.job.choices[0].blocks]
        return self._message() | self._ending() | {"content": content}

    def begin(self) -> Iterator[bytes]:
        yield named_event("message_start", message=self._message())

    def open_block(self, block: Block) -> Iterator[bytes]:
        yield named_event("content_block_start", index=block.index, content_block=_block(block, ""))

    def grow_block(self, block: Block, text: str) -> bytes:
        kind, key = _DELTAS[block.kind]
        return named_event(
            "content_block_delta", index=block.index, delta={"type": kind, key: text}
        )

    def close_block(self, block: Block) -> Iterator[bytes]:
        yield named_event("content_block_stop", index=block.index)

    def keep_alive(self) -> bytes:
        return named_event("ping")

    def last_events(self) -> bytes:
        ending = named_event("message_delta", delta=self._ending(), usage=self._usage())
        return ending + named_event("message_stop")

    def error_event(self, error: ApiError) -> bytes:
        return named_event("error", error=error.shaped_for("/v1/messages")["error"])

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.job.key}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        (choice,) = self.job.choices
        stop = choice.state.stop_string
        reason = "stop_sequence" if stop else _STOP_REASONS[choice.finish_reason or "stop"]
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        job = self.job
        return {
            "input_tokens": job.prompt_tokens - job.cached_tokens,
            "cache_read_input_tokens": job.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": job.completion_tokens,
        }


def _block(block: Block, text: str) -> Json:
    if block.kind == "call":
        call = {"id": f"toolu_{block.key}", "name": block.name, "input": parse_json(text) or {}}
        return {"type": "tool_use", **call}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}
