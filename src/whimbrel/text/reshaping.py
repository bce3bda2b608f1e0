"""Changes of shape that keep a conversation's words, for templates that cannot take it as it is.

Each takes plain messages, and leaves alone those that do not have the shape in question.
"""

import hashlib
import json
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import count, groupby, pairwise
from typing import Any

from whimbrel.text.chat import REASONING_KEYS, Json

Messages = list[Json]
Change = Callable[[Messages], Messages]

SYSTEM_ROLES = ("system", "developer")
_INSTRUCTIONS = """\
You can call these tools, each described by one line of JSON:
{tools}

To call one, reply in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def apply(changes: Sequence[Change], messages: Messages) -> Messages:
    for change in changes:
        messages = change(messages)
    return messages


def content_as_parts(messages: Messages, roles: Collection[str]) -> Messages:
    """Wrap the content of these roles in a text part. Other changes must come before this one."""
    if not roles:
        return messages
    return [
        each | {"content": [{"type": "text", "text": each["content"]}]}
        if each["role"] in roles
        else each
        for each in messages
    ]


def developer_as_system(messages: Messages) -> Messages:
    return [_as("system", each) if each["role"] == "developer" else each for each in messages]


def one_system(messages: Messages) -> Messages:
    """Merge leading system messages, and turn later ones into user messages.

    Moving a later one to the top would spoil the prefix cache.
    """
    shaped: Messages = []
    for message in messages:
        if message["role"] not in SYSTEM_ROLES or not shaped:
            shaped.append(message)
        elif shaped[-1]["role"] in SYSTEM_ROLES:
            shaped[-1] = _extended(shaped[-1], message["content"])
        else:
            shaped.append(_as("user", message))
    return shaped


def no_system(messages: Messages) -> Messages:
    return join_users([_as("user", it) if it["role"] in SYSTEM_ROLES else it for it in messages])


def join_users(messages: Messages) -> Messages:
    return _join(messages, "user", "user")


def join_user_to_result(messages: Messages) -> Messages:
    return _join(messages, "tool", "user")


def describe_tools(messages: Messages, tools: Sequence[Json]) -> Messages:
    text = _INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in tools))
    if messages[0]["role"] in SYSTEM_ROLES:
        return [_extended(messages[0], text), *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def calls_as_tags(messages: Messages) -> Messages:
    """Write calls into the content, in the form that `describe_tools` asks for."""
    shaped = []
    for message in messages:
        text = "\n".join(f"<tool_call>\n{_dump(it)}\n</tool_call>" for it in _functions(message))
        shaped.append(_extended(_without(message, "tool_calls"), text))
    return shaped


def calls_as_text(messages: Messages, write: Callable[[list[Json]], str]) -> Messages:
    """Put calls into the content, as `write` spells them."""
    return [
        _extended(_without(each, "tool_calls"), write(_functions(each)))
        if "tool_calls" in each
        else each
        for each in messages
    ]


def results_as_user(messages: Messages) -> Messages:
    shaped = [_result_as_user(each) if _is_result(each) else each for each in messages]
    return join_users(shaped) if shaped != messages else messages


def stray_results_as_user(messages: Messages) -> Messages:
    """Turn the results that do not directly follow their calls into user messages."""
    shaped, follows_calls = [], False
    for message in messages:
        if not _is_result(message):
            follows_calls = "tool_calls" in message
        is_stray = _is_result(message) and not follows_calls
        shaped.append(_result_as_user(message) if is_stray else message)
    return shaped


def results_as_environment(messages: Messages) -> Messages:
    return [_as("environment", each) if _is_result(each) else each for each in messages]


def results_in_order(messages: Messages) -> Messages:
    """Sort tool results into the order of their calls, for a template that shows no ids."""
    runs = [list(run) for _, run in groupby(messages, key=lambda each: "tool_calls" in each)]
    shaped: Messages = []
    places: dict[str, int] = {}  # of the latest call with each id
    counter = count()
    for run, following in pairwise([*runs, []]):
        if "tool_calls" in run[0]:
            for message in _calls_by_result(run, following):
                shaped.append(message)
                places |= {str(call.get("id")): next(counter) for call in message["tool_calls"]}
            continue
        for is_result, group in groupby(run, key=_is_result):
            members = list(group)
            shaped += sorted(members, key=partial(_place, places)) if is_result else members
    return shaped


def _calls_by_result(calling: Messages, following: Messages) -> Messages:
    """Move calls whose results come later, or never, last. They would take another's result."""
    numbers: dict[str, int] = {}  # of the run of results that answers each id
    for number, (is_result, group) in enumerate(groupby(following, key=_is_result)):
        for result in group if is_result else ():
            numbers.setdefault(str(result.get("tool_call_id")), number)

    def number_of(call: Json) -> float:
        return numbers.get(str(call.get("id")), math.inf)

    return [each | {"tool_calls": sorted(each["tool_calls"], key=number_of)} for each in calling]


def _is_result(message: Json) -> bool:
    return bool(message["role"] == "tool")


def _place(places: dict[str, int], result: Json) -> float:
    return places.get(str(result.get("tool_call_id")), math.inf)


def one_call_a_turn(messages: Messages) -> Messages:
    """Each call after the first gets a turn of its own, and then its result, in their order."""
    shaped: Messages = []
    rest = messages[::-1]
    while rest:
        message = rest.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            shaped.append(message)
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for place, call in enumerate(calls):
            turn = {"role": "assistant", "content": ""} if place else message
            shaped += [turn | {"tool_calls": [call]}, *results[place : place + 1]]
        shaped += results[len(calls) :]
    return shaped


def words_as_reasoning(messages: Messages) -> Messages:
    """Append the content to the reasoning, in turns that have both and a call."""
    return [
        _words_in_reasoning(each) if each.get("reasoning") and "tool_calls" in each else each
        for each in messages
    ]


def latest_words_as_reasoning(messages: Messages) -> Messages:
    """Move the words beside each call since the user's last message into its reasoning."""
    start = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=0)
    return messages[:start] + [
        _words_in_reasoning(each) if "tool_calls" in each else each for each in messages[start:]
    ]


def reasoning_as_parts(messages: Messages) -> Messages:
    """Put reasoning into the content, as a `thinking` part. Other changes must come first."""

    def with_part(message: Json) -> Json:
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        thought = {"type": "thinking", "thinking": message["reasoning"]}
        return message | {"content": [thought, *parts]}

    return [
        with_part(each) if each["role"] == "assistant" and each.get("reasoning") else each
        for each in messages
    ]


def quote_arguments(messages: Messages) -> Messages:
    def quoted(call: Json) -> Json:
        given = call["function"]["arguments"]
        arguments = given if isinstance(given, str) else _dump(given)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        each | {"tool_calls": list(map(quoted, each["tool_calls"]))}
        if "tool_calls" in each
        else each
        for each in messages
    ]


def shorten_call_ids(messages: Messages) -> Messages:
    """Hash call ids to nine letters and digits, as Mistral's templates require."""

    def shortened(holder: Json, key: str) -> Json:
        given = str(holder.get(key, ""))
        if len(given) == 9 and given.isalnum():
            return holder
        return holder | {key: hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]}

    shaped = [shortened(it, "tool_call_id") if it["role"] == "tool" else it for it in messages]
    return [
        each | {"tool_calls": [shortened(call, "id") for call in each["tool_calls"]]}
        if "tool_calls" in each
        else each
        for each in shaped
    ]


def number_call_ids(messages: Messages) -> Messages:
    """Give calls the ids that Kimi writes, `functions.NAME:N`: its template shows no other name."""
    shaped: Messages = []
    ids: dict[str, str] = {}
    numbers = count()

    def numbered(call: Json) -> Json:
        given, prefix = str(call.get("id")), f"functions.{call['function']['name']}:"
        id = f"{prefix}{next(numbers)}"
        ids[given] = given if given.startswith(prefix) else id
        return call | {"id": ids[given]}

    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(numbered, message["tool_calls"]))}
        elif _is_result(message) and (id := ids.get(str(message.get("tool_call_id")))):
            message = message | {"tool_call_id": id}
        shaped.append(message)
    return shaped


def _result_as_user(result: Json) -> Json:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _words_in_reasoning(message: Json) -> Json:
    text = "\n\n".join(filter(None, (message.get("reasoning"), message["content"])))
    return message | dict.fromkeys(REASONING_KEYS, text) | {"content": ""} if text else message


def _join(messages: Messages, earlier: str, later: str) -> Messages:
    runs: list[Messages] = []
    for message in messages:
        if runs and (runs[-1][0]["role"], message["role"]) == (earlier, later):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_extended(first, *(each["content"] for each in rest)) for first, *rest in runs]


def _as(role: str, message: Json) -> Json:
    return message | {"role": role}


def _extended(message: Json, *texts: str) -> Json:
    return message | {"content": "\n\n".join(filter(None, (message["content"], *texts)))}


def _without(message: Json, key: str) -> Json:
    return {name: value for name, value in message.items() if name != key}


def _functions(message: Json) -> list[Json]:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [{"name": each["name"], "arguments": each["arguments"]} for each in functions]


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
