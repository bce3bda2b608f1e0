"""Arguments and flags that several commands share."""

import json
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whimbrel.cli.terminal import note
from whimbrel.core.aliases import flag_of
from whimbrel.core.errors import SettingsError
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import ADAPTERS, SERVING, EngineSettings, choices_of
from whimbrel.core.text_file import read_text

if TYPE_CHECKING:
    from whimbrel.llm import LLM

MODEL_HELP = "A Hugging Face name (NAME:Q4_K_M for GGUF), a checkpoint folder or a .gguf file."
_TYPES: dict[str, Any] = {"N": int, "X": float, "JSON": json.loads}


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)


def add_download_dir(parser: ArgumentParser) -> None:
    meaning = "The cache for downloads. Default: Hugging Face's, HF_HUB_CACHE."
    parser.add_argument("--download-dir", metavar="DIR", help=meaning)


def add_chat_template(parser: ArgumentParser) -> None:
    meaning = "A Jinja or JSON file to use as the template, or the template's own text."
    parser.add_argument("--chat-template", metavar="FILE", help=meaning)


def add_served_names(parser: ArgumentParser) -> None:
    meaning = "The names that requests may use. Replies carry the first. Default: MODEL as given."
    parser.add_argument("--served-model-name", nargs="+", metavar="NAME", help=meaning)


def add_answer_flags(parser: ArgumentParser) -> None:
    """Add the flags that `generate` and `chat` share."""
    add, own = parser.add_argument, "Default: the model's own"
    add("--max-tokens", type=int, metavar="N", help=f"The longest answer. {own}, or no limit.")
    add("--temperature", type=float, metavar="T", help=f"0 is greedy. {own}, or 0.2.")
    add("--top-p", type=float, metavar="P", help=f"Nucleus sampling. {own}.")
    add("--seed", type=int, metavar="N", help="Makes sampling repeatable.")
    add("--system", metavar="TEXT", help="A system message.")
    add_chat_template(parser)


def add_engine_flags(
    parser: ArgumentParser, *, serving: bool = False, adapters: bool = False
) -> None:
    """Add a flag for each field of `EngineSettings`, under its heading. Some are for `serving`."""
    group_for = cache(parser.add_argument_group)
    for field in fields(EngineSettings):
        heading, metavar = field.metadata["heading"], field.metadata["metavar"]
        if not {SERVING: serving, ADAPTERS: serving or adapters}.get(heading, True):
            continue
        kind: dict[str, Any]
        if field.type is bool:
            kind = {"action": BooleanOptionalAction}
        elif field.name in ("lora_modules", "allowed_media_domains"):
            kind = {"action": "extend", "nargs": "+", "metavar": metavar}
        elif choices := choices_of(field):
            kind = {"choices": choices}
        else:
            kind = {"type": _TYPES.get(metavar, str), "metavar": metavar}
        flag, group = flag_of(field.name), group_for(heading)
        group.add_argument(flag, default=field.default, help=field.metadata["help"], **kind)


def engine_settings(args: Namespace) -> EngineSettings:
    names = [field.name for field in fields(EngineSettings) if field.name in args]
    return EngineSettings(**{name: getattr(args, name) for name in names})


def served_names(args: Namespace) -> list[str]:
    """The model's names in requests, without repeats. Replies carry the first."""
    return list(dict.fromkeys(filter(None, args.served_model_name or ()))) or [args.model]


def sampling_flags(args: Namespace) -> dict[str, Any]:
    """Keywords for `LLM.default_params`, checked now so that a mistake does not wait for a load."""
    chosen = given(temperature=args.temperature, top_p=args.top_p, seed=args.seed)
    chosen["max_tokens"] = args.max_tokens
    SamplingParams(**chosen)
    return chosen


def answer_params(llm: "LLM", flags: dict[str, Any]) -> SamplingParams:
    """Choose the sampling settings of `generate` or `chat`, and show them."""
    from whimbrel.text.generation_defaults import interactive_defaults

    chosen = interactive_defaults(llm.sampling_defaults) | flags
    note("sampling: " + ", ".join(f"{name} {value}" for name, value in given(**chosen).items()))
    return llm.default_params(**chosen)


def read_template(path: str | None) -> str | None:
    """The text of `--chat-template`, which is a file's path or that text itself."""
    if path is None or "{{" in path or "{%" in path:
        return path
    source = read_text(Path(path))
    if source == "":
        raise SettingsError(f"the chat template {path} is empty")
    return source


def open_llm(args: Namespace) -> "LLM":
    """Load the command's model, with its engine flags and its chat template, if it takes one."""
    settings, template = engine_settings(args), read_template(getattr(args, "chat_template", None))
    from whimbrel.llm import LLM

    return LLM(args.model, chat_template=template, **asdict(settings))


def given(**values: Any) -> dict[str, Any]:
    """The flags that the user set."""
    return {name: value for name, value in values.items() if value is not None}
