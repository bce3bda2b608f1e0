"""Lets `serve` read the command lines and config files of vLLM, SGLang and llama-server."""

import json
import os
import re
import textwrap
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from whimbrel.cli.parser import Flag, Line, Parser
from whimbrel.core.aliases import ALIASES, WIDENED, Keywords, flag_of, keyword_of, translate
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import EngineSettings
from whimbrel.core.text_file import read_text

_MODEL_FLAGS = ("--model", "--model-path", "-m", "--hf-repo", "-hf")
_RENAMED = {
    "--alias": "--served-model-name",
    "-a": "--served-model-name",
    "--chat-template-file": "--chat-template",
}
_KINDS = {flag: kind for alias in ALIASES for flag, kind in alias.kinds.items()}
_LISTS = ("--lora-modules", "--allowed-media-domains")  # whose mentions add up
_SETTINGS = {flag: it for it in fields(EngineSettings) if (flag := flag_of(it.name)) not in _LISTS}
_SWITCHES = {flag for flag, kind in _KINDS.items() if not kind} | {
    flag for flag, field in _SETTINGS.items() if field.type is bool
}
_OBJECTS = {flag for flag, kind in _KINDS.items() if kind == "JSON"} | {
    flag for flag, field in _SETTINGS.items() if field.metadata["metavar"] == "JSON"
}
_FIRST_NAMES = {"-sc": "--speculative-config", "-ac": "--attention-config"}  # whose keys add up
_NEGATIONS = {f"--no-{flag[2:]}": flag for flag in _SWITCHES if flag.startswith("--")}
_TRUTH = {"true": True, "false": False}


def accept_other_engines(parser: Parser) -> None:
    """Make `parser`, which has the engine's flags, take the aliases too, and list them apart."""
    meaning = "A YAML file keyed by flag names. The command line wins over it."
    parser.add_argument("--config", metavar="FILE", help=meaning)
    parser.foreign = {flag: bool(kind) for flag, kind in _KINDS.items()}
    parser.foreign |= dict.fromkeys(_NEGATIONS, False)
    parser.foreign |= dict.fromkeys((*_MODEL_FLAGS, *_RENAMED), True)
    parser.rewrite = lambda line: _rewrite(parser, _with_config(parser, _with_one_key(line)))
    parser.epilog = f"{_table()}\n\n{parser.epilog or ''}"


def _table() -> str:
    rows = [(", ".join(_MODEL_FLAGS), "MODEL.")]
    rows += [(theirs, f"{ours}.") for theirs, ours in _RENAMED.items()]
    rows += [(", ".join(alias.kinds), alias.meaning) for alias in (*WIDENED, *ALIASES)]
    wrapper = textwrap.TextWrapper(
        78, initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False
    )
    lines = [wrapper.fill(f"{flags}: {meaning}") for flags, meaning in rows]
    return "\n".join(["flags of vLLM, SGLang and llama-server:", *lines])


def _rewrite(parser: Parser, line: Line) -> Line:
    """The same command line in our own flags. Its notes become the default of `notes`."""
    kept, models = [], []
    given: Keywords = {}
    for name, value in line.flags:
        flag = name.partition(".")[0]
        if value is None and parser.takes_value(flag):
            raise SettingsError(f"{name} needs a value")
        if flag != name and flag not in _OBJECTS:
            raise SettingsError(f"{flag} has no keys, so there is no {name}")
        if flag in _MODEL_FLAGS:
            models.append(str(value))
        elif flag in _KINDS or flag in _SETTINGS or flag in _NEGATIONS:
            _record(given, name, value)
        else:
            kept.append(Flag(_RENAMED.get(name, name), value))
    keywords, notes = translate(given)
    parser.set_defaults(notes=notes)
    ours = [_as_flag(parser, *pair) for pair in keywords.items() if pair[1] is not None]
    bare = [*line.bare, *((model, None) for model in models[-1:])]
    if models and sum(dest is None for _, dest in bare) > 1:
        raise SettingsError("give the model either as MODEL or with --model")
    return line._replace(flags=ours + kept, bare=bare)


def _with_one_key(line: Line) -> Line:
    """Refuse a second key, which vLLM takes: as a MODEL it would reach the log and the hub."""
    place = line.places.get("--api-key", len(line.bare))
    before, after = (
        [word for word, dest in part if dest is None]
        for part in (line.bare[:place], line.bare[place:])
    )
    if (before and after) or (len(after) > 1 and not all(map(_looks_like_model, after))):
        raise SettingsError("give --api-key one key, and put every MODEL before it")
    return line


def _looks_like_model(word: str) -> bool:
    return os.path.lexists(word) or bool(re.fullmatch(r"(https://)?[\w.~-]+/[\w./:-]+", word))


def _record(given: Keywords, name: str, text: str | None) -> None:
    """Set the keyword for a flag, or for a dotted name, one key inside its object."""
    flag, *keys = name.split(".")
    value: Any = text
    if flag in _NEGATIONS or flag in _SWITCHES:
        if (value := _TRUTH.get((text or "true").lower())) is None:
            raise SettingsError(f"{flag} takes true or false, not {text!r:.40}")
        flag, value = (_NEGATIONS[flag], not value) if flag in _NEGATIONS else (flag, value)
    elif flag in _OBJECTS:
        value = _TRUTH.get(str(text).lower(), text)
        with suppress(ValueError, TypeError):  # text that is no JSON is refused by its flag's check
            value = json.loads(value)
        for key in reversed(keys):
            value = {key: value}
    keyword = keyword_of(_FIRST_NAMES.get(flag, flag))
    old = given.pop(keyword, None)  # so that the last mention goes last, and wins
    given[keyword] = _nested_update(old, value) if keys else value


def _nested_update(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _nested_update(old.get(key), value) for key, value in new.items()}


def _as_flag(parser: Parser, keyword: str, value: Any) -> Flag:
    if isinstance(value, bool) and not parser.takes_value(flag_of(keyword)):
        return Flag(flag_of(keyword if value else f"no_{keyword}"), None)
    is_json = isinstance(value, dict | list | bool)
    return Flag(flag_of(keyword), json.dumps(value, default=str) if is_json else str(value))


def _with_config(parser: Parser, line: Line) -> Line:
    """Put the flags of any `--config` file before those of the command line."""
    paths = [value for name, value in line.flags if name == "--config" and value is not None]
    if len(paths) > 1:
        raise SettingsError("--config takes one file")
    given = {_RENAMED.get(name, name) for name, _ in line.flags}
    if any(dest is None for _, dest in line.bare):
        given.update(_MODEL_FLAGS)
    flags, bare = [], []
    for key, value in (_read_yaml(Path(paths[0])) if paths else {}).items():
        name, dot, keys = str(key).partition(".")
        flag = flag_of(name)
        flag = _RENAMED.get(flag, flag)
        if flag == "--config":
            raise SettingsError(f"{paths[0]} cannot name another config file")
        takes_value = parser.takes_value(flag, place=f" in {paths[0]}")
        if value is None and flag == "--api-key":  # likely a template's unset variable
            value = ""
        if value is None or (flag in given and flag not in _OBJECTS):
            continue
        if isinstance(value, list) and flag in _LISTS:
            flags += [_as_flag(parser, keyword_of(flag), each) for each in value]
            continue
        if isinstance(value, list) and value and flag == "--served-model-name":
            bare += [(str(more), keyword_of(flag)) for more in value[1:]]
            value = value[0]
        elif isinstance(value, list) and flag == "--api-key":
            raise SettingsError(f"--api-key takes one key, but {paths[0]} has a list")
        if value is False and not (takes_value or parser.knows(f"--no-{flag[2:]}")):
            continue
        own = _as_flag(parser, keyword_of(flag), value)
        flags.append(Flag(own.name + dot + keys, own.value))
    return line._replace(flags=flags + line.flags, bare=bare + line.bare)


def _read_yaml(path: Path) -> dict[Any, Any]:
    import yaml

    try:
        config = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:  # whose text quotes the file, which may hold a key
        place = re.search(r"line \d+", str(error))
        raise SettingsError(
            f"--config: {path} is not YAML{f' at {place[0]}' if place else ''}"
        ) from None
    if not isinstance(config, dict | None):
        raise SettingsError(f"--config: {path} must map flag names to values")
    return config or {}
