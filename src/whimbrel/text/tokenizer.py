"""Encodes text as token ids, and decodes token ids to bytes."""

import re
from collections.abc import Callable, Iterable
from functools import partial

import tokenizers

from whimbrel.core.errors import CheckpointError, RequestError
from whimbrel.core.memory import reserved

_LONG_TEXT = 4096  # characters
_SLICE = 2**17
WORKSPACE = 128  # bytes that the package takes for each byte of a text
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies spell a byte as itself if it prints, else as the next unused character.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Pieces(dict[int, bytes]):
    """The bytes of each token, worked out when it is first seen."""

    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell = spell

    def __missing__(self, token: int) -> bytes:
        piece = self[token] = self._spell(token)
        return piece


class Tokenizer:
    """A tokenizer, built from the text of a tokenizer.json."""

    def __init__(self, description: str) -> None:
        try:
            self.inner = inner = tokenizers.Tokenizer.from_str(description)
        except Exception as error:  # the package raises nothing narrower
            raise CheckpointError(f"the tokenizer cannot be read: {error}") from error
        inner.no_truncation()
        inner.no_padding()
        self._added = inner.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {it.content: id for id, it in self._added.items()}
        self.special_tokens = {id: it.content for id, it in self._added.items() if it.special}
        self._as_text: dict[str, list[int]] = {}
        self._hidden: dict[tuple[str, ...], dict[int, str]] = {}
        self._byte_level = "ByteLevel" in str(inner.decoder)
        self._byte_fallback = "ByteFallback" in str(inner.decoder)
        self._tables: dict[tuple[str, ...], Pieces] = {}
        self.pieces = Pieces(self._spell)
        # SentencePiece puts a space before a text, and takes it away again when decoding.
        self.adds_space = inner.decoder is not None and inner.decoder.decode(["▁a"]) == "a"

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """Tokenise `text`. `special` adds what the model expects around it, such as a BOS."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            message = f"the prompt is not valid Unicode at character {error.start}"
            raise RequestError(message, "prompt") from None
        if len(text) < _LONG_TEXT:
            encoding = self.inner.encode(text, add_special_tokens=special)
        else:  # only the batch call lets other threads run meanwhile
            with reserved(WORKSPACE * size, "the tokenising of its text", "prompt"):
                (encoding,) = self.inner.encode_batch_fast([text], add_special_tokens=special)
        ids: list[int] = encoding.ids
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenise text from the middle of a prompt, without SentencePiece's leading space."""
        return _after_newline(partial(self.encode, special=False), text) if text else []

    def encode_as_text(self, token: str) -> list[int]:
        """Encode an added token's text as ordinary tokens, for the middle of a prompt."""
        if token not in self._as_text:
            plain = tokenizers.Tokenizer(self.inner.model)
            plain.normalizer = self.inner.normalizer
            plain.pre_tokenizer = self.inner.pre_tokenizer
            # Some vocabularies can also merge their way to the token, but not letter by letter.
            for pieces in ([token], token):
                encode = partial(_after_newline, lambda text: plain.encode(text).ids)
                ids = [id for piece in pieces for id in encode(piece)]
                if self.token_id(token) not in ids:
                    break
            else:
                message = f"{token!r:.40} is a control token that this model cannot read as text"
                raise RequestError(message, "messages")
            self._as_text[token] = ids
        return self._as_text[token]

    def is_far_longer(self, text: str, tokens: int) -> bool:
        """Whether `text` is well past `tokens`, at a cost that does not grow with the excess."""
        count = 0
        for start in range(0, len(text) - _SLICE, _SLICE):
            count += len(self.encode(text[start : start + _SLICE], special=False))
            if count > 2 * tokens + 4096:  # a margin far wider than what cutting words can add
                return True
        return False

    def decode(self, tokens: Iterable[int]) -> str:
        """Decode `tokens` to text, special tokens included."""
        text = b"".join(map(self.pieces.__getitem__, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def to_json(self) -> str:
        return str(self.inner.to_str())

    def token_id(self, text: str) -> int | None:
        token: int | None = self.inner.token_to_id(text)
        return token

    def hidden_tokens(self, markers: tuple[str, ...] = ()) -> dict[int, str]:
        """The special tokens that an answer does not show: all but `markers`."""
        if markers not in self._hidden:
            special = self.special_tokens.items()
            self._hidden[markers] = {id: text for id, text in special if text not in markers}
        return self._hidden[markers]

    def visible_pieces(self, markers: tuple[str, ...] = ()) -> Pieces:
        """Return the bytes of each token, with those of hidden tokens empty."""
        if markers not in self._tables:
            table = Pieces(self._spell)
            table.update(dict.fromkeys(self.hidden_tokens(markers), b""))
            self._tables[markers] = table
        return self._tables[markers]

    def _spell(self, token: int) -> bytes:
        name: str | None = self.inner.id_to_token(token)
        if name is None:  # a model's vocabulary is often padded past its tokenizer's
            return b""
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if self._byte_level:
            spelled = name.translate(_TO_LATIN_1)
            is_plain = token in self._added or max(spelled, default="") > "\xff"
            return name.encode() if is_plain else spelled.encode("latin-1")
        # After another token, since decoders treat the first one differently.
        decoder = self.inner.decoder
        return (decoder.decode(["a", name])[1:] if decoder else f" {name}").encode()


def _after_newline(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Encode `text` after a newline, which takes any leading space and is then dropped."""
    newline, both = encode("\n"), encode(f"\n{text}")
    return both[len(newline) :] if both[: len(newline)] == newline else encode(text)
