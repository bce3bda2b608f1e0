"""Renders a conversation with a model's chat template, and works out the reply's format."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from whimbrel.core.errors import RequestError
from whimbrel.text import reshaping
from whimbrel.text.chat import Chat, Json, plain_messages
from whimbrel.text.control_tokens import Escaper
from whimbrel.text.declarations import tool_variables
from whimbrel.text.fitting import Fitter
from whimbrel.text.probing import Probe, turns
from whimbrel.text.replies import ReplyFormat, dialects, harmony
from whimbrel.text.template import Template

_OUR_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_MAX_TOKEN_CHARACTERS = 256  # for `eos_token` and the like, which a template writes in every turn
_DROPS_USER = "the chat template leaves the user's message out: it must read it from `messages`"
_END_OF_PREFIX = "WHIMBREL_CONTINUES_HERE"


class ChatFormat:
    """One chat template, with the formats of calls and reasoning that it implies.

    With `escapes_all`, control tokens become text in system and assistant messages too.
    """

    def __init__(
        self,
        source: str,
        special_tokens: dict[str, str],
        *,
        escapes_all: bool = False,
        model_type: str = "",
    ) -> None:
        self.template = Template(source)
        self._special_tokens, self._escapes_all = special_tokens, escapes_all
        self._thinking = dialects.recognize_thinking(source, model_type)
        self._wrappers = dialects.recognize_wrappers(source)
        self._has_channels = harmony.CHANNEL in source
        self._dialect = dialects.recognize(source)
        if (
            self._dialect is dialects.QWEN_CODER
            and not Probe(self._render, with_tools=True).pads_values
        ):
            self._dialect = dialects.MIMO
        self._reply_tags = ReplyFormat(
            thinking=self._thinking, dialects=(self._dialect,) if self._dialect else ()
        ).markers
        self._fitters = {
            with_tools: Fitter(Probe(self._render, with_tools=with_tools), self._dialect)
            for with_tools in (False, True)
        }

    @property
    def own_text(self) -> str:
        """All that a prompt can hold besides the conversation's text."""
        calls = self._dialect.markers if self._dialect and self._dialect.write else ()
        return "\0".join([self.template.literal_text, *calls])

    @property
    def can_reason(self) -> bool:
        return self._has_channels or self._thinking is not None

    def check(self) -> None:
        """Raise `RequestError` if the template would leave out the user's words in any chat."""
        samples = turns("user"), turns("system", "user")
        if not self.template.reads_content and all(map(self._fitters[False].drops_user, samples)):
            raise RequestError(_DROPS_USER, "messages")

    def require(self, part: Literal["tool calls", "reasoning"]) -> None:
        """Raise `RequestError` unless the template has a known format for this part of a reply."""
        if not (self._has_channels or (self._thinking if part == "reasoning" else self._dialect)):
            flag = "--reasoning-parser" if part == "reasoning" else "--tool-call-parser"
            raise RequestError(
                f"the chat template has no known format of {part}: give another with "
                f"--chat-template, or leave out the flags that ask for one, such as {flag}"
            )

    def turn_endings(self) -> list[str]:
        """Texts that the template writes after an answer. Each starts with what ends the turn."""
        if self._has_channels:  # there, what ends an earlier turn ends only one message of a reply
            return [harmony.RETURN, harmony.CALL]
        if self._dialect and self._dialect.is_message:  # likewise; the model then writes its EOS
            return []
        endings = [self._fitters[False].probe.between_turns.lstrip()]
        after_calls = self._dialect and self._dialect.turn_end
        return [*endings, after_calls] if after_calls and after_calls in self.own_text else endings

    def write(self, chat: Chat, *, escape: Escaper | None = None) -> tuple[str, ReplyFormat]:
        """Return the prompt's text and the format of its reply.

        `escape` is applied to all that comes from users and tools.
        """
        functions, fitter = chat.callable_functions(), self._fitters[bool(chat.tools)]
        tools = escape(chat.tools) if escape else chat.tools
        variables, messages = self._variables(chat, escape), plain_messages(chat.messages)
        if escape:
            messages = [self._escaped(each, escape) for each in messages]
        if escape and chat.images:  # whatever the role: an answer may quote SVG's <image>
            messages = escape(messages, only=chat.images.tokens)
        prefill = messages[-1]["content"] if chat.continue_final_message else ""
        question = next((it["content"] for it in reversed(messages) if it["role"] == "user"), "")
        messages = fitter.messages(messages, tools, chat)
        drops_sample = fitter.drops_user(messages) and not self.template.is_fixed
        if chat.continue_final_message:
            messages[-1]["content"] += f"{_END_OF_PREFIX} "
        messages = reshaping.content_as_parts(messages, fitter.probe.roles_with_parts)
        if images := chat.images:
            messages = images.as_parts(messages, fitter.probe.roles_with_images(images.placeholder))
        if fitter.probe.reads_thinking_parts:
            messages = reshaping.reasoning_as_parts(messages)
        text = self._render(messages, fitter.tools(tools), variables)
        if drops_sample and not (question and question in text):  # it may choose by the words
            raise RequestError(_DROPS_USER, "messages")
        if chat.continue_final_message:
            text = _left_open(text)

        found = [self._dialect] if self._dialect and functions else []
        if functions and not (found and fitter.probe.shows_tools):
            found.insert(0, dialects.HERMES)
        elif found == [dialects.GRANITE]:
            found.insert(0, dialects.GRANITE_UNBARRED)
        elif found == [dialects.LLAMA4]:
            found.append(dialects.LLAMA4_AFTER_WORDS)
        thought = self._open_reasoning(text, prefill)
        return text, ReplyFormat(
            thinking=self._thinking,
            is_thinking=thought is not None,
            continues_reasoning=bool(thought),
            may_think=self._may_think(text, chat),
            has_channels=self._has_channels and not chat.continue_final_message,
            is_forced_call=chat.tool_choice == "required",
            dialects=tuple(found),
            wrappers=self._wrappers,
            functions=functions,
            parallel_calls=chat.parallel_tool_calls,
        )

    def _escaped(self, message: Json, escape: Escaper) -> Json:
        role = message["role"]  # which some vocabularies have a control token for
        if self._escapes_all or role in ("user", "tool"):
            return {key: it if key == "role" else escape(it) for key, it in message.items()}
        if "tool_calls" in message:  # arguments often quote a file or a page
            message = message | {"tool_calls": escape(message["tool_calls"])}
        if role == "assistant" and escape.found:
            # The model read these tokens as text, so that is how it has repeated them.
            typed = escape.found.difference(self._reply_tags)
            return {**escape(message, only=typed), "role": role}
        return message

    def _variables(self, chat: Chat, escape: Escaper | None) -> Json:
        variables = {}
        for name, value in chat.variables.items():
            if name in _OUR_VARIABLES:
                message = f"chat_template_kwargs cannot set {name}"
                raise RequestError(message, "chat_template_kwargs")
            if name.endswith("_token") and len(str(value)) > _MAX_TOKEN_CHARACTERS:
                limit = f"{_MAX_TOKEN_CHARACTERS} characters"
                message = f"{name:.40} in chat_template_kwargs has more than {limit}"
                raise RequestError(message, "chat_template_kwargs")
            is_untrusted = self._escapes_all or name == "documents"
            variables[name] = escape(value) if escape and is_untrusted else value
        opens_turn = chat.add_generation_prompt and not chat.continue_final_message
        return variables | {"add_generation_prompt": opens_turn}

    def _may_think(self, text: str, chat: Chat) -> bool:
        """Whether the model is free to open reasoning after the prompt `text`."""
        is_off = False in (chat.variables.get(it) for it in ("enable_thinking", "thinking"))
        if self._thinking is None or is_off or chat.continue_final_message:
            return False
        return not text.rstrip().endswith(self._thinking.closer)

    def _open_reasoning(self, text: str, prefill: str) -> str | None:
        """The reasoning so far, if the template or the `prefill` leaves it open."""
        if self._thinking is None:
            return None
        _, opened, thought = text.rpartition(self._thinking.opener)
        thought = thought.removeprefix(self._thinking.label)
        is_open = opened and self._thinking.closer not in thought
        return thought.strip() if is_open and prefill.rstrip().endswith(thought.strip()) else None

    def _render(
        self, messages: list[Json], tools: Sequence[Json], more: Mapping[str, Any] | None = None
    ) -> str:
        defaults = {"documents": None, "add_generation_prompt": True, **self._special_tokens}
        given = tool_variables(self.template, self._dialect, messages, tools)
        return self.template.render({**defaults, **(more or {}), **given})


def _left_open(text: str) -> str:
    """Cut a prompt at the end of the last message's content, so that its turn stays open."""
    before, found, after = text.rpartition(_END_OF_PREFIX)
    if not found:
        message = "continue_final_message: the chat template leaves the last message out"
        raise RequestError(message, "continue_final_message")
    # The space is gone if the template trims messages, and then the prefix is trimmed too.
    return before if after.startswith(" ") else before.rstrip()
