"""`whimbrel generate`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from whimbrel.cli import options
from whimbrel.cli.terminal import show_answer
from whimbrel.core.errors import SettingsError
from whimbrel.core.text_file import decode_text


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    meaning = "What to answer. Default: all that is piped in."
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help=meaning)
    parser.add_argument("--raw", action="store_true", help="Skip the chat template.")
    meaning = "An image to ask about. Give the flag again for more."
    parser.add_argument("--image", action="append", type=Path, metavar="FILE", help=meaning)
    options.add_answer_flags(parser)
    options.add_engine_flags(parser)


def run(args: Namespace) -> None:
    """Stream one answer to stdout."""
    if args.raw and (args.system or args.chat_template):
        raise SettingsError("--raw skips the chat template, and so --system and --chat-template")
    sampling = options.sampling_flags(args)
    prompt = _piped_prompt() if args.prompt is None else args.prompt
    for path in args.image or ():  # so that a mistake does not wait for a load
        if not path.exists():
            raise SettingsError(f"there is no image {path}")
    images = [{"type": "image", "image": path} for path in args.image or ()]
    messages: list[Any] = [{"role": "system", "content": args.system}] if args.system else []
    messages.append({"role": "user", "content": [*images, {"type": "text", "text": prompt}]})
    raw = {"prompt": prompt, "multi_modal_data": {"image": args.image or []}}
    with options.open_llm(args) as llm:
        params = options.answer_params(llm, sampling)
        show_answer(llm.stream(raw if args.raw else messages, params))


def _piped_prompt() -> str:
    is_piped = not sys.stdin.isatty()
    if is_piped and (text := decode_text(sys.stdin.buffer.read(), "the input")).strip():
        return text
    raise SettingsError("there is nothing to answer: give a PROMPT, or pipe one in")
