"""Passes tools to the chat templates that do not simply read `tools`."""

import json
from collections.abc import Sequence
from contextlib import suppress

from whimbrel.text import typescript
from whimbrel.text.chat import Json
from whimbrel.text.replies.dialects import KIMI, OLMO, PHI, Dialect
from whimbrel.text.reshaping import Messages
from whimbrel.text.template import Template


def tool_variables(
    template: Template, dialect: Dialect | None, messages: Messages, tools: Sequence[Json]
) -> Json:
    """Return the template variables that hold `messages` and declare `tools`."""
    variables: Json = {"messages": messages, "tools": list(tools) or None}
    if tools and dialect is KIMI:  # as its tokenizer class does, in code that we do not run
        variables["tools"] = json.loads(json.dumps(tools, sort_keys=True))
        with suppress(typescript.UnsupportedSchema):  # the template then writes JSON
            variables["tools_ts_str"] = typescript.declare(variables["tools"])
    elif tools and dialect is PHI and "tools" not in template.variables:
        variables["messages"] = _in_system(messages, "tools", [it["function"] for it in tools])
    elif tools and dialect is OLMO and "tools" not in template.variables:
        variables["messages"] = _in_system(messages, "functions", list(tools))
    return variables


def _in_system(messages: Messages, key: str, tools: list[Json]) -> Messages:
    """Put the tools, as JSON text, under `key` of the leading system message."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "You are a helpful assistant."}, *messages]
    return [messages[0] | {key: json.dumps(tools, ensure_ascii=False)}, *messages[1:]]
