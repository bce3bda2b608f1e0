"""Reads a folder's tokenizer and chat templates, merging their files as transformers does."""

from pathlib import Path
from typing import Any

import msgspec

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.json_file import read_json
from whimbrel.checkpoint.tekken_file import TEKKEN_FILE, complete_config, convert_tekken
from whimbrel.checkpoint.tiktoken_file import TIKTOKEN_FILE, convert_tiktoken, is_kimi
from whimbrel.core.errors import CheckpointError, SettingsError
from whimbrel.core.text_file import read_text

TOKENIZER_FILES = (
    *("tokenizer.json", TIKTOKEN_FILE, "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)

_STANDARD_NAMES = [f"{it}_token" for it in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("special", "lstrip", "rstrip", "normalized", "single_word")


class _Outline(msgspec.Struct):
    """The small parts of tokenizer.json. The vocabulary is skipped, since it is slow to build."""

    added_tokens: list[Json] = []
    padding: Any = None
    truncation: Any = None


def read_tokenizer_config(folder: Path) -> Json:
    """Read tokenizer_config.json, and add the special tokens and templates of other files."""
    config = _read_settings(folder)
    config |= read_json(folder / "chat_template.json", optional=True)
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths = {"default": default} | paths
    if list(paths) == ["default"]:
        config["chat_template"] = read_text(paths["default"], CheckpointError)
    elif paths:
        config["chat_template"] = [
            {"name": name, "template": read_text(path, CheckpointError)}
            for name, path in paths.items()
        ]
    return complete_config(folder / TEKKEN_FILE, config) if uses_tekken(folder) else config


def uses_tekken(folder: Path) -> bool:
    return (folder / TEKKEN_FILE).exists() and not (folder / "tokenizer.json").exists()


def read_tokenizer_json(folder: Path) -> str | None:
    """Read tokenizer.json, add the tokens of other files, and turn off padding and truncation."""
    try:
        if uses_tekken(folder):
            return convert_tekken(folder / TEKKEN_FILE)
        if not (path := folder / "tokenizer.json").exists():
            return _read_tiktoken(folder)
        text = read_text(path, CheckpointError)
        outline = msgspec.json.decode(text, type=_Outline)
        missing = _missing_tokens(folder, outline.added_tokens)
        if not (missing or outline.padding or outline.truncation):
            return text
        return _rebuild(text, missing)
    except (CheckpointError, SettingsError):
        raise
    except Exception as error:  # the tokenizers package raises nothing narrower
        raise CheckpointError(f"the tokenizer in {folder} cannot be read: {error}") from error


def named_tokens(config: Json) -> dict[str, str]:
    """Return the text of each named special token, such as `bos_token`, for chat templates."""
    return {name: token["content"] for name, token in _named_entries(config).items()}


def _read_tiktoken(folder: Path) -> str | None:
    if not (
        (path := folder / TIKTOKEN_FILE).exists() and is_kimi(config := _read_settings(folder))
    ):
        return None
    added = config.get("added_tokens_decoder", {})
    return convert_tiktoken(path, {int(id): token for id, token in added.items()})


def _read_settings(folder: Path) -> Json:
    config = read_json(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" in config:  # a newer file, which replaces the map
        return config
    tokens = read_json(folder / "special_tokens_map.json", optional=True)
    key = "extra_special_tokens"
    match config.get(key), tokens.get(key):
        case dict(first), dict(second):
            tokens[key] = first | second
        case list(first), list(second):
            tokens[key] = first + second
    return config | tokens


def _named_entries(config: Json) -> dict[str, Json]:
    names = [*_STANDARD_NAMES, *(name for name in config if name.endswith("_token"))]
    given = {name: config.get(name) for name in names}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        given |= extra
    return {name: entry for name, value in given.items() if (entry := _special_entry(value))}


def _special_entry(value: object) -> Json | None:
    """Normalise a special token, which is stored as its text or as an object with flags."""
    match value:
        case str(text) if text:
            return {"content": text, "special": True}
        case dict({"content": str(text)}) if text:
            return value | {"special": True}
    return None


def _missing_tokens(folder: Path, present: list[Json]) -> list[Json]:
    """Return the added tokens that tokenizer.json lacks or flags otherwise, in order of adding."""
    config = _read_settings(folder)
    named = _named_entries(config).values()
    unnamed = config.get("extra_special_tokens")
    if not unnamed or not isinstance(unnamed, list):
        unnamed = config.get("additional_special_tokens") or []
    specials = [*named, *filter(None, map(_special_entry, unnamed))]

    if "added_tokens_decoder" in config:
        listed = {int(id): token for id, token in config["added_tokens_decoder"].items()}
    else:
        special_texts = {token["content"] for token in specials}
        listed = {
            id: {"content": text, "special": text in special_texts}
            for text, id in read_json(folder / "added_tokens.json", optional=True).items()
        }
        listed |= {token["id"]: token for token in present}

    known = {token["content"]: token for token in present}
    named_texts = {token["content"] for token in named}
    missing = []
    for _, token in sorted(listed.items()):
        old = known.get(token["content"])
        if old is None or _flags(old) != _flags(token):
            is_named = token["content"] in named_texts
            missing.append(token | {"special": True} if is_named else token)
            known[token["content"]] = token
    return missing + [token for token in specials if token["content"] not in known]


def _flags(token: Json) -> dict[str, bool]:
    defaults = {"normalized": not token.get("special")}
    return {name: bool(token.get(name, defaults.get(name))) for name in _FLAGS}


def _rebuild(text: str, missing: list[Json]) -> str:
    from tokenizers import AddedToken, Tokenizer

    tokenizer = Tokenizer.from_str(text)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.add_tokens([AddedToken(token["content"], **_flags(token)) for token in missing])
    return str(tokenizer.to_str())
