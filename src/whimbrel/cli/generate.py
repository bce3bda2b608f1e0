"""`whimbrel generate`."""

from argparse import ArgumentParser, Namespace

from whimbrel.cli import options
from whimbrel.cli.terminal import show_answer
from whimbrel.core.errors import SettingsError


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="What to answer.")
    parser.add_argument("--raw", action="store_true", help="Skip the chat template.")
    options.add_answer_flags(parser)
    options.add_engine_flags(parser)


def run(args: Namespace) -> None:
    """Stream one answer to stdout."""
    if args.raw and (args.system or args.chat_template):
        raise SettingsError("--raw skips the chat template, and so --system and --chat-template")
    sampling = options.sampling_flags(args)
    messages = [{"role": "system", "content": args.system}] if args.system else []
    messages.append({"role": "user", "content": args.prompt})
    with options.open_llm(args) as llm:
        params = llm.default_params(**sampling)
        show_answer(llm.stream(args.prompt if args.raw else messages, params))
