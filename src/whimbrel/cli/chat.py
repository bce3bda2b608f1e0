"""`whimbrel chat`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress

from whimbrel.cli import options
from whimbrel.cli.terminal import note, show_answer
from whimbrel.core.errors import RequestError


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    options.add_answer_flags(parser)
    options.add_engine_flags(parser)


def run(args: Namespace) -> None:
    """Hold a conversation in the terminal."""
    sampling = options.sampling_flags(args)
    history = opening = [{"role": "system", "content": args.system}] if args.system else []
    with options.open_llm(args) as llm:
        params = llm.default_params(**sampling)
        note("Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves.")
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                (answer,) = show_answer(llm.stream(asked, params)).outputs
                history = [*asked, {"role": "assistant", "content": answer.content}]
            except KeyboardInterrupt:
                note("\nStopped. This turn is left out of the conversation.")
            except RequestError as error:
                note(f"error: {error}" + ("; /clear starts again" if history != opening else ""))


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and history)
    with suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) != "/exit":
            if line:
                yield line
