"""Converts a request to Anthropic's Messages API into a `Chat`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from whimbrel.server.api.fields import (
    Count,
    OutputFormat,
    SamplingBody,
    Stops,
    Tools,
    function_tool,
    thinking_variables,
)
from whimbrel.server.api.hosted_tools import is_offered
from whimbrel.server.limits import MAX_MESSAGES
from whimbrel.text.chat import Chat, Json

# Claude Code starts its prompt with this note for Anthropic. It varies, so nothing would be cached.
_BILLING_LINE = "x-anthropic-billing-header:"


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(SamplingBody, kw_only=True):
    neutral: ClassVar[Mapping[str, Any]] = {"mcp_servers": [], "speed": "standard"}

    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Json] | None = None
    max_tokens: Count | None = None
    stop_sequences: Stops | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    context_management: Json | None = None  # permission to drop old content; we keep it all
    chat_template_kwargs: Json | None = None

    def chat(self) -> Chat:
        system = self.system
        if isinstance(system, list):
            system = [block for it in system if (block := _without_billing_line(it))]
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += [message for turn in self.messages for message in _messages(turn)]
        choice = self.tool_choice or ToolChoice("auto")
        last = messages[-1]
        return Chat(
            messages=messages,
            tools=[_tool(tool) for tool in self.tools or () if is_offered(tool, (None, "custom"))],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            tool_name=(choice.name or "") if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=last["role"] == "assistant" and not last.get("tool_calls"),
            variables=thinking_variables(self._effort()) | (self.chat_template_kwargs or {}),
            may_reshape=True,
        )

    def _effort(self) -> str | None:
        effort = self.output_config.effort if self.output_config else None
        if self.thinking is None:
            return effort
        return "none" if self.thinking.type == "disabled" else effort or "medium"


def _without_billing_line(block: Json) -> Json | None:
    text = block.get("text")
    if not (isinstance(text, str) and text.startswith(_BILLING_LINE)):
        return block
    rest = text.partition("\n")[2]
    return block | {"text": rest} if rest.strip() else None


def _messages(turn: Turn) -> Iterator[Json]:
    """Convert one turn to chat messages. Each tool result becomes a message of its own."""
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    message: Json = {"role": turn.role, "content": [], "tool_calls": []}
    results, thoughts = 0, []
    for block in turn.content:
        match block:
            case {"type": "tool_result", "tool_use_id": str(id)}:
                results += 1
                result = {"role": "tool", "tool_call_id": id, "content": block.get("content")}
                yield result | {"is_error": True} if block.get("is_error") else result
            case {"type": "tool_use", "id": str(id), "name": name, "input": arguments}:
                function = {"name": name, "arguments": arguments}
                message["tool_calls"].append({"id": id, "type": "function", "function": function})
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:
                pass  # encrypted by another server
            case _:
                message["content"].append(block)
    if thoughts:
        message["reasoning"] = "".join(thoughts)
    if not results or results < len(turn.content):
        yield message


def _tool(tool: Json) -> Json:
    return function_tool(*map(tool.get, ("name", "description", "input_schema", "strict")))
