"""Finds where later prompts will part from a chat's, so that recurrent state is saved there.

The template is asked, by rendering those later chats. That holds for any template, also for one
that merges the system prompt into a message, or drops the reasoning of earlier turns.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from whimbrel.core.errors import RequestError
from whimbrel.text.chat import Chat
from whimbrel.text.tokenizer import Tokenizer

_QUESTION, _ANSWER = ({"role": role, "content": "¤"} for role in ("user", "assistant"))


def message_borders(
    chat: Chat, write: Callable[[Chat], str], tokenizer: Tokenizer, text: str, tokens: list[int]
) -> tuple[int, ...]:
    """The lengths of the prefixes that later chats share with `tokens`, which spell `text`."""
    ends, size = list(accumulate(len(tokenizer.pieces[id]) for id in tokens)), len(text.encode())
    borders = set()
    for later in _later_chats(chat):
        with suppress(RequestError):  # a chat that the template refuses cannot come
            other = write(later)
            shared = len(text[: shared_length(text, other)].encode())
            # Tokens may not spell the text to the byte, so count from its nearer end.
            borders.add(bisect_right(ends, shared + (ends[-1] - size) * (2 * shared > size)))
    return tuple(sorted(borders))


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the common prefix of two strings or lists."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a[: i + 1] != b[: i + 1])


def _later_chats(chat: Chat) -> Iterator[Chat]:
    """The next turn, another user's first question, and another last question."""
    messages = list(chat.messages)
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    answered = messages if messages[-1]["role"] == "assistant" else [*messages, _ANSWER]
    for history in answered, *(messages[:index] for index in {*questions[:1], *questions[-1:]}):
        yield replace(chat, messages=[*history, _QUESTION], continue_final_message=False)
