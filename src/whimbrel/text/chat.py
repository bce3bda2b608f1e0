"""A chat request, and the checks that bring its messages into one plain form."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from whimbrel.core.errors import RequestError
from whimbrel.text.chat_images import ChatImages

Json = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FAILURE = "The tool call failed.\n"
# An agent cannot take these back out of its history, so a refusal would end its conversation.
_RESULT_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_pil"), "An image"),
    **dict.fromkeys(("document", "file", "input_file"), "A file"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in theirs


@dataclass(frozen=True, kw_only=True)
class Chat:
    """Messages and tools in the form of OpenAI's chat API."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Json] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    tool_name: str | None = None  # the one tool that a required call may use
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # more for the template
    templates: Mapping[str, str] | None = None  # Jinja sources by name, in place of the model's
    may_reshape: bool = False  # the turns came from another API's form, so their shape is ours
    images: ChatImages | None = None  # once they have been taken out of `messages`

    def callable_functions(self) -> dict[str, Json]:
        """The description of each tool that the reply may call, by its name."""
        functions = self._functions()
        if self.tool_name is not None:
            if self.tool_name not in functions:
                message = f"tool_choice names {self.tool_name!r:.70}, which is not in tools"
                raise RequestError(message, "tool_choice")
            return {self.tool_name: functions[self.tool_name]}
        if self.tool_choice == "required" and not functions:
            raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
        return {} if self.tool_choice == "none" else functions

    def _functions(self) -> dict[str, Json]:
        functions: dict[str, Json] = {}
        for index, tool in enumerate(self.tools):
            match tool:
                case {"type": "function", "function": {"name": str(name)} as function} if name:
                    if not isinstance(function.get("parameters") or {}, dict):
                        message = f"tools[{index}]: parameters must be a JSON schema"
                        raise RequestError(message, "tools")
                    functions[name] = function
                case _:
                    raise RequestError(f"tools[{index}] must be a function with a name", "tools")
        return functions


def split_conversations(given: Sequence[Any]) -> Sequence[Any]:
    """Return `given` if it is a list of conversations, and otherwise a list of that one."""
    match given:
        case [[*_], *_]:
            return given
        case [*_]:
            return [given]
    raise RequestError(f"messages must be a list, not {given!r:.40}", "messages")


def plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[Json]:
    """Check and copy messages, making content one string and a call's arguments an object."""
    if not messages:
        raise RequestError("messages is empty", "messages")
    return [_plain(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain(given: Mapping[str, Any], where: str) -> Json:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise RequestError(f"{where} needs a role out of {', '.join(_ROLES)}", "messages")
    # Templates ask whether a key is there, so a null or an empty list of calls must go.
    message = {key: value for key, value in given.items() if value is not None}
    if "content" not in message and message["role"] not in ("assistant", "tool"):
        raise RequestError(f"{where} has no content", "messages")
    if "function_call" in message:  # no template reads it
        raise RequestError(f"{where}: function_call is not supported, only tool_calls", "messages")
    content = message.get("content", message.get("refusal", ""))
    message["content"] = _text(content, where, is_result=message["role"] == "tool")
    if message["role"] == "tool" and message.get("is_error") is True:
        message["content"] = f"{_FAILURE}{message['content']}"  # few templates read the flag
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}: tool_calls must be a list", "messages")
        message["tool_calls"] = [_call(call, where) for call in calls]
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    return message


def _text(content: object, where: str, *, is_result: bool) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list | tuple) else [None]:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if is_result and kind in _RESULT_MEDIA:
                texts.append(f"[{_RESULT_MEDIA[kind]} was left out: this model reads only text.]")
            case {"type": str(kind)} if kind != "text":
                message = f"{where}: content of type {kind!r:.40} is not supported, only text"
                raise RequestError(message, "messages")
            case _:
                raise RequestError(f"{where}: content must be a string or text parts", "messages")
    return "\n".join(texts)


def _call(call: Any, where: str) -> Json:
    match call:
        case {"function": {"name": str()} as function}:
            arguments = function.get("arguments") or {}
        case _:
            raise RequestError(f"{where}: a tool call needs a function with a name", "messages")
    if isinstance(arguments, str):
        # A call that was cut short stays as text, so that the conversation can go on.
        parsed = parse_json(arguments)
        arguments = parsed if isinstance(parsed, dict) else arguments
    return {**call, "function": {**function, "arguments": arguments}}


def parse_json(text: str) -> Any:
    """Parse `text`, or return `None` if it is not strict JSON."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # NaN, lone surrogates
    except (ValueError, RecursionError):
        return None
    return value
