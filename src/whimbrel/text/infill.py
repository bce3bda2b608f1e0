"""Writes the prompt that asks a code model for the text between a prefix and a suffix."""

from typing import NamedTuple

from whimbrel.core.errors import RequestError
from whimbrel.text.tokenizer import Tokenizer

# The tokens before the prefix, before the suffix, and before the answer.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
# These end the gap too, though a chat model's configs may not list them.
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|repo_name|>")


class Infill(NamedTuple):
    text: str
    ends: list[str]  # the tokens that end its answer


def infill_prompt(tokenizer: Tokenizer, prefix: str, suffix: str) -> Infill:
    for markers in _MARKERS:
        if all(marker in tokenizer.added_tokens for marker in markers):
            first, second, third = markers
            return Infill(first + prefix + second + suffix + third, [*markers, *_ENDS])
    raise RequestError("suffix needs a model with fill-in-the-middle tokens", "suffix")
