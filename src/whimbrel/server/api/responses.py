"""The adapter for OpenAI's Responses API."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec

from whimbrel.core.errors import ContextExceeded, RequestError
from whimbrel.frontend.generation import Generation
from whimbrel.frontend.job import Block, Delta
from whimbrel.server.api.adapter import BlockAdapter, named_event
from whimbrel.server.api.responses_request import ResponsesBody
from whimbrel.server.body import decode_json
from whimbrel.server.errors import ApiError
from whimbrel.server.limits import MAX_BODY_BYTES, MAX_MESSAGES
from whimbrel.server.response_store import History, new_id
from whimbrel.text.chat import Json, parse_json

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class Responses(BlockAdapter[ResponsesBody]):
    body_type = ResponsesBody
    _events_sent = 0
    _history: History = ()  # up to this response's output, if it is to be stored

    def field_names(self) -> dict[str, str]:
        return {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"}

    def overflow_message(self, error: ContextExceeded) -> str:
        return f"Your input exceeds the context window of this model: {error}"

    def generation(self) -> Generation:
        body, history = self.body, self._earlier_turns()
        conversation = (*history, msgspec.json.encode(body.items))
        items = _earlier_items(conversation) if history else []
        if body.store:
            self._history = conversation
        return Generation(
            prompts=[body.chat(items)],
            sampling=body.sampling(max_tokens=body.max_output_tokens),
            grammar=body.text.format.grammar("text") if body.text and body.text.format else None,
            cache_salt=body.cache_salt,
        )

    def whole(self, deltas: list[Delta]) -> Json:
        job, (choice,) = self.job, self.job.choices
        cut = choice.finish_reason == "length"
        reasoning = choice.joined("reasoning")
        thought = len(self.service.processor.tokenizer.encode(reasoning, special=False))
        output = [self._closed_item(block) for block in choice.blocks]
        if self.body.store:
            self.service.shared.responses.put(
                self._id, (*self._history, msgspec.json.encode(output))
            )
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "usage": {
                "input_tokens": job.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": job.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": job.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": min(thought, job.completion_tokens)},
                "total_tokens": job.prompt_tokens + job.completion_tokens,
            },
        }

    def begin(self) -> Iterator[bytes]:
        for kind in () if self._events_sent else ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def keep_alive(self) -> bytes:
        opening = b"".join(self.begin())
        return opening or self._event("in_progress", response=self._response("in_progress"))

    def open_block(self, block: Block) -> Iterator[bytes]:
        item = self._item(block, "in_progress", None)
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **_place(block), part=_part(block, ""))

    def grow_block(self, block: Block, text: str) -> bytes:
        if self._is_custom(block):
            return b""  # its input is known once the JSON around it is whole
        more: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{_STREAMS[block.kind]}.delta", **_place(block), delta=text, **more)

    def close_block(self, block: Block) -> Iterator[bytes]:
        done, place, text = f"{_STREAMS[block.kind]}.done", _place(block), block.text
        if self._is_custom(block):
            yield self._event("custom_tool_call_input.delta", **place, delta=_custom_input(text))
            yield self._event("custom_tool_call_input.done", **place, input=_custom_input(text))
        elif block.kind == "call":
            yield self._event(done, **place, **self._addresses[block.name], arguments=text)
        else:
            more: Json = {"logprobs": []} if block.kind == "text" else {}
            yield self._event(done, **place, text=text, **more)
            yield self._event("content_part.done", **place, part=_part(block, text))
        item = self._closed_item(block)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def last_events(self) -> bytes:
        response = self.whole([])
        return self._event(response["status"], response=response)

    def error_event(self, error: ApiError) -> bytes:
        detail = {"code": "server_error", "message": error.message}
        opening = b"".join(self.begin())
        return opening + self._event(
            "failed", response=self._response("failed") | {"error": detail}
        )

    def _earlier_turns(self) -> History:
        if (id := self.body.previous_response_id) is None:
            return ()
        if (history := self.service.shared.responses.get(id)) is None:
            message = "previous_response_id names no stored response: send the whole conversation"
            raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
        return history

    @cached_property
    def _id(self) -> str:
        return new_id()

    @cached_property
    def _addresses(self) -> dict[str, Json]:
        return self.body.addresses()

    @cached_property
    def _custom_tools(self) -> set[str]:
        return self.body.custom_tools()

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and block.name in self._custom_tools

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._events_sent += 1
        return named_event(f"response.{kind}", sequence_number=self._events_sent - 1, **fields)

    def _closed_item(self, block: Block) -> Json:
        (choice,) = self.job.choices
        cut = choice.finish_reason == "length" and block is choice.blocks[-1]
        return self._item(block, "incomplete" if cut else "completed", block.text)

    def _item(self, block: Block, status: str, text: str | None) -> Json:
        item = {"id": _id(block), "status": status}
        if block.kind == "call":
            item |= self._addresses[block.name] | {"call_id": f"call_{block.key}"}
            if self._is_custom(block):
                return {"type": "custom_tool_call", **item, "input": _custom_input(text or "")}
            return {"type": "function_call", **item, "arguments": text or ""}
        content = [] if text is None else [_part(block, text)]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _response(self, status: str) -> Json:
        body, params = self.body, self.job.choices[0].state.request.params
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.job.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": body.previous_response_id,
            "store": body.store,
        }


def _earlier_items(conversation: History) -> list[Json]:
    """The items before the last turn of a conversation, which as a whole must fit in a body."""
    field = "previous_response_id"
    too_large = f"{field} and input make a conversation that is larger than a body may be"
    if sum(map(len, conversation)) > MAX_BODY_BYTES:
        raise RequestError(f"{too_large}: more than {MAX_BODY_BYTES // 2**20} MiB", field)
    try:
        turns = decode_json(b"[%b]" % b",".join(conversation))
    except RequestError as error:
        raise RequestError(f"{too_large}: {error}", field) from None
    if sum(map(len, turns)) > MAX_MESSAGES:
        raise RequestError(f"{too_large}: more than {MAX_MESSAGES} items", field)
    return [item for turn in turns[:-1] for item in turn]


def _custom_input(arguments: str) -> str:
    """The text of a call to a custom tool. Arguments of another shape are passed on as written."""
    match parse_json(arguments):
        case {"input": str(text)}:
            return text
    return arguments


def _id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.key}"


def _place(block: Block) -> Json:
    place = {"item_id": _id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
