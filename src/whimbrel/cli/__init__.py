"""The `whimbrel` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`, whose docstring is its
help. `run` imports what it needs, so that `--help` stays quick.
"""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from whimbrel.cli.options import engine_settings
from whimbrel.cli.parser import Parser
from whimbrel.cli.streams import guard_streams
from whimbrel.core.errors import WhimbrelError
from whimbrel.core.logs import LogSettings

logger = logging.getLogger(__name__)

_MODEL = "Qwen/Qwen3-0.6B"
_COMMANDS = {  # with an example of each one's arguments
    "generate": f'{_MODEL} "Why is the sky blue?"',
    "chat": f"{_MODEL} --quantization int8",
    "serve": f"{_MODEL} --port 8000 --max-model-len 8192",
    "batch": f"{_MODEL} -i requests.jsonl -o answers.jsonl",
    "bench": f"{_MODEL} --json",
    "check": f"{_MODEL} --config-only",
    "perplexity": f"{_MODEL} book.txt",
    "quantize": f"{_MODEL} qwen3-awq",
    "transcribe": "openai/whisper-tiny talk.wav --response-format srt",
    "embed": "sentence-transformers/all-MiniLM-L6-v2 lines.txt -o vectors.npy",
    "pull": _MODEL,
    "list": "",
    "rm": _MODEL,
    "info": "",
}


def main() -> None:
    # OpenBLAS starts threads when NumPy is imported, and they would spin beside our pool.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    guard_streams()
    LogSettings().apply()
    try:
        try:
            run(parse(sys.argv[1:]))
        finally:
            sys.stdout.flush()
    except WhimbrelError as error:
        logger.critical("error: %s", error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        sys.exit(1)


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. A mistake in it exits with status 2."""
    root = Parser(prog="whimbrel", description="Run large language models on CPUs and GPUs.")
    root.epilog = _example("generate")
    root.add_argument("--version", action="store_true", help="Show the version.")
    parsers = root.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name in _COMMANDS:
        module = import_module(f"whimbrel.cli.{name}")
        summary = module.run.__doc__
        parser = parsers.add_parser(name, help=summary, description=summary, epilog=_example(name))
        parser.set_defaults(run=module.run)
        module.add_arguments(parser)

    if words and words[0] == "--":
        words = words[1:]
    if not words:
        root.exit(2, root.format_help())
    if words[0] not in _COMMANDS:
        root.parse_args(words[:1])  # exits with the help or an error, unless it is --version
        print("whimbrel", import_module("whimbrel").__version__)
        root.exit()
    return parsers.choices[words[0]].parse_command(words[1:])


def _example(command: str) -> str:
    return f"example:\n  whimbrel {command} {_COMMANDS[command]}".rstrip()


def run(args: argparse.Namespace) -> None:
    """Run a parsed command. Under `torchrun` only rank 0 does; the other ranks serve it."""
    loads_nothing = getattr(args, "config_only", False) or getattr(args, "dry_run", False)
    if getattr(args, "tp", 1) == 1 or not args.model or loads_nothing:
        args.run(args)
        return
    from whimbrel.executor.starting import follow_unless_rank_0, release_followers

    settings = engine_settings(args)
    follow_unless_rank_0(args.model, settings)
    args.run(args)
    release_followers(settings)
