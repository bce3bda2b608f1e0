"""Reads Mistral's tekken.json through mistral-common, which also supplies its chat template."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.json_file import read_json
from whimbrel.checkpoint.tiktoken_file import describe_ranks, spell
from whimbrel.core.errors import CheckpointError
from whimbrel.core.extras import require_extra

TEKKEN_FILE = "tekken.json"

_NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def convert_tekken(path: Path) -> str:
    """Return a tokenizer.json that gives mistral-common's ids."""
    with _reading(path):
        from mistral_common.tokens.tokenizers.tekken import Tekkenizer

        pattern = read_json(path)["config"]["pattern"]  # which the library does not expose
        tekken = Tekkenizer.from_file(path)
    first = tekken.num_special_tokens
    ranks = {spell(tekken.id_to_byte_piece(id)): id for id in range(first, tekken.n_words)}
    special = {id: {"content": tekken.id_to_piece(id), "special": True} for id in range(first)}
    description = describe_ranks(ranks, special, pattern)
    # Added tokens are numbered after the vocabulary, unless they are in it.
    description["model"]["vocab"] = {it["content"]: id for id, it in special.items()} | ranks
    bos = _NAMED["bos_token"]
    frame = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    description["post_processor"] = {
        "type": "TemplateProcessing",
        "single": frame,
        "pair": frame,
        "special_tokens": {bos: {"id": bos, "ids": [tekken.bos_id], "tokens": [bos]}},
    }
    return msgspec.json.encode(description).decode()


def complete_config(path: Path, config: Json) -> Json:
    """Give a tokenizer_config.json the special tokens and the chat template that it lacks."""
    if config.get("chat_template"):
        return _NAMED | config
    with _reading(path):
        from mistral_common.integrations.chat_templates import chat_templates

        template = chat_templates.convert_tokenizer_to_chat_template(path)
    return _NAMED | config | {"chat_template": template}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    require_extra("mistral", TEKKEN_FILE)
    try:
        yield
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        raise CheckpointError(f"{path} is damaged, or is no Tekken tokenizer: {reason}") from error
