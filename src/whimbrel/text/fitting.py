"""Reshapes conversations as far as a chat template needs, so that it shows all their words.

A template that shows a sample whole is given that shape unchanged, just as transformers gives it.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import takewhile

from whimbrel.text import reshaping
from whimbrel.text.chat import REASONING_KEYS, Chat, Json
from whimbrel.text.probing import Probe, calling, turns
from whimbrel.text.replies.dialects import KIMI, Dialect
from whimbrel.text.reshaping import SYSTEM_ROLES, Change, Messages

_EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Fitter:
    """Chooses and applies the changes of shape that one template needs."""

    def __init__(self, probe: Probe, dialect: Dialect | None) -> None:
        self.probe, self._dialect = probe, dialect
        self._dropped: dict[tuple[str, ...], set[str]] = {}

    def messages(self, messages: Messages, tools: Sequence[Json], chat: Chat) -> Messages:
        """Reshape `messages`. They and `tools` are those of `chat`, in plain form."""
        probe, roles = self.probe, {each["role"] for each in messages}
        if "developer" in roles and not probe.shows_developer:
            messages = reshaping.developer_as_system(messages)
        if tools and chat.tool_choice != "none" and not probe.shows_tools:
            messages = reshaping.describe_tools(messages, tools)
            if not probe.shows_system:
                messages = reshaping.no_system(messages)
        has_calls = "assistant" in roles and any("tool_calls" in each for each in messages)
        if has_calls or ("tool" in roles and (tools or chat.may_reshape or self._drops_results)):
            messages = reshaping.apply(self._changes_of_calls, messages)
        if chat.may_reshape or not self._dropped_roles(messages).isdisjoint(SYSTEM_ROLES):
            messages = reshaping.apply(self._changes_of_turns, messages)
        return messages

    def tools(self, tools: Sequence[Json]) -> list[Json]:
        if not tools or self.probe.takes_bare_tools:
            return list(tools)
        return [tool | {"function": _filled(tool["function"])} for tool in tools]

    def drops_user(self, messages: Messages) -> bool:
        return "user" in self._dropped_roles(messages)

    def _dropped_roles(self, messages: Messages) -> set[str]:
        """The roles that the template skips, with system messages placed as in `messages`."""
        roles = [each["role"] for each in messages]
        leading = [*takewhile(SYSTEM_ROLES.__contains__, roles)]
        shape = (*leading[:3], "user")
        for role in SYSTEM_ROLES:
            if role in roles[len(leading) :]:
                shape += ("assistant", role, "user")
        if shape not in self._dropped:
            sample = turns(*shape)
            # Some templates show only the latest question, by design.
            shown = [it | {"content": ""} if it["role"] == "user" else it for it in sample[:-1]]
            self._dropped[shape] = self.probe.dropped_roles([*shown, sample[-1]])
        return self._dropped[shape]

    @cached_property
    def _drops_results(self) -> bool:
        return "tool" in self.probe.dropped_roles(turns("user", "assistant", "tool"))

    @cached_property
    def _changes_of_calls(self) -> list[Change]:
        shows, in_order = self.probe.shows, reshaping.results_in_order
        quote, shorten = reshaping.quote_arguments, reshaping.shorten_call_ids
        options: list[list[Change]] = [[], [quote], [shorten], [quote, shorten]]
        changes = next((it for it in options if shows(calling("call_1"), *it)), None)
        if changes is None:
            return [in_order, *self._calls_as_text()]
        if self._dialect is KIMI:
            changes = [reshaping.number_call_ids, *changes]
        if not shows(calling("call_1", "call_2"), *changes):
            changes = [in_order, reshaping.one_call_a_turn, *changes]
        elif not self.probe.shows_ids(*changes):
            changes = [in_order, *changes]
        if self._drops_results:
            changes = [*changes, reshaping.stray_results_as_user]
        both = calling("call_1", content="Words.", **dict.fromkeys(REASONING_KEYS, "Thoughts."))
        if not shows(both, *changes):
            return [reshaping.words_as_reasoning, *changes]
        # Gemma 4 puts the words after the results, and then ends the turn that should go on.
        before, _, after = (self.probe.text(both, *changes) or "").partition("sample_of_call_1")
        is_misplaced = "Thoughts." in before and "Words." in after
        return [reshaping.latest_words_as_reasoning, *changes] if is_misplaced else changes

    def _calls_as_text(self) -> list[Change]:
        """Choose how to show calls and their results, for a template that cannot."""
        dialect = self._dialect
        if not (dialect and (write := dialect.write) and self.probe.shows_tools):
            return [reshaping.calls_as_tags, reshaping.results_as_user]
        as_text = partial(
            reshaping.calls_as_text, write=lambda it: dialect.opener + write(it) + dialect.closer
        )
        options: list[list[Change]] = [[as_text], [as_text, reshaping.results_as_environment]]
        shown = (it for it in options if self.probe.shows(calling("call_1"), *it))
        return next(shown, [as_text, reshaping.results_as_user])

    @cached_property
    def _changes_of_turns(self) -> list[Change]:
        shows, changes = self.probe.shows, list[Change]()
        second = "developer" if self.probe.shows_developer else "system"
        if not self.probe.shows_system:
            changes.append(reshaping.no_system)
        elif not shows(turns("system", second, "user", "assistant", "system", "user")):
            changes.append(reshaping.one_system)
        after_result = [*calling("call_1"), {"role": "user", "content": "sample_z"}]
        if not shows(after_result, *self._changes_of_calls):
            changes.append(reshaping.join_user_to_result)
        if not shows(turns("user", "user")):
            changes.append(reshaping.join_users)
        return changes


def _filled(function: Json) -> Json:
    return function | {key: it for key, it in _EMPTY_FUNCTION.items() if not function.get(key)}
