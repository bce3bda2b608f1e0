"""The tokenizer that `LLM.get_tokenizer` returns."""

import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.frontend.processor import InputProcessor
from whimbrel.text.chat import Chat, Json, split_conversations
from whimbrel.text.template import given_templates

_NO_LIMIT = 2**31
# Options of transformers, which would otherwise pass unnoticed as variables of the template.
_UNSUPPORTED = ("padding", "truncation", "max_length", "return_tensors", "return_dict")


class ModelTokenizer:
    """A model's tokenizer and chat template, with the most used methods of transformers."""

    def __init__(self, processor: InputProcessor) -> None:
        self._processor, self._tokenizer = processor, processor.tokenizer
        self.bos_token, self.bos_token_id = self._named("bos_token")
        self.eos_token, self.eos_token_id = self._named("eos_token")
        self.pad_token, self.pad_token_id = self._named("pad_token")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise RequestError(f"encode takes a string, not {text!r:.40}")
        return self._tokenizer.encode(text, special=add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        given: Any = token_ids
        ids = list(given) if isinstance(given, Iterable) else [given]
        for id in ids:
            if not (isinstance(id, Integral) and 0 <= int(id) < _NO_LIMIT):
                raise RequestError(f"decode takes token ids, not {id!r:.40}")
        skipped = self._tokenizer.special_tokens if skip_special_tokens else {}
        return self._tokenizer.decode(id for id in map(int, ids) if id not in skipped)

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        """Return the id of a token, or a list for several. An unknown token gives `None`."""
        find = self._tokenizer.token_id
        return find(tokens) if isinstance(tokens, str) else list(map(find, tokens))

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Json] | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """Return the ids or the text that `LLM.chat` would use; a list for several conversations.

        Other keywords, such as `enable_thinking`, go to the template.
        """
        for name in _UNSUPPORTED:
            if variables.pop(name, None):
                raise RequestError(f"apply_chat_template does not support {name}", name)
        several, results = split_conversations(conversation), []
        templates = given_templates(chat_template) if chat_template else None
        for messages in several:
            chat = Chat(
                messages=messages,
                tools=tools or (),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=variables,
                templates=templates,
            )
            prompt = self._processor.chat(chat, _NO_LIMIT)
            results.append(prompt.tokens if tokenize else prompt.text)
        return results if several is conversation else results[0]

    def _named(self, name: str) -> tuple[str | None, int | None]:
        text = self._processor.special_tokens.get(name)
        return text, None if text is None else self._tokenizer.token_id(text)
