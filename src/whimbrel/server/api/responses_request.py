"""Converts a request to OpenAI's Responses API into a `Chat`."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from msgspec import Struct

from whimbrel.core.errors import RequestError
from whimbrel.server.api.fields import (
    Count,
    MessageList,
    OutputFormat,
    SamplingBody,
    Tools,
    function_tool,
    thinking_variables,
)
from whimbrel.server.api.hosted_tools import is_offered
from whimbrel.server.limits import MAX_NAMESPACE_CHARACTERS, MAX_TOOLS
from whimbrel.text.chat import Chat, Json

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text")


class NamedFunction(Struct):
    type: Literal["function", "custom"]
    name: str


class TextOptions(Struct):
    format: OutputFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class ResponsesBody(SamplingBody, kw_only=True):
    neutral: ClassVar[Mapping[str, Any]] = {
        "background": False,
        "conversation": None,
        "enable_response_messages": False,
        "include_reasoning": True,
        "stop": [],
        "top_logprobs": 0,
        "truncation": "disabled",
    }

    input: str | MessageList
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None  # ours is in the clear
    stream_options: Json | None = None
    chat_template_kwargs: Json | None = None

    @property
    def items(self) -> list[Json]:
        return (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )

    def chat(self, earlier_items: list[Json]) -> Chat:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in earlier_items + self.items:
            _add(messages, item)
        choice = self.tool_choice
        thinking = thinking_variables(self.reasoning.effort if self.reasoning else None)
        return Chat(
            messages=messages,
            tools=[_tool(tool, space) for tool, space in self._offered_tools()],
            tool_choice="required" if isinstance(choice, NamedFunction) else choice,
            tool_name=choice.name if isinstance(choice, NamedFunction) else None,
            parallel_tool_calls=self.parallel_tool_calls,
            variables=thinking | (self.chat_template_kwargs or {}),
            may_reshape=True,
        )

    def addresses(self) -> dict[str, Json]:
        """The name, and any namespace, of each tool, by the name that the model knows."""
        return {
            _full_name(tool["name"], space): {"name": tool["name"]}
            | ({"namespace": space} if space else {})
            for tool, space in self._offered_tools()
        }

    def custom_tools(self) -> set[str]:
        """The names, as the model knows them, of the tools that take free text."""
        tools = self._offered_tools()
        return {_full_name(it["name"], space) for it, space in tools if it["type"] == "custom"}

    def _offered_tools(self) -> Iterator[tuple[Json, str | None]]:
        groups = [_members(tool) for tool in self.tools or ()]
        if (count := sum(len(members) for members, _ in groups)) > MAX_TOOLS:
            message = f"tools has {count} tools with those in namespaces; the limit is {MAX_TOOLS}"
            raise RequestError(message, "tools")
        for members, space in groups:
            yield from ((it, space) for it in members if is_offered(it, ("function", "custom")))


def _members(tool: Json) -> tuple[list[Json], str | None]:
    """The tools in a namespace, and its name. Any other tool stands alone."""
    match tool:
        case {"type": "namespace", "name": str(space)} if len(space) > MAX_NAMESPACE_CHARACTERS:
            message = f"a namespace in tools has a name past {MAX_NAMESPACE_CHARACTERS} characters"
            raise RequestError(message, "tools")
        case {"type": "namespace", "name": str(space), "tools": list(members)}:
            return [it if isinstance(it, dict) else {} for it in members], space
        case {"type": "namespace"}:
            raise RequestError("a namespace in tools needs a name and a list of tools", "tools")
    return [tool], None


def _add(messages: list[Json], item: Json) -> None:
    """Add an input item to `messages`. An assistant's reasoning, text and calls join as one."""

    def turn(*absent: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in absent):
            messages.append({"role": "assistant"})
        return messages[-1]

    match item.get("type") or "message", item:
        case "message", {"role": "assistant", "content": content}:
            turn("content", "tool_calls")["content"] = _parts(content)
        case "message", {"role": "user" | "system" | "developer" as role, "content": content}:
            messages.append({"role": role, "content": _parts(content)})
        case "reasoning", {"content": [{"text": str()}, *_] as parts}:
            text = "\n".join(str(it.get("text", "")) for it in parts if isinstance(it, dict))
            turn("content", "tool_calls", "reasoning")["reasoning"] = text
        case "reasoning", _:
            pass  # a summary, or encrypted by another server
        case "function_call", {"call_id": str(id), "name": name, "arguments": arguments}:
            function = {"name": _full_name(name, item.get("namespace")), "arguments": arguments}
            call = {"id": id, "type": "function", "function": function}
            turn().setdefault("tool_calls", []).append(call)
        case "custom_tool_call", {"input": str(text)}:
            _add(messages, item | {"type": "function_call", "arguments": {"input": text}})
        case "function_call_output" | "custom_tool_call_output", {
            "call_id": str(id),
            "output": output,
        }:
            messages.append({"role": "tool", "tool_call_id": id, "content": _parts(output)})
        case kind, _:
            message = f"input has an item of type {kind!r:.40} that is incomplete or not supported"
            raise RequestError(message, "input")


def _parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [
        part | {"type": "text"}
        if isinstance(part, dict) and part.get("type") in _TEXT_PARTS
        else part
        for part in content
    ]


def _full_name(name: Any, space: Any) -> Any:
    """Join a tool's namespace to its name, since chat templates have no namespaces."""
    return f"{space}__{name}" if space and isinstance(name, str) else name


def _tool(tool: Json, space: str | None) -> Json:
    name = _full_name(tool.get("name"), space)
    if tool["type"] == "function":
        return function_tool(name, *map(tool.get, ("description", "parameters", "strict")))
    text = {"type": "string"}
    match tool.get("format"):
        case {"syntax": str(syntax), "definition": str(definition)}:
            text["description"] = f"Text that matches this {syntax} grammar:\n{definition}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function_tool(name, tool.get("description"), parameters, strict=False)
