"""Carries a chat's images through the reshaping of its messages and through its template.

Each image becomes a mark in its message's text. So it goes wherever that text goes, and the
rendered prompt says in which order the images stand.
"""

import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from whimbrel.core.errors import RequestError

Json = dict[str, Any]

_IMAGE_PARTS = ("image", "image_url", "input_image", "image_pil")


class ImageSource(NamedTuple):
    """An image as a request gives it."""

    given: Any  # a URL or, from Python, also a path, a file's bytes or pixels
    name: str  # for errors
    field: str


def image_parts(messages: Sequence[Mapping[str, Any]]) -> Iterator[tuple[int, int, Json]]:
    """Yield each image part, after the index of its message and its index in that message."""
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        for place, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS:
                yield index, place, dict(part)


class ChatImages:
    """The images of one chat.

    A template writes `markup` for an image part, which holds the token `placeholder` once.
    That becomes a run of `image_token`. In a message, both are only text.
    """

    def __init__(self, placeholder: str, markup: str, image_token: str) -> None:
        self.placeholder, self._markup = placeholder, markup
        self.tokens = placeholder, image_token
        self.sources: list[ImageSource] = []
        # Digits pass unchanged through a template's filters.
        self._prefix = f"{secrets.randbelow(10**18):018}"
        self._mark = re.compile(f"({self._prefix}[0-9]{{9}})")

    def take(self, messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """Return `messages` with a mark for each image, and add the images to `sources`."""
        marks: dict[int, dict[int, str]] = {}
        for index, place, part in image_parts(messages):
            marks.setdefault(index, {})[place] = f"{self._prefix}{len(self.sources):09}"
            name = f"image {len(self.sources) + 1}"
            self.sources.append(ImageSource(_given(part, name), name, "messages"))
        return [
            {**each, "content": _marked(each["content"], marks[index])} if index in marks else each
            for index, each in enumerate(messages)
        ]

    def as_parts(self, messages: list[Json], roles: Collection[str]) -> list[Json]:
        """Put an image before each mark: as a part in messages of these `roles`, else as text."""
        return [each | {"content": self._content(each, each["role"] in roles)} for each in messages]

    def unmarked(self, rendered: str) -> tuple[str, list[int]]:
        """Return a prompt without its marks, and the index in `sources` of each of its images."""
        pieces = self._mark.split(rendered)
        return "".join(pieces[::2]), [int(mark[len(self._prefix) :]) for mark in pieces[1::2]]

    def _content(self, message: Json, takes_images: bool) -> Any:
        content = message["content"]
        text = content if isinstance(content, str) else content[0]["text"]
        if self._prefix not in text:
            return content
        if not takes_images:
            text = self._mark.sub(lambda mark: self._markup + mark[0], text)
            return text if isinstance(content, str) else [{"type": "text", "text": text}]
        parts = []
        for index, piece in enumerate(self._mark.split(text)):
            parts += [{"type": "image"}] * (index % 2)
            parts += [{"type": "text", "text": piece}] * bool(piece)
        return parts


def _given(part: Json, name: str) -> Any:
    """Find the image in a part of OpenAI's two APIs, of Anthropic's, of vLLM or of transformers."""
    match part:
        case {"source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
        case {"source": {"type": "url", "url": given}} | {"image_url": {"url": given}}:
            return given
    for key in ("image_url", "image_pil", "image", "url"):
        if part.get(key) is not None:
            return part[key]
    message = f"{name} has no URL or data, and there are no stored files to refer to"
    raise RequestError(message, "messages")


def _marked(parts: Sequence[Any], marks: Mapping[int, str]) -> list[Any]:
    """Replace the parts at these places, and join each mark to the texts on either side of it."""
    shaped: list[Any] = []
    for place, part in enumerate(parts):
        part = {"type": "text", "text": marks[place]} if place in marks else part
        match shaped[-1:], part:
            case [{"type": "text", "text": str(first)}], {"type": "text", "text": str(second)} if (
                place in marks or place - 1 in marks
            ):
                shaped[-1] = {"type": "text", "text": first + second}
            case _:
                shaped.append(part)
    return shaped
