"""Finds out what a chat template can show, by rendering small samples with it."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property

from whimbrel.core.errors import RequestError
from whimbrel.text import reshaping
from whimbrel.text.chat import REASONING_KEYS, Json
from whimbrel.text.reshaping import Change, Messages

Render = Callable[[Messages, Sequence[Json]], str]

_WORD = re.compile(r"sample_\w+")  # what a template must show of a sample
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}}


def turns(*roles: str) -> Messages:
    return [{"role": role, "content": f"sample_{place}"} for place, role in enumerate(roles)]


def calling(*ids: str, **said: str) -> Messages:
    """Build a sample of a question, a tool call for each of `ids`, and their results."""
    calls = [
        {
            "id": id,
            "type": "function",
            "function": {"name": "f", "arguments": {"x": f"sample_{id}"}},
        }
        for id in ids
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": f"sample_of_{id}"} for id in ids]
    turn = {"role": "assistant", "content": "", "tool_calls": calls} | said
    return [*turns("user"), turn, *results]


def _tool(name: str) -> Json:
    function = {"name": name, "description": "A tool.", "parameters": _PARAMETERS}
    return {"type": "function", "function": function}


def _samples_by_role() -> dict[str, Messages]:
    return {
        "user": turns("user"),
        "system": turns("system", "user"),
        "developer": turns("developer", "user"),
        "assistant": turns("user", "assistant", "user"),
        "tool": calling("call_1"),
    }


class Probe:
    """Renders sample conversations with one template, either with tools or without."""

    def __init__(self, render: Render, *, with_tools: bool) -> None:
        self._render = render
        self._tools = [_tool("f")] if with_tools else []
        self._roles_with_images: dict[str, set[str]] = {}

    @cached_property
    def roles_with_parts(self) -> frozenset[str]:
        """The roles whose content the template reads only as a list of parts."""
        roles = frozenset[str]()
        for role, sample in _samples_by_role().items():
            word = next(each["content"] for each in sample if each["role"] == role)
            as_text, as_parts = (
                self._try(reshaping.content_as_parts(sample, some), self._tools) or ""
                for some in (roles, roles | {role})
            )
            if word in as_parts and word not in as_text:
                roles |= {role}
        return roles

    def roles_with_images(self, placeholder: str) -> set[str]:
        """The roles in whose content the template writes `placeholder` where an image part is."""
        if placeholder not in self._roles_with_images:
            before, after = ({"type": "text", "text": f"sample_{it}"} for it in "ab")
            shown, roles = re.compile(f"(?s)sample_a.*{re.escape(placeholder)}.*sample_b"), set()
            for role, sample in _samples_by_role().items():
                parts = {"content": [before, {"type": "image"}, after]}
                shaped = reshaping.content_as_parts(sample, self.roles_with_parts)
                shaped = [each | parts if each["role"] == role else each for each in shaped]
                if shown.search(self._try(shaped, self._tools) or ""):
                    roles.add(role)
            self._roles_with_images[placeholder] = roles
        return self._roles_with_images[placeholder]

    @cached_property
    def shows_tools(self) -> bool:
        return "sample_tool" in (self.text(turns("user"), tools=[_tool("sample_tool")]) or "")

    @cached_property
    def shows_system(self) -> bool:
        return self.shows(turns("system", "user"))

    @cached_property
    def shows_developer(self) -> bool:
        """Whether the template knows the developer role, beyond printing any role's name."""
        text = self.text(turns("developer", "user"))
        unknown = self.text(turns("stranger", "user")) or ""
        return "sample_0" in (text or "") and text != unknown.replace("stranger", "developer")

    @cached_property
    def takes_bare_tools(self) -> bool:
        bare = {"type": "function", "function": {"name": "f"}}
        return self.text(turns("user"), tools=[bare]) is not None

    @cached_property
    def reads_thinking_parts(self) -> bool:
        """Whether the template shows reasoning only as a part of the content, as Mistral's do."""
        sample = turns("user", "assistant")
        sample[-1] |= dict.fromkeys(REASONING_KEYS, "sample_thought")
        shaped = reshaping.content_as_parts(sample, self.roles_with_parts)
        as_keys, as_parts = (
            self._try(it, self._tools) or ""
            for it in (shaped, reshaping.reasoning_as_parts(shaped))
        )
        return "sample_thought" not in as_keys and "[THINK]sample_thought" in as_parts

    @cached_property
    def pads_values(self) -> bool:
        """False if the template puts nothing between an argument and the tags around it."""
        return ">sample_call_1<" not in (self.text(calling("call_1")) or "")

    @cached_property
    def between_turns(self) -> str:
        """What the template writes from the end of an answer to the user's next words."""
        text = self.text(turns("user", "assistant", "user")) or ""
        between, found, _ = text.partition("sample_1")[2].partition("sample_2")
        return between if found else ""

    def shows_ids(self, *changes: Change) -> bool:
        """Whether the prompt says which call a result answers, whatever their order."""
        question, turn, *results = calling("call_1", "call_2")
        calls, other_ids = turn["tool_calls"], ("call_2", "call_1")
        swapped_calls = [it | {"id": id} for it, id in zip(calls, other_ids, strict=True)]
        swapped = [it | {"tool_call_id": id} for it, id in zip(results, other_ids, strict=True)]
        text = self.text([question, turn, *results], *changes)
        return text not in (
            self.text([question, turn, *swapped], *changes),
            self.text([question, turn | {"tool_calls": swapped_calls}, *results], *changes),
        )

    def shows(self, sample: Messages, *changes: Change) -> bool:
        text = self.text(sample, *changes) or ""
        return all(word in text for word in _WORD.findall(json.dumps(sample)))

    def dropped_roles(self, sample: Messages) -> set[str]:
        """The roles whose words the template leaves out without an error."""
        text = self.text(sample)
        return set() if text is None else {it["role"] for it in sample if it["content"] not in text}

    def text(
        self, sample: Messages, *changes: Change, tools: Sequence[Json] | None = None
    ) -> str | None:
        """Render `sample` after `changes`, or return None if the template refuses it."""
        shaped = reshaping.content_as_parts(reshaping.apply(changes, sample), self.roles_with_parts)
        return self._try(shaped, self._tools if tools is None else tools)

    def _try(self, messages: Messages, tools: Sequence[Json]) -> str | None:
        try:
            return self._render(messages, tools)
        except RequestError:
            return None
