"""Turns the images of a prompt into tiles of pixels, and their placeholders into image tokens."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, NamedTuple

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.errors import ContextExceeded, RequestError
from whimbrel.core.memory import reserve
from whimbrel.core.request import TEXT_ONLY, MediaSpan
from whimbrel.core.settings import EngineSettings
from whimbrel.models.vision import VisionConfig, read_vision
from whimbrel.text.chat import Chat
from whimbrel.text.chat_images import ChatImages, ImageSource, image_parts
from whimbrel.text.tokenizer import Tokenizer

_PIXEL_COPIES = 4  # here, in a message at either end of the socket, and in the engine


@dataclass(frozen=True)
class ImagePrompt:
    """A text or token ids that hold the model's placeholder for each of `images`."""

    prompt: str | Iterable[int]
    images: Sequence[Any]

    @classmethod
    def of(cls, prompt: str | Iterable[int], data: object) -> "ImagePrompt":
        """Read vLLM's `multi_modal_data`."""
        if not isinstance(data, Mapping) or data.keys() - {"image"}:
            raise RequestError("multi_modal_data takes one key: image", "multi_modal_data")
        images = data.get("image", ())
        return cls(prompt, images if isinstance(images, list | tuple) else [images])

    @property
    def sources(self) -> list[ImageSource]:
        numbered = enumerate(self.images, 1)
        return [ImageSource(it, f"image {number}", "multi_modal_data") for number, it in numbered]


class Picture(NamedTuple):
    """One image, ready for a prompt."""

    text: str  # that replaces its placeholder
    tiles: list[MediaSpan]  # each starts at 0, until it is placed


class ImageProcessor:
    """Prepares images for one model, or refuses them with the reason that its engine gave."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self._refusal = settings, TEXT_ONLY
        self._config: VisionConfig
        self._tokenizer: Tokenizer

    @property
    def is_on(self) -> bool:
        return not self._refusal

    def open(self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, refusal: str) -> None:
        """Take images from now on, unless the engine has a `refusal` for them."""
        if not refusal and tokenizer and (config := read_vision(checkpoint, self._settings)):
            self._config, self._tokenizer, self._refusal = config, tokenizer, ""
        else:
            self._refusal = refusal or f"{TEXT_ONLY}: it has no tokenizer.json"

    def mark(self, chat: Chat) -> Chat:
        """Take the images out of a chat's messages, and into its `images`."""
        found = list(image_parts(chat.messages))
        if found and self.is_on:
            self._check_count(len(found), "messages")
            token = self._spell(self._config.image_token_id)
            images = ChatImages(self._placeholder, self._config.markup(self._spell), token)
            return replace(chat, messages=images.take(chat.messages), images=images)
        for index, _, part in found:
            if chat.messages[index].get("role") != "tool":  # there, a note takes its place
                what = f"messages[{index}]: content of type {part['type']!r}"
                raise RequestError(f"{what} is not supported: {self._refusal}", "messages")
        return chat

    def load(self, sources: Sequence[ImageSource], limit: int) -> list[Picture]:
        """Decode and resize images, but no more of them than fit `limit` tokens."""
        if sources and not self.is_on:
            raise RequestError(f"images are not supported: {self._refusal}", sources[0].field)
        pictures, tokens = [], 0
        for source in sources:
            self._check_count(len(sources), source.field)
            pictures.append(self._picture(source))
            if (tokens := tokens + sum(tile.end for tile in pictures[-1].tiles)) > limit:
                past = f"{tokens} tokens, which is past the context limit of {limit}"
                raise ContextExceeded(f"up to {source.name}, images take {past}", "prompt", limit)
        return pictures

    def expand_chat(
        self, chat: Chat, rendered: str, pictures: Sequence[Picture]
    ) -> tuple[str, list[Picture]]:
        """Expand a chat's prompt. Return it with the `pictures` that it shows, in their order."""
        if not chat.images:
            return rendered, []
        text, order = chat.images.unmarked(rendered)
        shown = [pictures[index] for index in order]
        return self.expand(text, shown), shown

    def expand(self, text: str, pictures: Sequence[Picture]) -> str:
        """Replace each placeholder in `text` by its image's tokens."""
        first, *rest = text.split(self._placeholder)
        self._check_placeholders(len(rest), len(pictures))
        return first + "".join(it.text + after for it, after in zip(pictures, rest, strict=True))

    def expand_ids(self, tokens: list[int], pictures: Sequence[Picture]) -> list[int]:
        placeholder, texts = self._tokenizer.token_id(self._placeholder), iter(pictures)
        self._check_placeholders(tokens.count(placeholder or 0), len(pictures))
        encode = self._tokenizer.encode_continuation
        runs = (encode(next(texts).text) if id == placeholder else [id] for id in tokens)
        return [id for run in runs for id in run]

    def place(self, tokens: list[int], pictures: Sequence[Picture]) -> tuple[MediaSpan, ...]:
        """Find the image tokens of each tile in an expanded prompt."""
        if not pictures:
            return ()
        image_token = self._config.image_token_id
        places = [at for at, id in enumerate(tokens) if id == image_token]
        tiles = [tile for picture in pictures for tile in picture.tiles]
        if len(places) != (wanted := sum(tile.end for tile in tiles)):
            found = f"{len(places)} of the token {self._spell(image_token)}"
            raise RequestError(f"the prompt has {found}, but its images take {wanted}", "prompt")
        if tokens[-1] == image_token:
            raise RequestError("the prompt must not end with an image", "prompt")
        spans, used = [], 0
        for tile in tiles:
            spans.append(replace(tile, start=places[used], end=places[used] + tile.end))
            used += tile.end
        return tuple(spans)

    @property
    def _placeholder(self) -> str:
        return self._config.placeholder(self._spell)

    def _spell(self, token: int) -> str:
        if not (text := self._tokenizer.pieces[token].decode(errors="replace")):
            raise RequestError(f"this model's tokenizer lacks its image token, {token}", "model")
        return text

    def _check_count(self, count: int, field: str) -> None:
        if count > (most := self._settings.max_images):
            message = f"there are {count} images; the limit is {most} (--limit-mm-per-prompt)"
            raise RequestError(message, field)

    def _check_placeholders(self, count: int, images: int) -> None:
        if count != images:
            message = f"the prompt has {self._placeholder} {count} times, for {images} images"
            raise RequestError(message, "prompt")

    def _picture(self, source: ImageSource) -> Picture:
        from whimbrel.media import image, image_urls  # which import Pillow

        given, cell = source.given, self._config.cell_pixels
        try:
            if isinstance(given, str):  # never a path, since it may come from a client
                given = image_urls.read_url(given, self._settings.allowed_media_domains or ())
            elif isinstance(given, os.PathLike):
                given = image.read_file(given)
            with image.decoded(given) as whole:
                if reason := self._config.refusal(*whole.size):
                    raise image.ImageError(f"cannot be read by this model: {reason}")
                parts, text = self._config.tiles(whole, self._spell)
        except image.ImageError as error:
            raise RequestError(f"{source.name} {error}", source.field) from error
        reserve(_PIXEL_COPIES * sum(3 * it.width * it.height for it in parts), "its images")
        tiles = []
        for part in parts:
            pixels, columns = part.tobytes(), part.width // cell
            digest = blake2b(pixels, digest_size=16, salt=columns.to_bytes(8)).digest()
            tiles.append(MediaSpan(0, columns * (part.height // cell), digest, columns, pixels))
        return Picture(text, tiles)
